"""The worker process: it takes over from its parent, and then answers tasks."""

from __future__ import annotations

import contextlib
import faulthandler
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

from shmloader._base import fields, native, seeding, torch_private
from shmloader._fetch import BatchRunner, Stopped, WorkerHost
from shmloader._transport import BEGIN, END, ERROR, FETCH, Descriptor, Failure, Job, Start, codec

from . import open_files, signals
from .job_pickling import Shipment


@dataclass(frozen=True)
class Boot:
    worker_id: int
    base_seed: int
    consumer_pid: int
    cgroup_limits: list[tuple[int, str, str]]
    files: list[open_files.OpenFile] | None  # Those that it inherits, if the consumer knows them.
    link: Descriptor
    ring: Descriptor
    bell: Descriptor
    stack: Descriptor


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
    signals.protect_worker(port.handle_signal)
    open_files.reopen(open_files.find() if boot.files is None else boot.files)
    native.watch_cgroups(*boot.cgroup_limits)
    faulthandler.enable(boot.stack.fd)
    faulthandler.register(signals.STACK, boot.stack.fd, chain=True)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.EARLY)
    torch_private.name_thread("pt_data_worker")
    torch.set_num_threads(1)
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
        self._where = f"in DataLoader worker process {boot.worker_id}"
        self._init_failure: Failure | None = None
        self._epoch_failure: Failure | None = None
        self._ended = False
        self._warned = False
        self._is_iterable = job.is_iterable
        try:
            self._job = job.open() if isinstance(job, Shipment) else job
            self._initialise(boot)
        except Exception as error:
            self._init_failure = Failure.capture(error, self._where, "While starting the worker.")

    def _initialise(self, boot: Boot) -> None:
        job, worker_id = self._job, boot.worker_id
        self._host = WorkerHost(self._port.stop_flag())
        seeding.seed_worker(boot.base_seed, worker_id)
        seeding.seed_datapipe(job.dataset, job.shared_seed)
        info: dict[str, Any] = {"num_workers": job.num_workers, "seed": boot.base_seed + worker_id}
        torch_private.swap_worker_info(
            torch_private.WorkerInfo(id=worker_id, **info, dataset=job.dataset)
        )
        if job.init_fn is not None:
            job.init_fn(worker_id)

    def handle(self, kind: int, task_id: int, body: bytes) -> None:
        if kind == BEGIN:
            self._begin(body)
        elif kind == FETCH:
            self._answer(task_id, body)
        elif not self._epoch_failure:
            self._load(body)

    def _begin(self, body: bytes) -> None:
        self._ended = False
        self._epoch_failure = self._init_failure
        if self._init_failure:
            return
        try:
            start = Start(*codec.loads(body))
            seeding.seed_datapipe(self._job.dataset, start.shared_seed)
            self._runner = BatchRunner(self._job, start, self._host)
        except Exception as error:
            self._epoch_failure = Failure.capture(error, self._where)

    def _answer(self, task_id: int, body: bytes) -> None:
        started = perf_counter()
        value: Any
        collate_s = 0.0
        if self._ended:
            kind, value = END, (None, None)
        elif self._epoch_failure:
            # A map dataset fails each batch. An iterable one would fail for ever, so it fails once.
            kind, value = ERROR, self._epoch_failure
            self._ended = self._is_iterable
        else:
            kind, value = self._load(body)
            collate_s = self._runner.collate_s
        fetch_s = perf_counter() - started - collate_s
        try:
            encoded = codec.encode(value)
            del value  # A leaf that nothing else refers to is sent without a copy.
            overflowed = self._port.publish(kind, task_id, encoded, fetch_s, collate_s)
        except Exception as error:
            failure = Failure.capture(error, self._where, self._explain_sending(body))
            overflowed = self._port.publish(ERROR, task_id, codec.encode(failure), 0.0, 0.0)
        if overflowed and not self._warned:
            self._warned = True
            with contextlib.suppress(Warning):  # A filter that raises must not end the worker.
                warnings.warn(
                    "shmloader's ring is full, so batches take a slower way. Raise `ulimit -f`, "
                    "or enlarge /dev/shm if memfd_create is not available.",
                    stacklevel=1,
                )

    def _load(self, body: bytes) -> tuple[int, Any]:
        try:
            batch_index, indices, param = codec.loads(body)
        except Exception as error:
            return ERROR, Failure.capture(error, self._where, "While unpickling the indices.")
        try:
            kind, batch, snapshot = self._runner.run(batch_index, indices, param)
        except Exception as error:
            detail = ""
            with contextlib.suppress(Exception):
                detail = self._runner.explain(error, indices)
            return ERROR, Failure.capture(error, self._where, detail)
        self._ended = kind == END
        return kind, (batch, snapshot)

    def _explain_sending(self, body: bytes) -> str:
        if self._is_iterable:
            return "While sending a batch."
        return f"While sending the batch of dataset indices {fields.brief(codec.loads(body)[1])}."
