"""Starts, watches, replaces and stops the workers of one iterator."""

from __future__ import annotations

import contextlib
import errno
import functools
import math
import os
import resource
import signal
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing import util
from typing import Any

from shmloader._base import cgroups, native, torch_private
from shmloader._transport import (
    BEGIN,
    FETCH,
    INSPECT,
    PROBE,
    Clocks,
    Death,
    Job,
    RingStore,
    Start,
    Task,
    codec,
)

from . import open_files, signals, worker_process
from .mailbox import Mailbox
from .worker_main import Boot
from .worker_process import WorkerProcess

_BYTES_PER_INDEX = 16
_DESCRIPTORS_PER_WORKER = 5
_DESCRIPTORS_TO_START = 10

_pools: weakref.WeakSet[ProcessPool] = weakref.WeakSet()


class ProcessPool:
    """The dispatcher's `Pool`, which describes the methods, on real processes."""

    def __init__(
        self, job: Job, context: Any, rings: RingStore, ring_bytes: int, depth: int, batch_size: int
    ) -> None:
        """A worker has up to `depth` tasks of about `batch_size` indices."""
        self._job = job
        self._context = context
        self._rings = rings
        self._ring_bytes = ring_bytes
        self._depth = depth
        self._task_bytes = min(max(batch_size * _BYTES_PER_INDEX * depth, 64 << 10), 4 << 20)
        self.answers = Mailbox()
        self._oom_kills = cgroups.oom_kills()
        self._modes = torch_private.thread_modes()
        self._stopping = threading.RLock()
        self.pid = os.getpid()
        self.workers: list[WorkerProcess] = []
        self._retired: dict[WorkerProcess, float] = {}  # Until they exit; with when to kill them.
        self.is_stopping = self.stopped = False
        self.exiting = False
        self.shares_tensors = False  # As spawn and forkserver do with a dataset's large ones.
        self._kill_at = math.inf
        _stop_pools_at_exit(self.pid)
        _pools.add(self)

    @property
    def size(self) -> int:
        return len(self.workers)

    def processes(self) -> list[WorkerProcess]:
        return [*self.workers, *self._retired]

    def add(self, count: int, base_seed: int) -> None:
        try:
            self._start_in_first_modes(range(self.size, self.size + count), base_seed)
        finally:
            while self.workers and self.workers[-1].process is None:  # It could not start.
                self.retire()

    def has_started(self, worker_id: int) -> bool:
        return self.workers[worker_id].port.started()

    def retire(self) -> None:
        with signals.interrupt_deferred():
            self._retired[worker := self.workers.pop()] = time.monotonic() + worker_process.GRACE_S
            self.answers.ports = [each.port for each in self.workers]
            worker.port.request_stop()

    def _reap(self) -> None:
        for worker, kill_at in list(self._retired.items()):
            if not worker.is_alive() or time.monotonic() > kill_at:
                with signals.interrupt_deferred():
                    worker_process.end_all([worker], grace_s=0)
                    worker.close()
                    self._rings.give_back(worker.ring, reusable=False)
                    del self._retired[worker]

    def begin(self, worker_id: int, start: Start) -> None:
        worker = self.workers[worker_id]
        worker.ring.begin_epoch()
        worker.port.send(BEGIN, 0, -1, codec.dumps(tuple(start)))

    def submit(self, task: Task, cancellable: bool) -> None:
        worker = self.workers[task.worker]
        if task.crashes is not None:
            return worker.port.send(PROBE, task.id, -1, codec.dumps((task.body, task.crashes)))
        task.ticket = worker.tickets if cancellable else -1
        worker.tickets += cancellable
        worker.port.send(FETCH, task.id, task.ticket, task.body)

    def inspect(self, task: Task) -> None:
        self.workers[task.worker].port.send(INSPECT, task.id, -1, task.body)

    def tell_all(self, kind: int) -> None:
        for worker in self.workers:
            if not worker.closed:
                worker.port.send(kind, 0, -1, b"")

    def sample_in_hand(self, worker_id: int) -> int:
        return self.workers[worker_id].port.sample_in_hand()

    def cancel(self, task: Task) -> bool:
        return task.crashes is None and self.workers[task.worker].port.claim(task.ticket)

    def usage(self, worker_id: int) -> tuple[int | None, Clocks]:
        worker = self.workers[worker_id]
        return worker.process.pid if worker.process else None, Clocks(*worker.times())

    def replace(self, worker_id: int, base_seed: int) -> None:
        with signals.interrupt_deferred():
            self._release(self.workers[worker_id])
        self._oom_kills = cgroups.oom_kills()
        self._start_in_first_modes(range(worker_id, worker_id + 1), base_seed)

    def _start_in_first_modes(self, worker_ids: range, base_seed: int) -> None:
        start = functools.partial(self._start, worker_ids, base_seed)
        if torch_private.thread_modes() == self._modes:
            return start()
        # A fork would carry the modes of this one `next()` into all of the worker's batches.
        with signals.interrupt_deferred():
            return _on_new_thread(start)

    def _start(self, worker_ids: range, base_seed: int) -> None:
        cgroup_limits = cgroups.memory_limits()
        native.watch_cgroups(*cgroup_limits)
        forks = self._context.get_start_method() == "fork"
        files = open_files.find() if forks else None
        try:
            with contextlib.nullcontext(self._job) if forks else _ship(self._job) as job:
                if not isinstance(job, Job):
                    self.shares_tensors |= job.shares_tensors
                for worker_id in worker_ids:
                    if self.is_stopping:
                        raise RuntimeError("This DataLoader was closed while its workers started.")
                    boot = functools.partial(
                        Boot, worker_id, base_seed, self.pid, cgroup_limits, files
                    )
                    with signals.interrupt_deferred():
                        worker = self._connect()
                        self.workers[worker_id : worker_id + 1] = [worker]
                        self.answers.ports = [each.port for each in self.workers]
                        worker.start(self._context, job, boot)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise OSError(error.errno, _descriptor_advice(worker_ids.stop)) from error
            raise

    def _connect(self) -> WorkerProcess:
        ring = self._rings.take(self._ring_bytes)
        try:
            # The loop holds a batch or two beyond those that are prefetched.
            return WorkerProcess(ring, self._rings.tally, self._depth + 2, self._task_bytes)
        except BaseException:
            self._rings.give_back(ring, reusable=False)
            raise

    def find_dead(self, hung_up: bool) -> int | None:
        self._reap()
        handles_sigterm = callable(signal.getsignal(signal.SIGTERM))
        for worker_id, worker in enumerate(self.workers):
            worker.port.ignore_sigterm(handles_sigterm)
            if hung_up and worker.port.hung_up() and worker_process.wait_for_exit([worker], 0.5):
                worker_process.end_all([worker], grace_s=0)  # It lives, but can never answer.
                return worker_id
            if not worker.is_alive():
                return worker_id
        return None

    def kill(self, worker_id: int) -> None:
        worker_process.end_all([self.workers[worker_id]], grace_s=0)

    def describe_stuck(self, worker_id: int, in_hand: str) -> str:
        worker = self.workers[worker_id]
        starting = "" if worker.port.started() else "It had not finished starting. "
        return f"{starting}{in_hand}\n{worker.stack()}".strip()

    def describe_death(self, worker_id: int, in_hand: str) -> Death:
        worker = self.workers[worker_id]
        assert worker.process is not None
        code = worker.process.exitcode
        return Death(
            worker_id,
            worker.pid,
            code,
            in_hand,
            output=worker.stack(),
            had_begun=worker.port.begun(),
            had_started=worker.port.started(),
            is_out_of_memory=code == -signal.SIGKILL and cgroups.oom_kills() > self._oom_kills,
        )

    def ask_to_stop(self) -> None:
        """From any thread or signal handler. The workers' grace counts from the first call."""
        self._kill_at = min(self._kill_at, time.monotonic() + worker_process.GRACE_S)
        self.is_stopping = True
        for worker in self.workers:
            worker.port.request_stop()

    def exits_soon(self) -> bool:
        return not worker_process.wait_for_exit(self.workers, worker_process.SHORT_GRACE_S)

    def stop(self) -> None:
        if self.pid != os.getpid():
            return
        with signals.interrupt_deferred(), self._stopping:
            if self.stopped:
                return
            self.stopped = True
            try:
                self.ask_to_stop()
                killed = worker_process.end_all(self.processes(), self._kill_at - time.monotonic())
            finally:
                for worker in reversed(self.processes()):
                    self._release(worker)
                self._rings.rest(max(self.size, 1))
        if not self.exiting:
            worker_process.warn_of_killing(killed)

    def _release(self, worker: WorkerProcess) -> None:
        if not worker.closed:
            self._rings.give_back(worker.ring, reusable=worker.close())


