"""The worker process: seed, fetch, collate, publish."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import gc
import os
import signal
import sys
import threading
import traceback
import warnings
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch

from . import _batch_info, _codec, _collate, _compat, _fields, _open_files, _seeding, _signals
from ._arena import Descriptor
from ._batch_info import BatchInfo
from ._errors import Failure
from ._fetch import Fetcher, Stopped
from ._native import native
from ._protocol import BATCH, BEGIN, END, ERROR, FETCH, Job, Start
from ._shipping import Shipment


@dataclass(frozen=True)
class Boot:
    worker_id: int
    base_seed: int
    consumer_pid: int
    cgroup_limits: list[tuple[int, str, str]]
    link: Descriptor
    ring: Descriptor
    bell: Descriptor
    stack: Descriptor
    file_offsets: dict[int, int] | None  # None if the worker is no fork.


def main(boot: Boot, job: Job | Shipment) -> None:
    port = _take_over_process(boot)
    try:
        worker = _Worker(port, boot, job)
        while task := port.next_task():
            worker.handle(*task)
    except Stopped:
        pass
    except BaseException as error:
        _exit_at_once(error, boot.stack.fd)


def _exit_at_once(error: BaseException, stack_fd: int) -> None:
    """An ordinary exit would wait for the dataset's threads, and the consumer for the exit."""
    code = error.code if isinstance(error, SystemExit) else 1
    try:
        os.write(stack_fd, "".join(traceback.format_exception(error)).encode(errors="replace"))
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code & 0xFF if isinstance(code, int) else int(code is not None))


def _take_over_process(boot: Boot) -> native.WorkerPort:
    # What was inherited belongs to the consumer: collecting it would run its finalizers here,
    # and copy its pages.
    gc.freeze()
    for descriptor in (boot.link, boot.ring, boot.bell, boot.stack):
        os.set_inheritable(descriptor.fd, False)
    signal.set_wakeup_fd(-1)
    port = native.WorkerPort(boot.link.fd, boot.ring.fd, boot.bell.fd, boot.consumer_pid)
    _signals.protect_worker(port.handle_signal)
    if boot.file_offsets is not None:
        _open_files.reopen(boot.file_offsets)
    native.watch_cgroups(*boot.cgroup_limits)
    faulthandler.enable(boot.stack.fd)
    faulthandler.register(_signals.STACK, boot.stack.fd, chain=True)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _signals.EARLY)
    _compat.name_thread("pt_data_worker")
    torch.set_num_threads(1)
    _batch_info.in_context.set(None)
    _become_main_thread()
    return port


def _become_main_thread() -> None:
    """For a fork of a thread that Python did not start, such as one of TensorFlow's.

    Some Pythons, 3.11.7 among them, would exit from it with code 1 and lose its buffered output.
    """
    module: Any = threading
    if isinstance(threading.main_thread(), module._DummyThread):
        module._main_thread = module._MainThread()


class _Worker:
    def __init__(self, port: native.WorkerPort, boot: Boot, job: Job | Shipment) -> None:
        self._port = port
        self._id = boot.worker_id
        self._where = f"in DataLoader worker process {boot.worker_id}"
        self._init_failure: Failure | None = None
        self._pass_failure: Failure | None = None
        self._ended = False
        self._warned = False
        self._is_stream = job.is_stream
        try:
            self._job = job.open() if isinstance(job, Shipment) else job
            self._initialise(boot)
        except Exception as error:
            self._init_failure = Failure.capture(error, self._where, "While starting the worker.")

    def _initialise(self, boot: Boot) -> None:
        job = self._job
        _collate.redirect_into_ring()
        _seeding.seed_worker(boot.base_seed, boot.worker_id)
        _seeding.seed_datapipe(job.dataset, job.shared_seed)
        seed = boot.base_seed + boot.worker_id
        _compat.set_worker_info(boot.worker_id, job.num_workers, seed, job.dataset)
        if job.init_fn is not None:
            job.init_fn(boot.worker_id)

    def handle(self, kind: int, task_id: int, body: bytes) -> None:
        if kind == BEGIN:
            self._begin(body)
        elif kind == FETCH:
            self._answer(task_id, body)
        elif not self._pass_failure:
            self._load(body)

    def _begin(self, body: bytes) -> None:
        self._ended = False
        self._pass_failure = self._init_failure
        if self._init_failure:
            return
        try:
            self._start = Start(*_codec.loads(body))
            _seeding.seed_datapipe(self._job.dataset, self._start.shared_seed)
            if self._is_stream and self._start.seed_key is not None:
                _seeding.seed_batch((*self._start.seed_key, -1 - self._id), devices=False)
            collate_fn = functools.partial(native.call_allocating_in_ring, self._job.collate_fn)
            _batch_info.in_worker.info = BatchInfo(self._start.epoch, self._id, None, None)
            self._fetcher = Fetcher(self._job, self._start, collate_fn, self._port.stop_flag())
        except Exception as error:
            self._pass_failure = Failure.capture(error, self._where)
        finally:
            _batch_info.in_worker.info = None

    def _answer(self, task_id: int, body: bytes) -> None:
        started = perf_counter()
        value: Any
        collate_s = 0.0
        if self._ended:
            kind, value = END, (None, None)
        elif self._pass_failure:
            # A map dataset fails each batch. A stream would fail for ever, so it fails once.
            kind, value = ERROR, self._pass_failure
            self._ended = self._is_stream
        else:
            kind, value = self._load(body)
            collate_s = self._fetcher.collate_s
        fetch_s = perf_counter() - started - collate_s
        try:
            encoded = _codec.encode(value)
            del value  # A leaf that nothing else refers to is sent without a copy.
            overflowed = self._port.publish(kind, task_id, encoded, fetch_s, collate_s)
        except Exception as error:
            failure = Failure.capture(error, self._where, self._explain_sending(body))
            overflowed = self._port.publish(ERROR, task_id, _codec.encode(failure), 0.0, 0.0)
        if overflowed and not self._warned:
            self._warned = True
            with contextlib.suppress(Warning):  # A filter that raises must not end the worker.
                warnings.warn(
                    "shmloader's ring is full, so batches take a slower way. Raise `ulimit -f`, "
                    "or enlarge /dev/shm if memfd_create is not available.",
                    stacklevel=1,
                )

    def _load(self, body: bytes) -> tuple[int, Any]:
        fetcher, start = self._fetcher, self._start
        try:
            batch_index, indices, param = _codec.loads(body)
        except Exception as error:
            return ERROR, Failure.capture(error, self._where, "While unpickling the indices.")
        visible = None if self._is_stream else indices
        _batch_info.in_worker.info = BatchInfo(start.epoch, batch_index, visible, param)
        try:
            if start.seed_key is not None:
                _seeding.seed_batch((*start.seed_key, batch_index), torch.cuda.is_initialized())
            try:
                return BATCH, (fetcher.fetch(indices), fetcher.snapshot())
            except StopIteration:
                if not self._is_stream:
                    raise
                self._ended = True
                return END, (None, fetcher.snapshot(finished=True))
        except Exception as error:
            detail = ""
            with contextlib.suppress(Exception):
                detail = fetcher.explain(error, indices)
            return ERROR, Failure.capture(error, self._where, detail)
        finally:
            _batch_info.in_worker.info = None

    def _explain_sending(self, body: bytes) -> str:
        if self._is_stream:
            return "While sending a batch."
        return f"While sending the batch of dataset indices {_fields.brief(_codec.loads(body)[1])}."
