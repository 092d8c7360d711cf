"""One worker process as the consumer sees it: start it, ask what it is doing, end it."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import operator
import os
import re
import runpy
import select
import signal
import socket
import time
import warnings
import weakref
from collections.abc import Callable
from multiprocessing import reduction
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shmloader._base import MAY_PATCH, native
from shmloader._transforms import prepare_for_workers
from shmloader._transport import Descriptor, Job, WorkerDiedError

from . import signals, worker_main

if TYPE_CHECKING:
    from .job_pickling import Shipment
    from .served_process import ServedProcess

# How long workers have to finish their samples after a stop. Stock waits as long for one.
GRACE_S = 5.0
# What they get where stock gives none: at exit, and after Ctrl-C.
SHORT_GRACE_S = 0.1
# As faulthandler shows our own threads that do none of the dataset's work.
_IDLE_THREAD = re.compile(
    r"(Current t|T)hread 0x.*\n.*"
    r"(concurrency.py.* in _serve|worker.py.* in _write_stack| in exit_with_consumer)\n"
    r"(  .*\n)*\n?"
)
_STACK_WAIT_S = 1.0
_UNKNOWN_EXIT = 255
_SERVER_DIED = (
    "The fork server exited before it could start a DataLoader worker, and any error of its own "
    "is printed above. It may import your script, so keep the code that iterates the loader under "
    "`if __name__ == '__main__':`."
)


class _NameWithBootstrap(str):
    """Gets `spawn_bootstrap.py` run in a spawned child, which unpickles its name first."""

    report_fd: int | None = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        fd, self.report_fd = self.report_fd, None
        if fd is None:
            return str, (str(self),)
        return operator.getitem, ((str(self), _Bootstrap(fd)), 0)


class _Bootstrap:
    def __init__(self, report_fd: int) -> None:
        self._report_fd = report_fd

    def __reduce__(self) -> Any:
        path = str(Path(__file__).with_name("spawn_bootstrap.py"))
        report = reduction.DupFd(self._report_fd)
        return runpy.run_path, (
            path,
            {"report": report, "may_patch": MAY_PATCH},
            "shmloader-bootstrap",
        )


def _terminate(port: native.ConsumerPort, popen: Any) -> None:
    """A worker may sit out a SIGTERM to its group, but not one that is meant for it."""
    port.obey_sigterm()
    popen._send_signal(signal.SIGTERM)


class WorkerProcess:
    """Owns the process, its port and the pipe for its stack. `close` frees them, started or not."""

    def __init__(self, ring: native.Ring, tally: native.Tally, depth: int, task_bytes: int) -> None:
        self.ring = ring
        self.tickets = 0
        self.closed = False
        self.process: BaseProcess | None = None
        self._served: ServedProcess | None = None
        self._for_child = contextlib.ExitStack()
        self._own = contextlib.ExitStack()
        try:
            bell, childs_bell = socket.socketpair()
            self._bell = self._until_started(childs_bell.detach())
            with bell:
                self._stack_fd, stack = os.pipe()
                self._own.callback(os.close, self._stack_fd)
                self._stack = self._until_started(stack)
                for end in (self._stack_fd, stack):
                    os.set_blocking(end, False)
                self.port = native.ConsumerPort(ring, tally, depth, task_bytes, bell.fileno())
            self._link = self._until_started(self.port.take_link_fd())
        except BaseException:
            self._for_child.close()
            self._own.close()
            raise

    def _until_started(self, fd: int) -> Descriptor:
        self._for_child.callback(os.close, fd)
        return Descriptor(fd)

    def start(
        self, context: Any, job: Job | Shipment, boot: Callable[..., worker_main.Boot]
    ) -> None:
        method = context.get_start_method()
        if method == "fork":
            prepare_for_workers()
        with self._for_child, signals.blocked_for_child(method):
            ring = self._until_started(os.dup(self.ring.fileno()))
            arguments = boot(self._link, ring, self._bell, self._stack), job
            process = context.Process(target=worker_main.main, args=arguments, daemon=True)
            name = process.name
            if method != "fork":
                process.name = _NameWithBootstrap(name)
                process.name.report_fd = self._until_started(os.dup(self._stack.fd)).fd
            try:
                process.start()
            except (ConnectionError, EOFError) as error:
                if method == "forkserver":
                    raise WorkerDiedError(_SERVER_DIED) from error
                raise
            self.process = process
            process.name = name
            popen = process._popen
            popen.terminate = functools.partial(_terminate, self.port, weakref.proxy(popen))
            if method == "forkserver":
                from .served_process import ServedProcess  # It imports psutil, which is slow.

                self._served = ServedProcess(process.pid)
                if self._served.is_found:
                    popen._send_signal = self._served.send_signal
        if method == "forkserver":
            wait_readable([self._stack_fd], 1.0)  # Its child does not inherit our signal mask.

    @property
    def pid(self) -> int:
        if self.process is None or not self.process.pid:
            raise ProcessLookupError("this DataLoader worker has not been started")
        return self.process.pid

    def interrupt(self) -> None:
        """Sends SIGINT, unless the process has been reaped and its pid may be another's."""
        if self.process is not None:
            self.process._popen._send_signal(signal.SIGINT)  # type: ignore[attr-defined]

    def is_alive(self) -> bool:
        if self.process is None:
            return False
        if (code := self.process.exitcode) is not None:
            return code == _UNKNOWN_EXIT and self._served is not None and self._served.runs()
        try:
            os.kill(self.pid, 0)  # With SIGCHLD ignored there is never an exit code.
        except (ProcessLookupError, PermissionError):
            return False
        return True

    def times(self) -> tuple[float, ...]:
        return self._last_times if self.closed else self.port.times()

    def stack(self) -> str:
        """Where the worker is now, or what it wrote as it crashed."""
        text = ""
        if self.process is not None and self.is_alive():
            self._read_stack_pipe()
            self.port.want_stack(True)
            wait_readable([self._stack_fd], _STACK_WAIT_S)
            self.port.want_stack(False)
            # It comes in many small writes. One from a signal handler has no mark at its end.
            deadline = time.monotonic() + _STACK_WAIT_S
            while "\0" not in (text := text + self._read_stack_pipe()):
                if time.monotonic() > deadline:
                    break
                time.sleep(0.01)
        text = (text + self._read_stack_pipe()).replace("\0", "")
        text = text.partition("\nExtension modules:")[0]
        return _IDLE_THREAD.sub("", text).strip()

    def _read_stack_pipe(self) -> str:
        try:
            return os.read(self._stack_fd, 1 << 16).decode(errors="replace")
        except BlockingIOError:
            return ""

    def close(self) -> bool:
        """Returns whether the ring can serve another worker."""
        dead = not self.is_alive()
        self.closed, self._last_times = True, self.port.times()
        self.port.close(dead)
        self._for_child.close()
        self._own.close()
        if dead and self.process is not None:
            self.disown()
            # Frees its two pipes. Process.close() would make `is_alive` and `pid` raise.
            self.process._popen.close()  # type: ignore[attr-defined]
        return dead

    def disown(self) -> None:
        """Keeps multiprocessing from terminating and joining the process at exit."""
        multiprocessing.process._children.discard(self.process)  # type: ignore[attr-defined]


