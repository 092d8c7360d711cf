"""Runs scripts in real processes, and looks at what a process holds."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

import shmloader
from support import warm_python

PRELUDE = """\
import multiprocessing, os, signal, sys, time
import numpy as np, torch
import shmloader
from shmloader import DataLoader
from support.datasets import *
from support.processes import *
if __name__ == "__main__":
    multiprocessing.set_start_method("fork", force=True)
"""


def environment(**extra):
    folders = [Path(shmloader.__file__).parents[1], Path(__file__).parents[1]]
    quiet = "ignore:This DataLoader will create,ignore:This process:DeprecationWarning"
    path = os.pathsep.join(map(str, folders))
    return {**os.environ, "PYTHONPATH": path, "PYTHONWARNINGS": quiet, **extra}


@contextlib.contextmanager
def started(command, cwd=None, **variables):
    """A process in a group of its own, which is killed afterwards."""
    with subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        env=environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.returncode is None:  # torchrun gives each rank a group of its own.
                for descendant in psutil.Process(process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        descendant.kill()
            # Once it is reaped, a process with its pid is a stranger, and so is that one's group.
            if process.returncode is None or not psutil.pid_exists(process.pid):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def signal_own_group(number):
    """For a script that `run` or `started` gave a session. Any other group has strangers in it."""
    assert os.getsid(0) == os.getpid()
    os.killpg(os.getpid(), number)


def run(command, code=0, timeout=100, cwd=None, **variables):
    words, wanted = list(map(str, command)), environment(**variables)
    if _imports_torch_first(words) and warm_python.can_run(words, wanted, environment()):
        # torchmetrics is nearly all of the time that Lightning takes to import.
        preload = ("torchmetrics",) if "lightning" in Path(words[1]).read_text() else ()
        returned, out, err = warm_python.run(words, cwd, wanted, timeout, preload)
    else:
        with started(command, cwd, **variables) as process:
            out, err = process.communicate(timeout=timeout)
        returned = process.returncode
    assert returned == code, f"{out}\n{err}"
    return subprocess.CompletedProcess(command, code, out, err)


def _imports_torch_first(words):
    is_script = len(words) > 1 and words[1].endswith(".py") and os.path.isfile(words[1])
    return is_script and Path(words[1]).read_text().startswith(PRELUDE)


def script(folder, source):
    """The command that runs `source`."""
    path = folder / "script.py"
    path.write_text(PRELUDE + textwrap.dedent(source))
    return [sys.executable, path]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=10.0):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def pids_of(iterator):
    return [worker.pid for worker in iterator._workers]


def baseline(measure):
    """Without the garbage of earlier tests, which could be collected before the next reading."""
    gc.collect()
    return measure()


def descriptors():
    return psutil.Process().num_fds()


def mappings():
    return len(Path("/proc/self/maps").read_text().splitlines())


def shared_file_bytes():
    """The memory behind each shared file that this process has open, mapped or not."""
    sizes = {}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(link).startswith(("/memfd:shmloader", "/dev/shm/shml")):
                sizes[link.stat().st_ino] = link.stat().st_blocks * 512
    return sum(sizes.values())


def memory_bytes():
    """Private memory plus shared files."""
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["RssAnon"].split()[0]) * 1024 + shared_file_bytes()


def region_of(address):
    """The name, inode and offset of the file at `address`."""
    with open("/proc/self/maps") as maps:
        for span, _, offset, _, inode, *name in map(str.split, maps):
            start, end = (int(part, 16) for part in span.split("-"))
            if start <= address < end:
                return "".join(name), inode, int(offset, 16) + address - start
    raise LookupError(address)


def is_in_ring(region):
    """Takes a result of region_of()."""
    return region[0].startswith("/memfd:shmloader")


def leave_process_group():
    """torch 2.6 holds the GIL while it joins gloo's threads, and hangs if one of them has yet to
    free the tensors of the last collective. The barrier lets them."""
    from torch import distributed

    distributed.barrier()
    distributed.destroy_process_group()


def torchrun(processes, *arguments):
    """The command that runs a script on so many ranks."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    return [*command, f"--nproc-per-node={processes}", "--local-addr=127.0.0.1", *arguments]
