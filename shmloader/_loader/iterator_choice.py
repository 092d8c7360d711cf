"""Chooses a loader's iterator: ours wherever we can serve it, else stock's with a warning."""

from __future__ import annotations

import inspect
import multiprocessing.process
import warnings
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from shmloader._base import AVAILABLE, torch_private
from shmloader._stats import Meter

from .epoch_plan import Planning, plan_epoch
from .iterator import InProcessIterator, PlainIterator
from .options import NEEDS_PERSISTENCE, Options, lacks_persistence
from .resources import resources_of

if AVAILABLE:  # The pool needs POSIX. A lazy import would delay the first batch.
    from .pool_iterator import PoolIterator

_warned: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=4)


def obstacle_to(loader: DataLoader[Any]) -> str | None:
    """Returns why our pool cannot run this loader's workers, or None if it can."""
    if not AVAILABLE:
        return "shmloader's worker pool does not run on Windows"
    context = loader.multiprocessing_context
    process = getattr(context, "Process", multiprocessing.Process)
    if not (isinstance(process, type) and issubclass(process, multiprocessing.process.BaseProcess)):
        return f"the multiprocessing_context {type(context).__name__} does not start processes"
    return None


def _features_in_use(loader: DataLoader[Any]) -> list[str]:
    """Returns the names of the loader's features that torch's own iterators lack."""
    options = Options.of(loader)._replace(initial_ring_bytes=None)._asdict()
    names = [name for name, value in options.items() if value != Options._field_defaults[name]]
    plans_its_own = (
        isinstance(loader, Planning) and type(loader)._plan_epoch != Planning._plan_epoch
    )
    return [*names, "StatefulDataLoader"] if plans_its_own else names


def warn_if_options_are_dropped(loader: DataLoader[Any], iterator: Any, before: Meter) -> Any:
    """Warns if a subclass's `_get_iterator` bypassed ours, so that options have no effect.

    `before` is the loader's meter from before that call. Our iterators replace it.
    """
    needs = _features_in_use(loader)
    if Options.of(loader).initial_ring_bytes is not None:
        needs.append("initial_ring_bytes")

    def look() -> None:
        if needs and resources_of(loader).meter is before:
            warnings.warn(
                f"{type(loader).__qualname__} overrides _get_iterator without calling super(), so "
                f"these have no effect: {', '.join(needs)}.",
                stacklevel=4,
            )

    def look_after_first_batch() -> Iterator[Any]:
        for batch in iterator:
            look()
            yield batch
            break
        yield from iterator

    if needs and inspect.isgenerator(iterator):  # None of its code has run yet.
        return look_after_first_batch()
    look()
    return iterator


def _warn_if_workers_do_not_persist(loader: DataLoader[Any]) -> None:
    """Warns at `iter()` and not in `__init__`, because a trainer may rebuild the loader."""
    owned = resources_of(loader)
    if lacks_persistence(loader) and not owned.has_warned_of_persistence:
        owned.has_warned_of_persistence = True
        warnings.warn(
            f"{NEEDS_PERSISTENCE}, and has no effect on this loader. Persistent workers keep their "
            "copy of the dataset, so set it only if the dataset does not change between epochs.",
            stacklevel=6,
        )


def open_iterator(loader: DataLoader[Any]) -> Any:
    _warn_if_workers_do_not_persist(loader)
    tuner = resources_of(loader).tune(loader)
    if not (loader.num_workers or loader.timeout or loader.pin_memory or _features_in_use(loader)):
        return PlainIterator(loader, plan_epoch(loader))
    if loader.num_workers == 0 or (tuner and tuner.in_process_reason):
        return InProcessIterator(loader, plan_epoch(loader))
    loader.check_worker_number_rationality()
    obstacle = obstacle_to(loader)
    if obstacle is None:
        return PoolIterator(loader, plan_epoch(loader))
    if needs := _features_in_use(loader):
        raise RuntimeError(
            f"{' and '.join(needs)} cannot work with workers here, because {obstacle}. "
            "Use num_workers=0."
        )
    warn_once(f"This loader uses torch's own workers, because {obstacle}.")
    return torch_private.stock_iterator(loader)
