"""Makes one of our loaders out of the stock one that a library has built in its place."""

from __future__ import annotations

from typing import Any

from shmloader._loader import DataLoader, epoch_counter, options
from shmloader._resume import Content, Place, StatefulDataLoader


def rebuilt(source: Any, stock: Any, with_state: bool = False, keeps_loaded: bool = True) -> Any:
    """It has the dataset and samplers of `stock`, and the options and saved place of `source`."""
    had_state = isinstance(source, StatefulDataLoader)
    ours: Any = object.__new__(StatefulDataLoader if had_state or with_state else DataLoader)
    vars(ours).update(vars(stock), **options.Options.own(source)._asdict())
    ours._has_device = ours.device is not None
    vars(epoch_counter(ours)).update(vars(epoch_counter(source)))
    if had_state or with_state:
        ours.snapshot_every_n_steps = getattr(source, "snapshot_every_n_steps", 1)
    if had_state:
        Place(ours).replace(source, keeps_loaded)
    return ours


def loaded_state_of(loader: Any) -> Content | None:
    """The state that the next iteration of any loader continues."""
    return Place(loader).loaded if isinstance(loader, StatefulDataLoader) else None


def would_lose_features(loader: Any) -> bool:
    """Whether a stock loader in its place would give other batches, or have no state."""
    given = options.Options.own(loader)._replace(initial_ring_bytes=None)
    return isinstance(loader, StatefulDataLoader) or given != options.Options()
