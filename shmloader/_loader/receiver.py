"""Takes answers from a pool on a thread of its own, so that the stages run ahead of the loop."""

from __future__ import annotations

import threading
from collections import deque
from typing import Protocol

import torch

from shmloader._base import native, torch_private
from shmloader._transport import Answer

from .stages import Pin, run_stages

# A wait ends this often, to notice signals and the deaths that close no descriptor.
POLL_S = 0.25


class AnswerSource(Protocol):
    def poll(self, timeout_s: float) -> int:
        """Waits for an answer, and returns what `take` needs.

        Without one it returns a negative number: HUNG_UP if a worker has closed its end. It changes
        nothing, so an interrupt in it loses no batch.
        """

    def take(self, ready: int) -> Answer: ...


class BackgroundReceiver:
    """An `AnswerSource` whose answers have been through the stages."""

    def __init__(self, source: AnswerSource, pin: Pin) -> None:
        self._answers: deque[Answer] = deque()
        self._changed = threading.Event()
        self._closing = self._hung_up = False
        self._error: Exception | None = None
        self._thread = threading.Thread(
            target=self._run, args=(source, pin), name="shmloader-pin", daemon=True
        )
        self._thread.start()

    def _run(self, source: AnswerSource, pin: Pin) -> None:
        try:
            torch.set_num_threads(1)
            torch_private.name_thread("pt_data_pin")
            torch.accelerator.set_device_index(pin.device_index)
            while not self._closing and not self._hung_up:
                if (ready := source.poll(POLL_S)) >= 0:
                    self._answers.append(run_stages(source.take(ready), pin))
                self._hung_up = ready == native.HUNG_UP
                self._changed.set()
        except Exception as error:
            self._error = error
            self._changed.set()

    def poll(self, timeout_s: float) -> int:
        self._changed.clear()
        if not (self._answers or self._hung_up or self._error):
            self._changed.wait(timeout_s)
        if self._answers:
            return 0
        if self._error:
            raise RuntimeError("Pin memory thread exited unexpectedly") from self._error
        return native.HUNG_UP if self._hung_up else -1

    def take(self, ready: int) -> Answer:
        return self._answers.popleft()

    def close(self) -> deque[Answer]:
        """Returns the answers that were not taken."""
        self._closing = True
        if self._thread is not threading.current_thread():
            self._thread.join()
        answers, self._answers = self._answers, deque()
        return answers
