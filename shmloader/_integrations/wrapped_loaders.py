"""Finds the statistics of a loader that another library has built or wrapped."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader

from shmloader import _loader
from shmloader._loader import resources

from . import accelerate, stock_loaders


def stats(loader: Any) -> _loader.stats.Stats:
    """As `DataLoader.stats`, for any loader that shmloader serves.

    That is one of ours, a stock one after `install()`, or either as accelerate has prepared it.
    """
    inner = accelerate.loader_in(loader)
    if not isinstance(inner, DataLoader):  # timm's PrefetchLoader keeps it here.
        inner = getattr(inner, "loader", inner)
    if not isinstance(inner, DataLoader):
        raise TypeError(
            f"shmloader.stats needs a DataLoader, not a {type(loader).__name__}. If this one holds "
            "DataLoaders, pass one of those."
        )
    has_run = resources.resources_of(inner).meter.batches
    if not (has_run or isinstance(inner, _loader.DataLoader)):
        cure = (
            "Iterate it first. If you have, it brings its own iterator, which shmloader cannot see."
            if stock_loaders.is_installed()
            else "Call shmloader.install() before you iterate it, or use shmloader.DataLoader."
        )
        raise ValueError(f"shmloader has not loaded for this {type(inner).__name__}. {cure}")
    return _loader.stats.stats_of(inner)
