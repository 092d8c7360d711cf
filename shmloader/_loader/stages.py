"""What happens to a worker's answer before the loop gets it: a row of stages."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from time import perf_counter
from typing import Any, Protocol

import torch

from shmloader._base import torch_private
from shmloader._transport import BATCH, ERROR, Answer, Failure

from . import devices


class Stage(Protocol):
    def __call__(self, answer: Answer) -> None:
        """Changes the answer in place."""

    def where(self, answer: Answer) -> str:
        """Completes "Caught SomeError ..."."""


class Decode:
    def __call__(self, answer: Answer) -> None:
        parcel, answer.parcel = answer.parcel, None
        value = torch_private.outside_modes(parcel.open)
        if answer.kind == ERROR:
            answer.value = value.rebuild()
        else:
            answer.value, answer.snapshot, answer.bad = value

    def where(self, answer: Answer) -> str:
        return f"in the main process, receiving from DataLoader worker process {answer.worker}"


class Pin:
    """The copy also gives the batch's spans back to the ring."""

    def __init__(self, pin: Callable[[Any], Any], device_index: int) -> None:
        self._pin, self.device_index = pin, device_index

    def __call__(self, answer: Answer) -> None:
        if answer.kind == BATCH:
            started = perf_counter()
            answer.value = self._pin(answer.value)
            answer.pin_s = perf_counter() - started

    def where(self, answer: Answer) -> str:
        return f"in pin memory thread for device {self.device_index}"


class ToDevice:
    """The last stage, on the loop's thread. `start` may come some batches before `finish`."""

    def __init__(self, device: torch.device, from_workers: bool) -> None:
        self.can_run_ahead = devices.has_streams(device)
        if self.can_run_ahead and device.index is None:
            device = torch.device(device.type, torch.accelerator.current_device_index())
        self._device, self._from_workers = device, from_workers

    def pinning(self) -> Pin | None:
        return Pin(devices.pin_leaves, self._device.index) if self.can_run_ahead else None

    def start(self, answer: Answer) -> None:
        if answer.kind == BATCH and answer.transfer is None:
            try:
                # The modes of this `next()` must not reach a later batch.
                with torch.inference_mode(False), torch_private.modes_set_aside():
                    answer.value, answer.transfer = self._move(answer.value)
            except Exception as error:
                _fail(answer, error, f"while moving a batch to {self._device}")

    def finish(self, answer: Answer) -> None:
        if answer.transfer is not None:
            answer.transfer.hand_over()

    def at_once(self, batch: Any) -> Any:
        batch, transfer = self._move(batch)
        if transfer is not None:
            transfer.hand_over()
        return batch

    def _move(self, batch: Any) -> tuple[Any, devices.Transfer | None]:
        transfer = (
            devices.Transfer(self._device, self._from_workers) if self.can_run_ahead else None
        )
        with transfer or contextlib.nullcontext():
            return devices.move(batch, self._device, self._from_workers), transfer


def _fail(answer: Answer, error: Exception, where: str) -> None:
    answer.kind, answer.value = ERROR, Failure.capture(error, where).rebuild()


def run_stages(stages: list[Stage], answer: Answer) -> Answer:
    """Does nothing the second time. A stage's error takes the batch's place."""
    for stage in stages if answer.parcel is not None else ():
        try:
            stage(answer)
        except Exception as error:
            _fail(answer, error, stage.where(answer))
    return answer