def _ship(job: Job) -> contextlib.AbstractContextManager[Any]:
    from . import job_pickling  # A fork needs none of it, and would wait for the import.

    return job_pickling.ship(job)


def _descriptor_advice(count: int) -> str:
    needed = count * _DESCRIPTORS_PER_WORKER + _DESCRIPTORS_TO_START
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return (
        f"Too many open files: shmloader needs {needed} free descriptors for {count} workers, "
        f"and the limit is {limit} in all. Raise `ulimit -n`, close other files, or lower "
        "num_workers."
    )


def _on_new_thread(function: Callable[[], None]) -> None:
    """Not an executor's thread, which a child that it forks would try to join at exit."""
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            function()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    (thread := threading.Thread(target=run, name="shmloader-start")).start()
    thread.join()
    outcome.result()


@functools.cache
def _stop_pools_at_exit(pid: int) -> None:
    """Unlike atexit, this also runs in a child of multiprocessing, and before that joins ours."""
    util.Finalize(None, _stop_all, exitpriority=10)


def _stop_all() -> None:
    pools = [pool for pool in _pools if not pool.stopped]
    for pool in pools:
        pool.exiting = pool.is_stopping = True
    worker_process.end_at_exit([worker for pool in pools for worker in pool.processes()])
    for pool in pools:
        pool.stop()


def _forget_parents_pools() -> None:
    for pool in _pools:
        for worker in pool.processes():
            worker.disown()
    _pools.clear()


os.register_at_fork(after_in_child=_forget_parents_pools)
