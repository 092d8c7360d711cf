"""For `prefetch_next_epoch`: computes the next epoch's first tasks, or says why it cannot."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import weakref
from numbers import Integral
from typing import Any

import torch
from torch.utils.data import DataLoader

from shmloader._base import object_graph, torch_private
from shmloader._transport import Start, codec

from . import known_samplers
from .epoch_plan import EpochPlan, Planning, epoch_counter, plan_epoch
from .options import Options


class NextEpoch:
    """Predicts a loader's next epoch, and outlives a pool.

    `obstacle` says why the coming epoch has no head start.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = weakref.ref(loader)  # The loader owns us.
        self.obstacle: str | None = "it is the first"
        self.rank = 0
        # By how much the program raises each of `_epochs_of` between epochs.
        self._steps: list[int] | None = None
        self._epochs_at_start = _epochs_of(loader)
        self._epochs_at_end: list[int | None] | None = None
        self._shares_memory = False

    def epoch_begins(self, loader: DataLoader[Any]) -> None:
        """Notes how the program advanced the epoch numbers. Call it before the epoch draws."""
        self._epochs_at_start = _epochs_of(loader)
        if self._epochs_at_end is not None:
            pairs = zip(self._epochs_at_end, self._epochs_at_start, strict=False)
            steps = [(now or 0) - (then or 0) for then, now in pairs]
            self._steps, self._epochs_at_end = [1 if step < 0 else step for step in steps], None

    def workers_started(self, loader: DataLoader[Any], pool_shares_tensors: bool) -> None:
        """Persistent workers keep their copies, so only shared memory can change for them."""
        copied = loader.dataset, loader.collate_fn, loader.worker_init_fn
        self._shares_memory = pool_shares_tensors or bool(object_graph.shared_memory_in(copied))

    def take_obstacle(self) -> str:
        obstacle, self.obstacle = self.obstacle, None
        return obstacle or "its workers had not reached the end of an epoch before it"

    def first_tasks(self, count: int) -> tuple[Start, list[tuple[int, bytes]]] | None:
        """Returns worker 0's Start, and each task's index and body, once the sampler has ended."""
        loader: Any = self._loader()
        if loader is None:
            return None
        self._epochs_at_end = _epochs_of(loader)
        unknown = known_samplers.unknown_in(torch_private.index_sampler(loader))
        if unknown is not None:
            self.obstacle = f"its sampler, a {type(unknown).__name__}, runs only as an epoch starts"
        elif Options.of(loader).batch_param_fn is not None:
            self.obstacle = "batch_param_fn runs only once an epoch has started"
        elif self._shares_memory:
            self.obstacle = (
                "the dataset holds shared memory, which may change before an epoch starts"
            )
        else:
            try:
                return self._start_a_copy(loader, count)
            except Exception as error:
                self.obstacle = f"its order could not be computed ({error!r})"
        return None

    def _start_a_copy(self, loader: Any, count: int) -> tuple[Start, list[tuple[int, bytes]]]:
        twin = _copy_with_own_samplers(loader)
        # At first it expects a `set_epoch`, unless the sampler has advanced by itself.
        pairs = zip(self._epochs_at_start, _epochs_of(loader), strict=False)
        _advance_epochs(twin, self._steps or [int(then == now) for then, now in pairs])
        plan = plan_epoch(twin)
        with shuffling_for(twin, plan):
            sampler = torch_private.index_sampler(twin) if plan.seed is None else ()
            plan.open(twin, iter(sampler), base_seed=0, rank=self.rank)
            tasks = itertools.islice(plan.tasks, count)
            return plan.start(0), [(n, codec.dumps((n, indices, None))) for n, indices in tasks]


def shuffling_for(loader: Any, plan: EpochPlan) -> contextlib.AbstractContextManager[None]:
    """A context for an epoch's start, in which the shuffle is independent of the loop's draws."""
    sampler = torch_private.index_sampler(loader)
    has_option = plan.seed is None and Options.of(loader).prefetch_next_epoch
    if not (has_option and known_samplers.shuffles_from_global(sampler)):
        return contextlib.nullcontext()
    if vars(loader).get("_own_generator") is None:
        seed = int(torch.randint(2**62, ()))
        loader._own_generator = torch.Generator().manual_seed(seed)
    return known_samplers.shuffling_from(sampler, loader._own_generator)


def _epochs_of(loader: DataLoader[Any]) -> list[int | None]:
    """Returns the epoch that the loader was given, and then each sampler's epoch."""
    samplers = known_samplers.layers(torch_private.index_sampler(loader))
    found = [epoch_counter(loader).given, *(getattr(each, "epoch", None) for each in samplers)]
    return [int(epoch) if isinstance(epoch, Integral) else None for epoch in found]


def _advance_epochs(twin: Any, steps: list[int]) -> None:
    given, *epochs = _epochs_of(twin)
    if given is not None:
        twin._epochs.given = given + steps[0]
    samplers = known_samplers.layers(torch_private.index_sampler(twin))
    for sampler, epoch, step in zip(samplers, epochs, steps[1:], strict=False):
        if epoch is not None:
            sampler.epoch = epoch + step


class _StockTwin(DataLoader[Any], Planning):
    """The class of the copy of a stock loader, to which `install` gave the option."""


def _copy_with_own_samplers(loader: Any) -> Any:
    """Copies the loader as one of our own classes, so that none of a subclass's code runs."""
    ours = (cls for cls in type(loader).__mro__ if cls.__module__.startswith("shmloader."))
    twin: Any = object.__new__(next(ours, _StockTwin))
    state, generators = vars(twin), {id(torch.default_generator): torch.default_generator}
    state.update(vars(loader), **Options.of(loader)._asdict(), pin_memory=False)
    state["_epochs"] = dataclasses.replace(epoch_counter(loader))
    for name in state.keys() & {"generator", "_own_generator"}:
        state[name] = copy.deepcopy(state[name], generators)
    for name in ("sampler", "batch_sampler"):
        state[name] = known_samplers.clone(state[name], generators)
    return twin
