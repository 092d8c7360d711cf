"""Gives the pool to loaders that other code builds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, dataloader

from shmloader._base import torch_private
from shmloader._loader import obstacle_to, open_iterator, warn_once

from .patching import Patch


def install() -> None:
    """From now on every `torch.utils.data.DataLoader` in this process iterates on our pool."""
    _PATCH.apply()
    if obstacle := _PATCH.obstacle():
        raise RuntimeError(f"shmloader.install() cannot work, because {obstacle}.")


def uninstall() -> None:
    """Undoes `install`. Iterators that exist, persistent ones too, keep the workers they have."""
    _PATCH.undo()


def is_installed() -> bool:
    return _PATCH.is_applied


def _get_iterator(original: Callable[..., Any], loader: DataLoader[Any]) -> Any:
    return open_iterator(loader)


def _init_iterator(
    original: Callable[..., None], iterator: Any, loader: DataLoader[Any], *args: Any, **kwargs: Any
) -> None:
    is_foreign = not isinstance(iterator, torch_private.BaseIterator)
    if is_foreign and loader.num_workers and obstacle_to(loader) is None:
        warn_once(
            f"{type(loader).__qualname__} brings its own iterator, so shmloader leaves it to "
            "torch's workers."
        )
    original(iterator, loader, *args, **kwargs)


_PATCH = Patch(
    dataloader.__name__,
    {torch_private.GET_ITERATOR: _get_iterator, torch_private.INIT_ITERATOR: _init_iterator},
)