def wait_readable(fds: list[int], timeout_s: float) -> bool:
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLIN)
    return bool(poller.poll(max(timeout_s, 0) * 1000))


def wait_for_exit(
    workers: list[WorkerProcess], timeout_s: float, give_up: Callable[[], bool] = lambda: False
) -> list[WorkerProcess]:
    """Returns those that are still alive."""
    deadline = time.monotonic() + timeout_s
    while (workers := [w for w in workers if w.is_alive()]) and time.monotonic() < deadline:
        if give_up():
            break
        # A sentinel closes a moment before the exit, or never if a grandchild holds it.
        sentinels = [worker.process.sentinel for worker in workers if worker.process]
        if wait_readable(sentinels, min(0.05, deadline - time.monotonic())):
            time.sleep(0.0001)
    return workers


def end_all(workers: list[WorkerProcess], grace_s: float) -> list[WorkerProcess]:
    """Asks, then terminates, then kills; all together. Returns those that outlasted the grace."""
    deadline = time.monotonic() + grace_s
    for worker in workers:
        worker.port.request_stop()
    try:
        for worker in wait_for_exit(workers, min(grace_s, SHORT_GRACE_S)):
            if worker.port.interrupted():
                # Ctrl-C has led to this stop. As in stock, it raises inside the dataset.
                worker.interrupt()
        busy = wait_for_exit(workers, deadline - time.monotonic(), signals.interrupt_is_waiting)
        for worker in busy:
            if worker.process:
                worker.process.terminate()
        wait_for_exit(workers, 0.2)
    finally:
        for worker in workers:
            if worker.process and worker.is_alive():
                worker.process.kill()
        wait_for_exit(workers, 0.5)
    return [] if signals.interrupt_is_waiting() else busy


def end_at_exit(workers: list[WorkerProcess]) -> None:
    """As in stock, none begins to clean up now. Those that have begun may finish."""
    for worker in workers:
        worker.port.obey_sigterm()
    try:
        wait_for_exit([worker for worker in workers if worker.port.cleaning_up()], GRACE_S)
    finally:
        end_all(workers, SHORT_GRACE_S)


def warn_of_killing(workers: list[WorkerProcess]) -> None:
    if pids := [str(worker.process.pid) for worker in workers if worker.process]:
        warnings.warn(
            f"shmloader killed DataLoader workers that were still busy {GRACE_S:g} seconds after "
            f"they were asked to stop (pid {', '.join(pids)}). A file that the dataset was writing "
            "may be incomplete, and a lock may still be held.",
            RuntimeWarning,
            stacklevel=2,
        )
