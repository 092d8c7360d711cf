"""A worker's loop: it takes tasks, has the runner make their batches, and answers in order."""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import functools
import os
import traceback
import warnings
from collections import deque
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch

from shmloader import _transforms
from shmloader._base import fields, native, seeding, torch_private
from shmloader._fetch import BatchRunner, Stopped, WorkerHost
from shmloader._transport import (
    BATCH,
    BEGIN,
    CANCEL,
    EMPTY,
    END,
    ERROR,
    FETCH,
    INSPECT,
    PAUSE,
    PROBE,
    RESUME,
    Failure,
    Job,
    Start,
    codec,
)

if TYPE_CHECKING:
    from .job_pickling import Shipment

_NO_BATCH = None, None, (), None


class _Cancelled(BaseException):
    """The batch in hand is no longer wanted."""


class Worker:
    def __init__(
        self,
        port: native.WorkerPort,
        worker_id: int,
        base_seed: int,
        job: Job | Shipment,
        stack_fd: int,
    ) -> None:
        self._port = port
        self._where = f"in DataLoader worker process {worker_id}"
        self._stack_fd = stack_fd
        self._runner: BatchRunner | None = None
        # Each is a kind, an id, and a body or what it holds. Only concurrency takes several.
        self._messages: deque[tuple[int, int, Any]] = deque()
        self._init_failure: Failure | None = None
        self._epoch_failure: Failure | None = None
        self._indices: Any = None  # Of the batch in hand.
        self._before_guess: tuple[Any, ...] = ()
        self._ended = False
        self._warned = False
        self._is_iterable = job.is_iterable
        port.on_stack_request(self._write_stack)
        try:
            self._job = job if isinstance(job, Job) else job.open()
            self._initialise(worker_id, base_seed)
        except Exception as error:
            self._init_failure = Failure.capture(error, self._where, "While starting the worker.")

    def _initialise(self, worker_id: int, base_seed: int) -> None:
        job = self._job
        self._host = WorkerHost(self._port.stop_flag())
        seeding.seed_worker(base_seed, worker_id)
        seeding.seed_datapipe(job.dataset, job.shared_seed)
        info: dict[str, Any] = {"num_workers": job.num_workers, "seed": base_seed + worker_id}
        torch_private.swap_worker_info(
            torch_private.WorkerInfo(id=worker_id, **info, dataset=job.dataset)
        )
        if job.init_fn is not None:
            job.init_fn(worker_id)

    def serve(self) -> None:
        """Returns when it is asked to stop, once the samples in hand are loaded."""
        try:
            with contextlib.suppress(Stopped):
                self._run_tasks()
        except KeyboardInterrupt as interrupt:
            traceback.clear_frames(interrupt.__traceback__)  # They refer to the runner.
            self._let_go_of_dataset()
            raise
        if self._runner and self._runner.managed:
            self._runner.managed.finish()
        self._let_go_of_dataset()

    def _run_tasks(self) -> None:
        messages = self._messages
        while messages or self._take_message():
            kind, task_id, body = messages.popleft()
            if kind == BEGIN:
                self._begin(body)
            else:
                self._answer(kind, task_id, body)

    def _let_go_of_dataset(self) -> None:
        """The exit itself frees nothing, so it would close no generator and flush no file."""
        if not self._port.begin_cleanup():
            return
        self._runner = None
        _transforms.forget_transforms()
        # Before this version, stock's workers run no dataset's finalizer, and some rely on that.
        if torch.__version__ >= "2.14.0.dev0" and hasattr(self, "_job"):
            torch_private.swap_worker_info(None)
            self._job = dataclasses.replace(self._job, dataset=None)

    def _take_message(self) -> bool:
        """Waits for one. False means stop."""
        while (message := self._port.next_task()) is not None:
            if message[0] not in (CANCEL, PAUSE, RESUME):  # Nothing is loading.
                self._messages.append(message)
                return True
        return False

    def _look_ahead(self) -> None:
        """Starts to load the tasks that have come meanwhile."""
        runner, messages = self._runner, self._messages
        assert runner is not None and runner.managed is not None
        kind = FETCH
        # What follows a probe or a new epoch must wait for it.
        while kind == PAUSE or (
            self._port.has_task() and not (messages and messages[-1][0] not in (FETCH, EMPTY))
        ):
            if (message := self._port.next_task()) is None:
                raise Stopped
            kind, task_id, body = message
            if kind == CANCEL:
                runner.managed.cancel(forget=True)
                self._messages.extend(
                    [(EMPTY, messages.popleft()[1], None) for _ in list(messages)]
                )
                raise _Cancelled
            if kind == PAUSE:
                runner.managed.cancel()
            if kind == FETCH:
                with contextlib.suppress(Exception):  # It is reported in its turn.
                    runner.prefetch(*(decoded := codec.loads(body)))
                    body = decoded
            if kind not in (PAUSE, RESUME):
                messages.append((kind, task_id, body))

    def _begin(self, body: bytes) -> None:
        self._ended = False
        self._epoch_failure = self._init_failure
        if self._init_failure:
            return
        try:
            start = Start(*codec.loads(body))
            seeding.seed_datapipe(self._job.dataset, start.shared_seed)
            if self._runner and self._runner.managed:
                self._runner.managed.close(wait=True)
            if start.rewinds and self._before_guess:
                seeding.set_global_states(*self._before_guess)
            self._before_guess = seeding.global_states() if start.is_guess else ()
            self._host.is_concurrent = bool(start.concurrency)
            self._runner = BatchRunner(self._job, start, self._host)
        except Exception as error:
            self._epoch_failure = Failure.capture(error, self._where)

    def _write_stack(self) -> None:
        faulthandler.dump_traceback(self._stack_fd)
        # faulthandler shows no coroutine, and does not say which thread has which sample.
        if self._runner and self._runner.managed:
            os.write(self._stack_fd, self._runner.managed.describe_stuck().encode())
        os.write(self._stack_fd, b"\0")  # That was all.

    def _answer(self, kind: int, task_id: int, body: Any) -> None:
        started = perf_counter()
        value: Any
        collate_s = 0.0
        if kind == EMPTY:  # It was cancelled.
            value = _NO_BATCH
        elif kind == INSPECT:
            kind, value = BATCH, _NO_BATCH
            with contextlib.suppress(Exception):
                value = codec.loads(body)(self._job.dataset), *_NO_BATCH[1:]
        elif self._ended:
            kind, value = END, _NO_BATCH
        elif self._epoch_failure:
            # A map dataset fails each batch. An iterable one would fail for ever, so it fails once.
            kind, value = ERROR, self._epoch_failure
            self._ended = self._is_iterable
        else:
            kind, value = self._load(kind, body)
            collate_s = self._runner.collate_s if self._runner else 0.0
        fetch_s = perf_counter() - started - collate_s
        try:
            encoded = codec.encode(value)
            del value  # A leaf that nothing else refers to is sent without a copy.
            overflowed = self._port.publish(kind, task_id, encoded, started, fetch_s, collate_s)
        except Exception as error:
            failure = Failure.capture(error, self._where, self._explain_sending())
            overflowed = self._port.publish(
                ERROR, task_id, codec.encode(failure), started, 0.0, 0.0
            )
        if overflowed and not self._warned:
            self._warned = True
            with contextlib.suppress(Warning):  # A filter that raises must not end the worker.
                warnings.warn(
                    "shmloader's ring is full, so batches take a slower way. Raise `ulimit -f`, "
                    "or enlarge /dev/shm if memfd_create is not available.",
                    stacklevel=1,
                )

    def _load(self, kind: int, body: Any) -> tuple[int, Any]:
        runner, load = self._runner, None
        assert runner is not None
        try:
            if kind == PROBE and runner.managed:
                body, crashes = codec.loads(body)
                notes = {"crashes": crashes, "note_sample": self._port.note_sample}
                load = functools.partial(runner.managed.load_one_by_one, **notes)
            task = codec.loads(body) if type(body) is bytes else body
        except Exception as error:
            return ERROR, Failure.capture(error, self._where, "While unpickling the indices.")
        batch_index, self._indices, param = task
        _transforms.wrap_imported_classes()
        try:
            if runner.managed and self._host.is_concurrent:
                # A probe must be alone, or another sample's crash would be taken for its own.
                runner.managed.while_waiting = (lambda: None) if load else self._look_ahead
                if not load:
                    if type(body) is bytes:
                        runner.prefetch(*task)
                    self._look_ahead()
            kind, *value = runner.run(batch_index, self._indices, param, load)
        except _Cancelled:
            return EMPTY, _NO_BATCH
        except Exception as error:
            detail = ""
            with contextlib.suppress(Exception):
                detail = runner.explain(error, self._indices)
            return ERROR, Failure.capture(error, self._where, detail)
        self._ended = kind == END
        return kind, [*value, _transforms.timings.take()]

    def _explain_sending(self) -> str:
        if self._is_iterable:
            return "While sending a batch."
        return f"While sending the batch of dataset indices {fields.brief(self._indices)}."
