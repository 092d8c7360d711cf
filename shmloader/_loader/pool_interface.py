"""What the dispatcher asks of a pool, and the settings with which it runs one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol

from shmloader._transport import Clocks, Death, Start, Task

from .devices import ToDevice
from .hangs import HangWatch
from .receiver import AnswerSource
from .stages import Pin


class Pool(Protocol):
    """Workers, numbered from 0. Each answers its tasks in the order in which it got them."""

    is_stopping: bool

    @property
    def size(self) -> int: ...
    @property
    def answers(self) -> AnswerSource: ...
    def add(self, count: int, base_seed: int) -> None:
        """Starts more workers, and does not wait for them."""

    def has_started(self, worker_id: int) -> bool: ...
    def retire(self) -> None:
        """Stops the last worker, which has answered all of its tasks."""

    def begin(self, worker_id: int, start: Start) -> None:
        """Tells a worker that an epoch starts."""

    def submit(self, task: Task, cancellable: bool) -> None: ...
    def cancel(self, task: Task) -> bool:
        """Takes a task back, if it is the next that its worker would start."""

    def inspect(self, task: Task) -> None:
        """Sends a task whose body is a function, which the worker calls on its dataset."""

    def tell_all(self, kind: int) -> None:
        """Sends CANCEL, PAUSE or RESUME."""

    def sample_in_hand(self, worker_id: int) -> int:
        """The position of the sample being loaded, if the worker's task has `crashes`. Else -1."""

    def kill(self, worker_id: int) -> None: ...
    def find_dead(self, hung_up: bool) -> int | None: ...
    def replace(self, worker_id: int, base_seed: int) -> None:
        """Puts a new worker in the place of a dead one, whose answers have been taken."""

    def describe_death(self, worker_id: int, in_hand: str) -> Death: ...
    def describe_stuck(self, worker_id: int, in_hand: str) -> str: ...
    def usage(self, worker_id: int) -> tuple[int | None, Clocks]:
        """Returns the worker's pid, and its times so far."""


@dataclass(frozen=True)
class Settings:
    most_workers: int
    prefetch_factor: int = 2
    in_order: bool = True
    timeout_s: float = 0
    base_seed: int = 0
    is_iterable: bool = False
    pin: Pin | None = None
    to_device: ToDevice | None = None
    is_forked: bool = False
    hangs: HangWatch = field(default_factory=HangWatch)
