"""Starts a loader's next epoch on a stand-in, to learn its first tasks and leave no trace."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from shmloader._base import Shadows, object_graph, rng, seeding, torch_private
from shmloader._transport import codec

from .epoch_plan import epoch_counter, plan_epoch, sampler_chain
from .head_start import Guess
from .iterator_base import LoaderIterator
from .options import asked_to_persist

_DRAWS = (torch.Tensor.random_, torch.randperm, torch.multinomial, torch.randint)
_CHANGED_BY_AN_EPOCH = ("sampler", "batch_sampler", "generator", "_own_generator", "batch_param_fn")


class Interlude(NamedTuple):
    """What the program does between the end of the samplers and the next `iter()`."""

    epoch_steps: list[int]  # To each of `epochs_of`.
    draws: list[int]  # From each of `generators_of`.


def _epoch_name(sampler: Any) -> str:
    return "epoch" if hasattr(sampler, "epoch") else "_epoch"


def epochs_of(loader: DataLoader[Any]) -> list[int | None]:
    """The one that the loader was given, and then each sampler's."""
    found = [getattr(sampler, _epoch_name(sampler), None) for sampler in sampler_chain(loader)]
    return [
        epoch_counter(loader).given,
        *(int(e) if isinstance(e, Integral) else None for e in found),
    ]


def generators_of(loader: DataLoader[Any]) -> list[torch.Generator]:
    """Those that other code draws from too: a validation loader, or dropout."""
    own = loader.generator
    return [torch.default_generator, *([] if own in (None, torch.default_generator) else [own])]


def rehearse(loader: Any, interlude: Interlude, base_seed: int, rank: int, count: int) -> Guess:
    with contextlib.ExitStack() as stack:
        stack.callback((shadows := Shadows()).forget)
        twin = _stand_in(loader, shadows)
        default = stack.enter_context(_apart_from_the_program(loader))
        for generator, draws in zip([default, twin.generator], interlude.draws, strict=False):
            rng.draw_bytes(generator, draws)
        _advance_epochs(twin, interlude.epoch_steps)
        plan = plan_epoch(twin)
        if not asked_to_persist(twin):
            base_seed = int(LoaderIterator(twin, plan.seed)._base_seed)
        sampler = torch_private.index_sampler(twin) if plan.seed is None else ()
        plan.open(twin, iter(sampler), base_seed, rank)
        tasks = itertools.islice(plan.tasks, count)
        bodies = [(n, codec.dumps((n, indices, plan.param(n)))) for n, indices in tasks]
    return Guess(plan.start(0), bodies)


def _stand_in(loader: Any, shadows: Shadows) -> Any:
    state = vars(loader)
    if isinstance(loader.dataset, torch.Tensor) or not hasattr(loader.dataset, "__dict__"):
        shadows.share(loader.dataset)  # It could only be copied whole.
    for sampler in reversed(sampler_chain(loader)):
        shadows.of(sampler, whole=True)
    twin: Any = object.__new__(
        next(c for c in type(loader).__mro__ if c.__module__.startswith("shmloader."))
    )
    vars(twin).update(
        state,
        **{name: shadows.of(state[name]) for name in _CHANGED_BY_AN_EPOCH if name in state},
        _epochs=dataclasses.replace(loader._epochs),
        pin_memory=False,
    )
    return twin


def _advance_epochs(twin: Any, steps: list[int]) -> None:
    given, *epochs = (
        None if epoch is None or not step else epoch + step
        for epoch, step in zip(epochs_of(twin), steps, strict=False)
    )
    if given is not None:
        twin.set_epoch(given)
    for sampler, epoch in zip(sampler_chain(twin), epochs, strict=False):
        if epoch is not None and epoch != getattr(sampler, name := _epoch_name(sampler)):
            if callable(set_epoch := getattr(sampler, "set_epoch", None)):
                set_epoch(epoch)
            else:
                setattr(sampler, name, epoch)


@contextlib.contextmanager
def _apart_from_the_program(loader: Any) -> Iterator[torch.Generator]:
    """Gives what the block uses as torch's global generator."""
    chain = sampler_chain(loader)
    if loader.batch_param_fn is None and not any(object_graph.is_users(type(s)) for s in chain):
        # No more than torch's own samplers runs, so other threads need not share a generator.
        with _DrawingFrom(default := copy.deepcopy(torch.default_generator)):
            yield default
        return
    code = [chain[0], loader.batch_param_fn]
    held = object_graph.reachable(code, "", through_code=True, avoid=loader.dataset, most=400)
    generators = [*rng.GLOBAL, *(part for _, part in held if rng.is_generator(part))]
    before = [(generator, rng.get_state(generator)) for generator in generators]
    try:
        yield torch.default_generator
    finally:
        used = [
            (generator, state) for generator, state in before if rng.get_state(generator) != state
        ]
        for generator, state in used:
            rng.set_state(generator, state)
    if any(generator in rng.GLOBAL for generator, _ in used):
        seeding.warn_of_other_threads(
            "To guess the next order, prefetch_next_epoch draws from the global random generators",
            "give the loader and its sampler one",
        )


class _DrawingFrom(TorchFunctionMode):
    """Replaces torch's global generator, for this thread alone."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DRAWS and kwargs.get("generator") in (None, torch.default_generator):
            kwargs = {**kwargs, "generator": self._generator}
        return func(*args, **kwargs)
