"""Makes one of our loaders out of the stock one that a library has built in its place."""

from __future__ import annotations

import dataclasses
from typing import Any

from shmloader._loader import DataLoader, options
from shmloader._resume import StatefulDataLoader


def rebuilt(source: Any, stock: Any, with_state: bool = False) -> Any:
    """It has the dataset and samplers of `stock`, and the options and saved place of `source`."""
    had_state = isinstance(source, StatefulDataLoader)
    ours: Any = object.__new__(StatefulDataLoader if had_state or with_state else DataLoader)
    vars(ours).update(vars(stock), **options.Options.own(source)._asdict())
    ours._has_device = ours.device is not None
    ours._epochs = dataclasses.replace(source._epochs)
    if had_state or with_state:
        ours.snapshot_every_n_steps = getattr(source, "snapshot_every_n_steps", 1)
    if had_state:
        ours._own_generator = source._seeding_generator()
        ours._global_seeds, ours._loaded = source._global_seeds, source._loaded
        ours._sampler_history, ours._stream_change = source._changes(with_latest=True)
    return ours


def would_lose_features(loader: Any) -> bool:
    """Whether a stock loader in its place would give other batches, or have no state."""
    given = options.Options.own(loader)._replace(initial_ring_bytes=None)
    return isinstance(loader, StatefulDataLoader) or given != options.Options()
