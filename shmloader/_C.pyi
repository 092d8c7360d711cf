from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

_T = TypeVar("_T")
_R = TypeVar("_R")

HUNG_UP: int

class Memory:
    """A writable buffer over all of a shared file. It does not need `fd` to stay open."""

    def __init__(self, fd: int, /) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Collector:
    """Gathers a pickle's plain tensors, plain arrays and large bytes objects."""

    def __init__(self, tensors: bool, arrays: bool, /) -> None: ...
    def persistent_id(self, obj: object, /) -> int | None: ...
    def count(self) -> int: ...

class Ring:
    def __init__(self, initial_bytes: int, /) -> None: ...
    def fileno(self) -> int: ...
    def usage(self) -> tuple[int, int]:
        """Bytes with pages behind them, and how many of those the user holds."""
    def begin_epoch(self) -> None: ...
    def close(self) -> None: ...

class ConsumerPort:
    """The consumer's end of one worker. It duplicates `bell`."""

    def __init__(self, ring: Ring, depth: int, task_bytes: int, bell: int, /) -> None: ...
    def take_link_fd(self) -> int:
        """The descriptor that the worker needs. The caller closes it."""
    def send(self, kind: int, id: int, ticket: int, body: bytes, /) -> None:
        """Never blocks. Tickets count from 0; a task with -1 cannot be claimed."""
    def receive(self) -> tuple[int, int, float, int, list[Any] | Exception] | None:
        """The next result's kind, id, seconds in the worker, bytes and leaves."""
    def claim(self, ticket: int, /) -> bool:
        """Takes back the task that the worker would start next, if this is its ticket."""
    def started(self) -> bool: ...
    def hung_up(self) -> bool: ...
    def times(self) -> tuple[float, float, float, float]:
        """Seconds in fetch, collate, hand-off and idle."""
    def ignore_sigterm(self, ignore: bool, /) -> None: ...
    def obey_sigterm(self) -> None:
        """Overrides `ignore_sigterm` for good."""
    def request_stop(self) -> None: ...
    def close(self, worker_is_dead: bool, /) -> None:
        """Readies the ring for another worker, or closes it if this one may still write."""

class WorkerPort:
    """Makes this process a worker. It takes over the descriptors."""

    def __init__(self, link_fd: int, ring_fd: int, bell: int, consumer_pid: int, /) -> None: ...
    def next_task(self) -> tuple[int, int, bytes] | None:
        """Waits for a task's kind, id and body. None means exit."""
    def publish(
        self,
        kind: int,
        id: int,
        leaves: Collector,
        skeleton: bytes,
        fetch: float,
        collate: float,
        /,
    ) -> bool:
        """Sends a result, and returns whether it did not fit into the ring."""

def bind_torch(tensor: type, strided: torch.layout, inspect: object, make: object, /) -> None: ...
def transport() -> str: ...
def watch_cgroups(*limit_usage_stat: tuple[int, str, str]) -> None: ...
def create_file(size: int, /) -> int:
    """The descriptor of new, committed, anonymous shared memory."""

def empty_bytes(size: int, /) -> torch.Tensor:
    """An aligned uint8 tensor; in a worker, a large one lies in the ring."""

def stack(samples: Sequence[Any], arrays_stay_arrays: bool, /) -> Any:
    """Stacks like `empty_bytes` allocates. None unless the samples are plain and alike."""

def call_allocating_in_ring(function: Callable[[_T], _R], argument: _T, /) -> _R: ...
def pack(leaves: Collector, skeleton: bytes, /) -> bytes:
    """A self-contained message. Its first byte is zero."""

def unpack(message: bytes, /) -> list[Any]:
    """The leaves, then the skeleton."""

def wait_for_result(ports: list[ConsumerPort], timeout: float, /) -> int:
    """The position of the port with the oldest result, or a negative number such as HUNG_UP."""
