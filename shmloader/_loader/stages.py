"""What happens to a worker's answer before its delivery: it is unpickled, and perhaps pinned."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

from shmloader._base import torch_private
from shmloader._transport import BATCH, ERROR, Answer, Failure


class Pin(NamedTuple):
    """How to pin a batch. The pinned copy also lets the batch's memory go back to the ring."""

    function: Callable[[Any], Any]
    device_index: int


def run_stages(answer: Answer, pin: Pin | None) -> Answer:
    """Unpickles and pins an answer, unless that is done. An error takes the batch's place."""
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
    """Turns the answer into an error. `where` completes the message "Caught SomeError"."""
    answer.kind, answer.value = ERROR, Failure.capture(error, where).rebuild()


def discard(answer: Answer) -> None:
    """Unpickles an unwanted answer, so that its worker frees any descriptor or CUDA tensor."""
    parcel, answer.parcel = answer.parcel, None
    if parcel is not None:
        with contextlib.suppress(Exception):
            torch_private.outside_modes(parcel.open)
