"""Loads a map dataset's samples with `fetch_concurrency` or `max_bad_samples`."""

from __future__ import annotations

import errno
import functools
import inspect
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from typing import Any

import torch
from torch.utils.data import Subset

from shmloader._base import fields
from shmloader._datasets import NotRepeatable, Unfinished, begin_read, begin_reads, threaded_parts
from shmloader._transport import Failure, Job, Start, WorkerDiedError

from . import batch_info
from .concurrency import Call, CannotCall, Executor, wait_for_closed_executors
from .samples import MapSamples, NothingLeft, Stopped, loads_in_bulk
from .thread_safety import SampleWatch, UnsafeOnThreads

# While it waits for a sample, a worker looks this often for new tasks and for a request to stop.
_POLL_S = 0.005
_NOT_THE_SAMPLES_FAULT = (CannotCall, NotRepeatable, UnsafeOnThreads)


class ManagedSamples(MapSamples):
    """If `prefetch` is used, `load` must get the batches in the same order."""

    def __init__(self, job: Job, start: Start, stop_flag: Sequence[int]) -> None:
        super().__init__(job, start.snapshot, stop_flag)
        self._skips = start.skips_bad_samples
        self._in_bulk = job.batched and loads_in_bulk(job.dataset)
        inner = job.dataset
        while type(inner) is Subset:
            inner = inner.dataset
        self._read: Callable[[Any], Any]
        # A cache's transform is left for `_result`, which runs on one thread and in order.
        if self._in_bulk:
            self._read, method = functools.partial(begin_reads, job.dataset), inner.__getitems__
        else:
            read = begin_read if job.batched else _read_unbatched
            self._read, method = functools.partial(read, job.dataset), inner.__getitem__
        self._is_async = inspect.iscoroutinefunction(method)
        self.executor = (
            Executor(job.dataset, self._is_async, start.concurrency) if start.concurrency else None
        )
        self._watch: SampleWatch | None = None
        self._seeded_threads = start.concurrency if start.seed_key else 0
        self._may_have_drawn = start.seed_key is not None  # This thread may have drawn numbers.
        self._ahead: deque[tuple[Any, list[Call]]] = deque()
        self._in_hand: list[Call] = []
        self._failed_at: list[Any] = []
        self.bad: list[tuple[Any, Failure]] = []  # The last batch's bad indices and errors.
        self._is_closed = False
        self.while_waiting: Callable[[], None] | None = None

    def prefetch(self, info: batch_info.Fields) -> None:
        self._ahead.append((info[2], self._start_calls(info, self._arguments(info[2]))))

    def _arguments(self, indices: Any) -> Iterable[Any]:
        is_one_call = self._in_bulk or not self._job.batched
        return [indices] if is_one_call else indices

    def _start_calls(self, info: batch_info.Fields, arguments: Iterable[Any]) -> list[Call]:
        if self.executor and self._watch is None:
            self._watch = SampleWatch(
                threaded_parts(self._job.dataset), self._is_async, self._seeded_threads
            )
        calls = [Call(self._read, argument, info, self._watch) for argument in arguments]
        for call in calls if self.executor else ():
            self.executor.start(call)  # type: ignore[union-attr]
        return calls

    def load(self, indices: Any) -> Any:
        self.bad, self._failed_at = [], []
        if self._ahead and self._ahead[0][0] is indices:
            _, calls = self._ahead.popleft()
        else:
            calls = self._start_calls(batch_info.current(), self._arguments(indices))
        self._in_hand = calls
        if self._watch and self._watch.is_watching and self._may_have_drawn:
            self._watch.ignore_draws_so_far()
        self._may_have_drawn = True
        try:
            if not self._in_bulk:
                return self._whole([self._attempt(call.argument, call)[0] for call in calls])
            try:
                samples = self._result(calls[0])
            except Exception as error:
                if not self._may_skip(error):
                    raise
                _drop_frames(error)
            else:
                if not (self._skips and type(samples) is list and any(s is None for s in samples)):
                    return samples
            return self.load_one_by_one(indices, {}, lambda _: None)
        except KeyboardInterrupt:  # If the loop goes on, it asks for this batch again.
            if self.executor is not None:
                self._ahead.appendleft((indices, calls))
            raise
        finally:
            _cancel(calls)
            self._in_hand = [
                call for call in self._in_hand if self.executor and call.future.running()
            ]

    def load_one_by_one(
        self, indices: Any, crashes: dict[int, str], note_sample: Callable[[int], None]
    ) -> Any:
        """Finds the samples that spoil a bulk read, or that crash the process."""
        self.bad, self._failed_at, good, samples = [], [], [], []
        for position, index in enumerate(indices if self._job.batched else [indices]):
            if position in crashes:
                self._leave_out(index, WorkerDiedError(crashes[position]))
                continue
            note_sample(position)
            self._in_hand = self._start_calls(
                batch_info.current(), [[index] if self._in_bulk else index]
            )
            sample, is_good = self._attempt(index, self._in_hand[0])
            note_sample(-1)
            good += [index] * is_good
            samples.append(sample)
        if not self._in_bulk or not good:
            return self._whole(samples)
        # What a bulk read returns need not be a list that we could put together.
        self._in_hand = self._start_calls(batch_info.current(), [good])
        try:
            return self._result(self._in_hand[0])
        except Exception as error:
            singles = [sample for sample in samples if sample is not None]
            if not (self._may_skip(error) and all(type(single) is list for single in singles)):
                raise
            _drop_frames(error)
            return [sample for single in singles for sample in single]

    def _attempt(self, index: Any, call: Call) -> tuple[Any, bool]:
        """Returns the sample and True, or None and False if the sample is left out."""
        try:
            sample = self._result(call)
        except Exception as error:
            if not self._may_skip(error):
                self._failed_at = [index]
                raise
            self._leave_out(index, error)
            return None, False
        if self._skips and _is_nothing(sample, self._in_bulk):
            self._leave_out(index, ValueError("The sample is None."))
            return None, False
        return sample, True

    def _may_skip(self, error: Exception) -> bool:
        return self._skips and not (
            isinstance(error, _NOT_THE_SAMPLES_FAULT) or _is_lack_of_memory(error)
        )

    def _leave_out(self, index: Any, error: Exception) -> None:
        self.bad.append((index, Failure.capture(error, f"at dataset index {fields.brief(index)}")))
        _drop_frames(error)

    def _whole(self, samples: list[Any]) -> Any:
        if self.bad and not (samples := [sample for sample in samples if sample is not None]):
            raise NothingLeft
        return samples if self._job.batched else samples[0]

    def _result(self, call: Call) -> Any:
        result, watch = self._wait_for(call), self._watch
        if watch and watch.is_watching:
            watch.judge()
        if watch and watch.hazard:
            if self.executor and not self.while_waiting:  # A worker's threads disturb nobody.
                self.executor.wait_for_calls(since=time.monotonic())
            raise UnsafeOnThreads(watch.hazard)
        if type(result) is Unfinished:
            result = result.finish()
            if watch and watch.is_watching:
                watch.ignore_draws_so_far()
        return result

    def _wait_for(self, call: Call) -> Any:
        if self._stop_flag[0]:
            raise Stopped
        if self.executor is None:
            return self._read(call.argument)
        while self.while_waiting and not (call.future.done() and not call.future.cancelled()):
            self._restart_if_cancelled(call, self.executor)
            if not futures.wait([call.future], _POLL_S).done:
                self.while_waiting()
            if self._stop_flag[0]:
                raise Stopped
        while True:
            self._restart_if_cancelled(call, self.executor)
            try:
                return call.future.result()
            except futures.CancelledError:
                if not call.future.cancelled():  # The dataset itself raised CancelledError.
                    raise

    def _restart_if_cancelled(self, call: Call, executor: Executor) -> None:
        """Restarts the cancelled calls, when the loop goes on after an interrupt or a timeout."""
        if call.future.cancelled():
            if self._is_closed:
                raise CannotCall("This DataLoader was closed while it waited for a batch.")
            if executor.is_closed:  # The program is exiting.
                raise SystemExit  # Ends the thread without a word.
            for each in self._all_calls():
                if each.future.cancelled():
                    executor.start(each)

    def _all_calls(self) -> list[Call]:
        return [*self._in_hand, *(call for _, calls in list(self._ahead) for call in calls)]

    def cancel(self, forget: bool = False) -> None:
        """Cancels the calls that have not started. Unless forgotten, they start again if needed."""
        _cancel(self._all_calls())
        if forget:
            self._ahead.clear()

    def close(self, wait: bool) -> None:
        self._is_closed = True
        if self._watch:
            self._watch.close()
        if self.executor is not None:
            self.cancel()
            self.executor.close(self._job.dataset)
            futures.wait(
                [call.future for call in self._all_calls() if wait and call.future.running()]
            )

    def finish(self) -> None:
        """Waits for all calls, those of earlier epochs too, before a worker exits."""
        self.close(wait=True)
        wait_for_closed_executors(async_too=True)

    def describe_stuck(self) -> str:
        running = [call for call in self._in_hand if self.executor and call.future.running()]
        return "".join(
            f"\nStill loading dataset index {fields.brief(call.argument)} (latest call last):\n"
            + call.stack()
            for call in running[:4]
        )

    def place_of_error(self, indices: Any) -> str:
        if self._failed_at:
            return f"While loading dataset index {fields.brief(self._failed_at[0])}."
        return super().place_of_error(indices)


def _read_unbatched(dataset: Any, index: Any) -> Any:
    """Reads a sample with no batch sampler, where a Subset takes a list index for a batch."""
    return dataset[index] if isinstance(index, list) else begin_read(dataset, index)


def _is_lack_of_memory(error: Exception) -> bool:
    return (
        isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError))
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or "can't allocate memory" in str(error.args[:1])  # torch's, on the CPU.
    )


def _drop_frames(error: BaseException | None) -> None:
    """Drops tracebacks, whose cycle through the future would keep the batch and the iterator."""
    if error is not None and error.__traceback__ is not None:
        error.__traceback__ = None
        _drop_frames(error.__cause__)
        _drop_frames(error.__context__)


def _is_nothing(sample: Any, in_bulk: bool) -> bool:
    return sample is None or (
        in_bulk and type(sample) is list and len(sample) == 1 and sample[0] is None
    )


def _cancel(calls: list[Call]) -> None:
    for call in calls:
        if (future := getattr(call, "future", None)) is not None:
            future.cancel()
