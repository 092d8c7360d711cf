"""What happens to a worker's answer before its delivery: it is unpickled, and perhaps pinned."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

from shmloader._base import torch_private
from shmloader._transport import BATCH, ERROR, Answer, Failure


class Pin(NamedTuple):
    """Its copy also gives the batch's memory back to the ring."""

    function: Callable[[Any], Any]
    device_index: int


def run_stages(answer: Answer, pin: Pin | None) -> Answer:
    """Does nothing the second time. A stage's error takes the batch's place."""
    parcel, answer.parcel = answer.parcel, None
    if parcel is None:
        return answer
    try:
        value = torch_private.outside_modes(parcel.open)
        if answer.kind == ERROR:
            answer.value = value.rebuild()
        else:
            answer.value, answer.snapshot, answer.bad, answer.transforms = value
    except Exception as error:
        where = f"in the main process, receiving from DataLoader worker process {answer.worker}"
        fail(answer, error, where)
    if pin and answer.kind == BATCH:
        started = perf_counter()
        try:
            answer.value = pin.function(answer.value)
        except Exception as error:
            fail(answer, error, f"in pin memory thread for device {pin.device_index}")
        answer.pin_s = perf_counter() - started
    return answer


def fail(answer: Answer, error: Exception, where: str) -> None:
    """`where` completes "Caught SomeError"."""
    answer.kind, answer.value = ERROR, Failure.capture(error, where).rebuild()


def discard(answer: Answer) -> None:
    """A worker holds a descriptor or a CUDA tensor that it has sent until that is unpickled."""
    parcel, answer.parcel = answer.parcel, None
    if parcel is not None:
        with contextlib.suppress(Exception):
            torch_private.outside_modes(parcel.open)
