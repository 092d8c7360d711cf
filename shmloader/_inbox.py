"""Receives and decodes results: on the calling thread, or on one that also pins them."""

from __future__ import annotations

import threading
from collections import deque

import torch

from . import _compat
from ._errors import Failure
from ._native import native
from ._protocol import BATCH, ERROR, Result

# A wait ends this often, to notice signals and the deaths that close no descriptor.
POLL_S = 0.25


class Inbox:
    """`wait` changes nothing, so an interrupt in it loses no batch."""

    def __init__(self, ports: list[native.ConsumerPort]) -> None:
        self._ports = ports

    def wait(self, timeout_s: float) -> int:
        """Returns what `take` needs, or a negative number such as `native.HUNG_UP`."""
        return native.wait_for_result(self._ports, timeout_s)

    def take(self, ready: int) -> Result:
        message = self._ports[ready].receive()
        assert message is not None
        kind, task_id, parcel, seconds, nbytes = message
        return Result(kind, task_id, None, None, seconds, nbytes, parcel)

    def finish(self, result: Result, worker: int) -> Result:
        """Decodes a result as it is delivered, so that its tensors meet no other call's modes."""
        kind, task_id, _, _, seconds, nbytes, parcel = result
        if parcel is None:
            return result
        try:
            value = _compat.outside_modes(parcel.open)
        except Exception as error:
            where = f"in the main process, receiving from DataLoader worker process {worker}"
            kind, value = ERROR, Failure.capture(error, where)
        if kind == ERROR:
            return Result(kind, task_id, value.rebuild())
        batch, snapshot = value
        return Result(kind, task_id, batch, snapshot, seconds, nbytes)

    def close(self) -> list[Result]:
        """Returns the results that were received and not taken."""
        return []

    def take_all(self) -> list[Result]:
        """After `close`: the results that have arrived."""
        results = []
        while (ready := self.wait(0)) >= 0:
            results.append(self.take(ready))
        return results


class PinningInbox(Inbox):
    """Pins each batch as it arrives, which also gives its spans back to the ring."""

    def __init__(self, ports: list[native.ConsumerPort], device_type: str | None) -> None:
        self._results: deque[Result] = deque()
        self._changed = threading.Event()
        self._closing = False
        self._hung_up = False
        self._error: Exception | None = None
        self._device_type = device_type
        self._source = Inbox(ports)
        self._device = torch.accelerator.current_device_index()
        self._thread = threading.Thread(target=self._run, name="shmloader-pin", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            torch.set_num_threads(1)
            _compat.name_thread("pt_data_pin")
            torch.accelerator.set_device_index(self._device)
            while not self._closing and not self._hung_up:
                ready = self._source.wait(POLL_S)
                if ready >= 0:
                    self._results.append(self.finish(self._source.take(ready), ready))
                self._hung_up = ready == native.HUNG_UP
                self._changed.set()
        except Exception as error:
            self._error = error
            self._changed.set()

    def finish(self, result: Result, worker: int) -> Result:
        if result.parcel is None:
            return result
        result = self._source.finish(result, worker)
        if result.kind != BATCH:
            return result
        try:
            return result._replace(value=_compat.pin(result.value, self._device_type))
        except Exception as error:
            failure = Failure.capture(error, f"in pin memory thread for device {self._device}")
            return Result(ERROR, result.id, failure.rebuild())

    def wait(self, timeout_s: float) -> int:
        self._changed.clear()
        if not (self._results or self._hung_up or self._error):
            self._changed.wait(timeout_s)
        if self._results:
            return 0
        if self._error:
            raise RuntimeError("Pin memory thread exited unexpectedly") from self._error
        return native.HUNG_UP if self._hung_up else -1

    def take(self, ready: int) -> Result:
        return self._results.popleft()

    def close(self) -> list[Result]:
        self._closing = True
        if self._thread is not threading.current_thread():
            self._thread.join()
        results, self._results = list(self._results), deque()
        return results

    def take_all(self) -> list[Result]:
        return self._source.take_all()
