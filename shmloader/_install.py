"""Gives the pool to loaders that other code builds."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader

from . import _compat, _serving

_stock: list[Any] = []


def install() -> None:
    """From now on every `torch.utils.data.DataLoader` in this process iterates on our pool."""
    if _stock:
        return
    _stock[:] = _compat.iteration_methods()
    stock_init = _stock[1]

    def init_iterator(iterator: Any, loader: DataLoader[Any], *args: Any, **kwargs: Any) -> None:
        is_foreign = not isinstance(iterator, _compat.BaseIterator)
        if is_foreign and loader.num_workers and _serving.obstacle_to(loader) is None:
            _serving.warn_once(
                f"{type(loader).__qualname__} brings its own iterator, so shmloader leaves it to "
                "torch's workers."
            )
        stock_init(iterator, loader, *args, **kwargs)

    _compat.set_iteration_methods(_serving.open_iterator, init_iterator)


def uninstall() -> None:
    """Undoes `install`. Iterators that exist, persistent ones too, keep the workers they have."""
    if _stock:
        _compat.set_iteration_methods(*_stock)
        _stock.clear()
