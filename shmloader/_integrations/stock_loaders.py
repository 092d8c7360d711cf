"""Gives the pool, and our options, to loaders that other code builds."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, dataloader

from shmloader._base import torch_private
from shmloader._datasets import threaded_parts
from shmloader._fetch import dataset_state, declared_hazard
from shmloader._loader import obstacle_to, open_iterator, options, warn_once
from shmloader._resume import StatefulDataLoader

from . import child_processes
from .patching import Patch

_installed: dict[str, Any] = {}
_variables_before: dict[str, str | None] = {}
# What makes a loader's dataset unsafe on threads. Finding that takes a search of the dataset.
_hazards: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()


def install(**options: Any) -> None:
    """From now on every `torch.utils.data.DataLoader` in this process iterates on our pool.

    Args:
        options: Any of those that `shmloader.DataLoader` adds to torch's. Each goes to every loader
            that it fits and that has not set it, here and in child processes. A later call adds to
            the options of an earlier one.
    """
    wanted = _installed | checked(options)
    variables = child_processes.variables(wanted) if options else {}
    _PATCH.apply()
    if obstacle := _PATCH.obstacle():
        raise RuntimeError(f"shmloader.install() cannot work, because {obstacle}.")
    _installed.update(wanted)
    for name, value in variables.items():
        _variables_before.setdefault(name, os.environ.get(name))
        os.environ[name] = value


def uninstall() -> None:
    """Undoes `install`. Iterators that exist, persistent ones too, keep the workers they have."""
    _PATCH.undo()
    _installed.clear()
    while _variables_before:
        name, value = _variables_before.popitem()
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def is_installed() -> bool:
    return _PATCH.is_applied


def checked(given: dict[str, Any]) -> dict[str, Any]:
    """Takes options by name. It raises for an unknown name or a bad value."""
    for name in given:
        if name not in options.Options._fields:
            raise TypeError(
                f"{name!r} is not one of shmloader's options, which are "
                f"{', '.join(options.Options._fields)}. Set torch's own where the loader is built."
            )
    valid = options.Options(**given).checked()
    return {name: getattr(valid, name) for name in given}


def _with_installed(loader: DataLoader[Any], own: options.Options) -> options.Options:
    for name, value in _installed.items():
        default = options.Options._field_defaults[name]
        if getattr(own, name) != default or value == default:
            continue
        if reason := _misfit(loader, name, value):
            warn_once(
                f"A loader of {type(loader.dataset).__name__} runs without the {name} that was "
                f"set for all loaders: {reason}."
            )
        else:
            own = own._replace(**{name: value})
    return own


def _misfit(loader: DataLoader[Any], name: str, value: Any) -> str | None:
    if reason := options.Options(**{name: value}).misfit(loader):
        return reason
    if loader.num_workers and (obstacle := obstacle_to(loader)):
        return obstacle
    saves_dataset = isinstance(loader, StatefulDataLoader) and dataset_state.is_stateful(
        loader.dataset
    )
    if saves_dataset and name in ("fetch_concurrency", "prefetch_next_epoch"):
        return "samples that load ahead would change the dataset's state_dict before it is saved"
    if name == "prefetch_next_epoch" and not loader.persistent_workers:
        return options.NEEDS_PERSISTENCE
    if name == "fetch_concurrency":
        if loader not in _hazards:
            _hazards[loader] = declared_hazard(threaded_parts(loader.dataset))
        return _hazards[loader]
    return None


options.supplements.append(_with_installed)


def _get_iterator(original: Callable[..., Any], loader: DataLoader[Any]) -> Any:
    return open_iterator(loader)


def _init_iterator(
    original: Callable[..., None], iterator: Any, loader: DataLoader[Any], *args: Any, **kwargs: Any
) -> None:
    is_foreign = not isinstance(iterator, torch_private.BaseIterator)
    if is_foreign and (_installed or (loader.num_workers and obstacle_to(loader) is None)):
        warn_once(
            f"{type(loader).__qualname__} brings its own iterator, so shmloader leaves it to "
            "torch's workers, without our options."
        )
    original(iterator, loader, *args, **kwargs)


_PATCH = Patch(
    dataloader.__name__,
    {
        torch_private.GET_ITERATOR: _get_iterator,
        torch_private.INIT_ITERATOR: _init_iterator,
    },
)
