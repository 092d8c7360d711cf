"""Builds and loads "slow", a test accelerator with CUDA's rules for streams and memory.

Its sources are in tests/accelerator. Loading it changes torch for the whole process, so only a
child process does that.
"""

import ctypes
import fcntl
import functools
import hashlib
import os
import shlex
import subprocess
import sys
import types
from pathlib import Path
from typing import NamedTuple

import torch

SOURCES = Path(__file__).parents[1] / "accelerator"
CACHE = Path(__file__).parents[2] / "build" / "accelerator"
POISON = 0xA5


class Span(NamedTuple):
    kind: str
    stream: int
    start: float
    end: float


class _Span(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_int64),
        ("stream", ctypes.c_int64),
        ("start", ctypes.c_double),
        ("end", ctypes.c_double),
    )


def build():
    """The path of the library, which is compiled unless it is cached."""
    flags = ["-std=c++20", "-O0", "-shared", "-fPIC", "-pthread", "-Wall", "-Wextra", "-Werror"]
    flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    sources = [path.read_bytes() for path in sorted(SOURCES.iterdir()) if _is_source(path)]
    key = hashlib.sha256(repr((torch.__version__, flags, sources)).encode()).hexdigest()
    library = CACHE / f"slow-{key[:16]}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            root = Path(torch.__file__).parent
            # A build that is killed must not leave half a library under the final name.
            partial = library.with_suffix(f".{os.getpid()}.partial")
            command = [*shlex.split(os.environ.get("CXX", "c++")), *flags, "-o", partial]
            command += ["-isystem", root / "include", SOURCES / "accelerator.cpp"]
            subprocess.run([*command, "-L", root / "lib", "-lc10", "-ltorch_cpu"], check=True)
            partial.replace(library)
    return library


def _is_source(path):
    return path.suffix in (".cpp", ".h")


@functools.cache
def _library():
    library = ctypes.CDLL(str(build()))
    for counter in (library.slow_copies, library.slow_async_copies, library.slow_live_bytes):
        counter.restype = ctypes.c_int64
    return library


@functools.cache
def load():
    """Makes "slow" this process's accelerator. Returns this module, for the controls below."""
    torch.utils.rename_privateuse1_backend("slow")
    _library().slow_register()
    module = types.ModuleType("torch.slow")
    module.is_available = module.is_initialized = lambda: True
    module.device_count = lambda: 2
    module.current_device = torch.accelerator.current_device_index
    module.manual_seed_all = lambda seed: None
    module._is_in_bad_fork = lambda: False
    torch._register_device_module("slow", module)
    # torch.accelerator.synchronize() does nothing until torch counts the device as initialised.
    torch.empty(0, device="slow")
    return sys.modules[__name__]


def set_copy_seconds(seconds):
    """How long each host-to-device copy that is queued from now on takes."""
    _library().slow_set_copy_seconds(ctypes.c_double(seconds))


def busy(seconds):
    """Queues a sleeping kernel on the current stream."""
    _library().slow_busy(ctypes.c_double(seconds))


def read(tensor):
    """Queues a read on the current stream. The CPU tensor is valid once that has run."""
    result = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return result.copy_(tensor.detach(), non_blocking=True)


def hold(stream):
    """Work that is queued on `stream` from now on does not start before release()."""
    _library().slow_hold(stream.stream_id)


def release(stream):
    _library().slow_release(stream.stream_id)


def timeline():
    """Each finished "copy" to a device and "kernel" of busy(), on time.monotonic()'s clock."""
    spans, span = [], _Span()
    while _library().slow_span(len(spans), ctypes.byref(span)):
        spans.append(Span(("copy", "kernel")[span.kind], span.stream, span.start, span.end))
    return spans


def copies():
    """How many host-to-device copies have been queued."""
    return _library().slow_copies()


def async_copies():
    """How many of copies() came from pinned memory without blocking."""
    return _library().slow_async_copies()


def live_bytes():
    """The memory of the tensors that are alive on both devices."""
    return _library().slow_live_bytes()


def switches_for_events():
    """How often an event was used or destroyed while another device was current."""
    return _library().slow_switches_for_events()
