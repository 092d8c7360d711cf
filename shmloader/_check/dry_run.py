"""Runs a loader without leaving a trace in it or in the random streams."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset

from shmloader._base import object_graph, rng
from shmloader._fetch import dataset_state
from shmloader._loader import Planning

_ADVANCED_BY_AN_EPOCH = ("sampler", "batch_sampler", "generator", "_own_generator")


def copy_of(loader: DataLoader[Any], share_samplers: bool = False) -> Any:
    """A loader on the same dataset. None if the samplers cannot be copied, and are not shared."""
    # Our loaders give a copy of their epoch counter, and no iterator.
    original = Planning.__getstate__(loader) if isinstance(loader, Planning) else vars(loader)
    parts = {name: original[name] for name in _ADVANCED_BY_AN_EPOCH if name in original}
    shared = {
        id(value): value
        for _, value in object_graph.reachable(parts, "")
        if value is loader.dataset or isinstance(value, Dataset)
    }
    try:
        parts = copy.deepcopy(parts, shared)
    except Exception:
        if not share_samplers:
            return None
    trial = object.__new__(type(loader))
    vars(trial).update(original, **parts, persistent_workers=False, _iterator=None)
    if isinstance(loader, Planning):  # Only the batches matter, and where they are made.
        vars(trial).update(prefetch_next_epoch=False, _has_device=False)
        vars(trial).update(num_workers=int(loader.num_workers))
    return trial


def has_own_iter(loader: DataLoader[Any]) -> bool:
    """Whether a subclass's `__iter__` may do more than ours and torch's."""
    return type(loader).__iter__.__module__.partition(".")[0] not in ("torch", "shmloader")


@contextlib.contextmanager
def dataset_put_back(loader: DataLoader[Any]) -> Iterator[None]:
    """Without workers, a trial runs the loader's own dataset, which may count or keep its place."""
    dataset: Any = None if loader.num_workers else loader.dataset
    attributes = getattr(dataset, "__dict__", {})
    before = dict(attributes)
    keeps_place = dataset_state.is_stateful(dataset) and not dataset_state.is_hugging_face(dataset)
    state = copy.deepcopy(dataset.state_dict()) if keeps_place else None
    try:
        yield
    finally:
        attributes.clear()
        attributes.update(before)
        if keeps_place and _differs(dataset.state_dict(), state):
            dataset.load_state_dict(state)


def _differs(state: Any, other: Any) -> bool:
    try:
        return bool(state != other)
    except (ValueError, RuntimeError):  # It holds arrays.
        return True


class GeneratorsPutBack:
    """Puts back the global generators, and those that a loader and its dataset hold."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        owned = rng.used_by(loader, "loader")
        self._generators = [*rng.GLOBAL, *owned.values()]

    def _states(self) -> list[bytes]:
        return [rng.get_state(generator) for generator in self._generators]

    def __enter__(self) -> GeneratorsPutBack:
        self._before = self._states()
        return self

    def __exit__(self, *exception: object) -> None:
        self._after = self._states()
        for generator, state in zip(self._generators, self._before, strict=True):
            rng.set_state(generator, state)

    def redo(self) -> None:
        """Advances each generator as the block did, unless it has been used since."""
        for generator, before, after in zip(
            self._generators, self._before, self._after, strict=True
        ):
            if rng.get_state(generator) == before:
                rng.set_state(generator, after)
