"""Anonymous shared memory that spawned workers can be handed, for data that lives long."""

from __future__ import annotations

import os
import weakref
from multiprocessing import reduction
from typing import Any

from shmloader._base import native


class Descriptor:
    """A descriptor among a new process's arguments. It owns nothing."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __reduce__(self) -> Any:
        return _inherit, (reduction.DupFd(self.fd),)


def _inherit(handle: Any) -> Descriptor:
    return Descriptor(handle.detach())


class Arena:
    """One file and one mapping. Views of `memory` stay valid after the arena is gone."""

    def __init__(self, descriptor: Descriptor) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor.fd).atexit = False
        os.set_inheritable(descriptor.fd, False)
        self.memory = memoryview(native.Memory(descriptor.fd))

    @classmethod
    def create(cls, size: int) -> Arena:
        return cls(Descriptor(native.create_file(max(size, 1))))

    def __reduce__(self) -> Any:
        return Arena, (self._descriptor,)
