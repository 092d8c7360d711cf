"""The worker process: it takes over from its parent, and exits."""

from __future__ import annotations

import faulthandler
import gc
import os
import signal
import sys
import threading
import traceback
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from shmloader._base import MAY_PATCH, cgroups, native, torch_private
from shmloader._transport import Descriptor, Job

from . import open_files, signals, spawn_bootstrap
from .worker import Worker

if TYPE_CHECKING:
    from .job_pickling import Shipment


@dataclass(frozen=True)
class Boot:
    worker_id: int
    base_seed: int
    consumer_pid: int
    cgroup_limits: list[cgroups.MemoryLimit]
    files: bytes | None  # Those that it inherits, if the consumer knows them.
    link: Descriptor
    ring: Descriptor
    bell: Descriptor
    stack: Descriptor


def main(boot: Boot, job: Job | Shipment) -> None:
    port = _take_over_process(boot)
    try:
        Worker(port, boot.worker_id, boot.base_seed, job, boot.stack.fd).serve()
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
    if MAY_PATCH:
        # What was inherited belongs to the consumer: collecting it would run its finalizers here,
        # and copy its pages.
        gc.freeze()
        spawn_bootstrap.resume_full_collections()
        native.tune_malloc()
        _become_main_thread()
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
    return port


def _become_main_thread() -> None:
    """For a fork of a thread that Python did not start, such as one of TensorFlow's.

    Some Pythons, 3.11.7 among them, would exit from it with code 1 and lose its buffered output.
    """
    module: Any = threading
    if isinstance(threading.main_thread(), module._DummyThread):
        module._main_thread = module._MainThread()
