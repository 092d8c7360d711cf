"""What happens to a worker's answer before the loop gets it: a row of stages."""

from __future__ import annotations

from typing import Protocol

import torch

from shmloader._base import torch_private
from shmloader._transport import BATCH, ERROR, Answer, Failure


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

    def __init__(self, device_type: str | None) -> None:
        self._device_type = device_type
        self.device_index = torch.accelerator.current_device_index()

    def __call__(self, answer: Answer) -> None:
        if answer.kind == BATCH:
            answer.value = torch_private.pin(answer.value, self._device_type)

    def where(self, answer: Answer) -> str:
        return f"in pin memory thread for device {self.device_index}"


def run_stages(stages: list[Stage], answer: Answer) -> Answer:
    """Does nothing the second time. A stage's error takes the batch's place."""
    for stage in stages if answer.parcel is not None else ():
        try:
            stage(answer)
        except Exception as error:
            answer.kind, answer.value = ERROR, Failure.capture(error, stage.where(answer)).rebuild()
    return answer
