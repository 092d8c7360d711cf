"""Runs one pass on a pool: sends its tasks, takes in the answers and deals with deaths."""

from __future__ import annotations

import contextlib
import itertools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from time import perf_counter

import psutil

from . import _codec, _fields
from ._errors import WorkerDiedError
from ._inbox import POLL_S, Inbox
from ._meter import Meter
from ._native import native
from ._passes import Pass
from ._pool import Pool
from ._protocol import BEGIN, ERROR, FETCH, REPLAY, Result
from ._schedule import NO_WORKER, Schedule, Task


class Dispatcher:
    """Lives as long as its pool. Task ids never repeat, so no answer reaches a later pass."""

    def __init__(
        self,
        pool: Pool,
        open_inbox: Callable[[list[native.ConsumerPort]], Inbox],
        base_seed: int,
        timeout_s: float,
        is_stream: bool,
    ) -> None:
        self._pool = pool
        self._open_inbox = open_inbox
        self._base_seed = base_seed
        self._timeout_s = timeout_s
        self._is_stream = is_stream
        self._ids: Iterator[int] = itertools.count()
        self._replacements = 0
        self._check_at = 0.0
        self._inbox = open_inbox(self._ports())
        self.schedule = Schedule(0, 0, in_order=True, balanced=False)
        self.meter = Meter()
        self._seen_times = [worker.port.times() for worker in pool.workers]
        # False while an exception, such as KeyboardInterrupt, would leave the books half changed.
        self.consistent = True
        self.closing = False

    def begin(
        self, current: Pass, schedule: Schedule, meter: Meter, shared_seed: int | None
    ) -> None:
        self._collect_times()
        self._pass, self.schedule, self.meter = current, schedule, meter
        meter.refresh = weakref.WeakMethod(self.measure)
        self._shared_seed = shared_seed
        for worker_id in range(len(self._pool.workers)):
            self._brief(worker_id)

    def _brief(self, worker_id: int) -> None:
        worker = self._pool.workers[worker_id]
        worker.ring.begin_epoch()
        self.meter.pids[worker_id] = worker.process.pid if worker.process else None
        start = self._pass.start(worker_id)._replace(shared_seed=self._shared_seed)
        worker.port.send(BEGIN, 0, -1, _codec.dumps(tuple(start)))
        for batch_index, indices in self._pass.replays(worker_id):
            body = _codec.dumps((batch_index, indices, self._pass.param(batch_index)))
            worker.port.send(REPLAY, 0, -1, body)

    def pull(self) -> None:
        """Sends the sampler's next task. If that fails, the error takes the batch's place."""
        batch_index = -1
        try:
            pulled = next(self._pass.tasks, None)
            if pulled is None or (worker := self.schedule.choose_worker()) == NO_WORKER:
                return
            batch_index, indices = pulled
            if self._is_stream:
                batch_index = self._pass.next_in_stream(worker)
            body = _codec.dumps((batch_index, indices, self._pass.param(batch_index)))
        except Exception as error:
            task_id = next(self._ids)
            result = Result(ERROR, task_id, error)
            self.schedule.add(Task(task_id, batch_index, NO_WORKER, result=result))
            return
        task = Task(next(self._ids), batch_index, worker, body)
        self.schedule.add(task)
        self._send(task)

    def _send(self, task: Task) -> None:
        worker = self._pool.workers[task.worker]
        if self.schedule.balanced:
            task.ticket = worker.tickets
            worker.tickets += 1
        worker.port.send(FETCH, task.id, task.ticket, task.body)

    def rebalance(self) -> None:
        """Takes in what has arrived, and gives waiting tasks to idle workers."""
        while (ready := self._inbox.wait(0)) >= 0:
            self._take(ready)
        for task, idle in self.schedule.movable():
            if self._pool.workers[task.worker].port.claim(task.ticket):
                self.schedule.move(task, idle)
                self._send(task)

    def _take(self, ready: int) -> None:
        result = self._inbox.take(ready)
        self.schedule.answer(result.id, result, result.seconds)

    def finish(self, task: Task) -> Result:
        return self._inbox.finish(task.result, task.worker)

    def receive(self) -> None:
        """Waits for one answer, or for a dead worker to be replaced."""
        deadline = perf_counter() + self._timeout_s if self._timeout_s else float("inf")
        wait_s = min(self._timeout_s or POLL_S, POLL_S)
        while True:
            self.consistent = True
            ready = self._inbox.wait(wait_s)
            if ready >= 0:
                self.consistent = False
                return self._take(ready)
            now = perf_counter()
            if self.watch(now, ready == native.HUNG_UP):
                self.consistent = False
                return None
            if now >= deadline:
                raise RuntimeError(self._describe_timeout())
            wait_s = min(deadline - now, POLL_S)

    def drain(self) -> None:
        """Lets an abandoned pass's tasks run, as stock does: they advance the workers' streams."""
        while any(self.schedule.unanswered):
            self.receive()

    def watch(self, now: float, hung_up: bool = False) -> bool:
        """Raises if a worker has died, or replaces it and returns True."""
        if now < self._check_at and not hung_up:
            return False
        self._check_at = now + POLL_S / 2
        dead = None if self.closing else self._pool.find_dead(hung_up)
        if self.closing or self._pool.exiting:
            raise RuntimeError("This DataLoader was closed while it waited for a batch.")
        if dead is None:
            return False
        was_consistent, self.consistent = self.consistent, False
        self._check_at = 0.0
        self._recover(dead)
        self.consistent = was_consistent
        return True

    def _recover(self, worker_id: int) -> None:
        for result in self._inbox.close():
            self.schedule.answer(result.id, result)
        # What the worker finished before it died is good, and must not be done twice.
        for result in self._inbox.take_all():
            self.schedule.answer(result.id, result)
        report = self._pool.describe_death(worker_id, self._describe_work(worker_id))
        allowed = self._pass.max_worker_restarts
        if self.meter.restarts >= allowed:
            spent = f"\nAll {allowed} restarts that max_worker_restarts allows were used."
            raise WorkerDiedError(report + spent if allowed else report)
        self._collect_times()
        self.meter.restarts += 1
        self._replacements += 1
        # A new seed, or it would repeat the augmentations of the worker that it replaces.
        workers = self._pool.workers
        self._pool.replace(worker_id, self._base_seed + len(workers) * self._replacements)
        self._seen_times[worker_id] = workers[worker_id].port.times()
        self._inbox = self._open_inbox(self._ports())
        self._brief(worker_id)
        for task in self.schedule.unanswered[worker_id].values():
            self._send(task)
        warnings.warn(
            f"{report}\nshmloader replaced it and loads its batches again "
            f"(restart {self.meter.restarts} of {allowed}).",
            RuntimeWarning,
            stacklevel=2,
        )

    def _ports(self) -> list[native.ConsumerPort]:
        return [worker.port for worker in self._pool.workers]

    def _describe_work(self, worker_id: int) -> str:
        task = next(iter(self.schedule.unanswered[worker_id].values()), None)
        if task is None:
            return "It had no batch in hand."
        text = f"It had batch {task.batch_index} in hand"
        if not self._is_stream:
            with contextlib.suppress(Exception):
                text += f", of dataset indices {_fields.brief(_codec.loads(task.body)[1])}"
        return f"{text}."

    def _describe_timeout(self) -> str:
        oldest = next(task for task in self.schedule.undelivered.values() if task.result is None)
        worker = self._pool.workers[oldest.worker]
        doing = self._describe_work(oldest.worker)
        if not worker.port.started():
            doing = f"It had not finished starting. {doing}"
        return (
            f"DataLoader timed out after {self._timeout_s} seconds, waiting for worker "
            f"{oldest.worker} (pid {self.meter.pids[oldest.worker]}). {doing}\n{worker.stack()}"
        ).strip()

    def _collect_times(self) -> None:
        for worker_id, worker in enumerate(self._pool.workers[: len(self.meter.times)]):
            if not worker.closed:
                times = worker.port.times()
                self.meter.add_times(worker_id, times, since=self._seen_times[worker_id])
                self._seen_times[worker_id] = times

    def measure(self) -> None:
        """Brings the meter up to date. Reading a worker's memory takes several milliseconds."""
        if self._pool.stopped:
            return
        self._collect_times()
        meter = self.meter

        def read(worker_id: int) -> None:
            with contextlib.suppress(psutil.Error):
                if uss := psutil.Process(meter.pids[worker_id]).memory_full_info().uss:
                    meter.private_bytes[worker_id] = uss

        threads = [threading.Thread(target=read, args=(n,)) for n in range(1, len(meter.pids))]
        with contextlib.suppress(RuntimeError):  # No thread can start: it is only a statistic.
            for thread in threads:
                thread.start()
        read(0)
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
        meter.measured_at = perf_counter()

    def close(self) -> None:
        """Comes before stopping the pool."""
        self.closing = True
        self.meter.refresh = None
        self.schedule = Schedule(0, 0, in_order=True, balanced=False)
        self._inbox.close()
        self._collect_times()
