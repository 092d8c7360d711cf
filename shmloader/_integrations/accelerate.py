"""Keeps our pool and options where accelerate rebuilds one of our loaders as a stock one."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset

from shmloader._loader import DataLoader, options
from shmloader._resume import StatefulDataLoader

from .patching import Hook, register


def loader_in(loader: Any) -> Any:
    """The loader inside accelerate's wrappers, if it has any."""
    return getattr(_adapter_in(loader), "base_dataloader", loader)


def _ours_in(loader: Any) -> Any:
    base = loader_in(loader)
    return base if issubclass(type(base), DataLoader) else None


def _adapter_in(loader: Any) -> Any:
    return loader.dataloader if type(loader).__name__ == "MpDeviceLoaderWrapper" else loader


def _rebuild(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    source = _ours_in(call.arguments["dataloader"])
    if source is None:
        return original(*args, **kwargs)
    # Ours stands in for torchdata's too.
    asked_for_state = call.arguments.pop("use_stateful_dataloader", False)
    result = original(**call.arguments)
    adapter = _adapter_in(result)
    stock = getattr(adapter, "base_dataloader", result)

    had_state = isinstance(source, StatefulDataLoader)
    ours: Any = object.__new__(StatefulDataLoader if had_state or asked_for_state else DataLoader)
    vars(ours).update(vars(stock), **options.Options.of(source)._asdict())
    vars(ours).update(
        persistent_workers=options.asked_to_persist(source), _has_device=ours.device is not None
    )
    ours._epochs = dataclasses.replace(source._epochs)
    if had_state or asked_for_state:
        ours.snapshot_every_n_steps = getattr(source, "snapshot_every_n_steps", 1)
    if had_state:
        ours._own_generator = source._seeding_generator()
        ours._loaded = None if "num_batches" in call.arguments else source._loaded
    if not isinstance(ours.dataset, IterableDataset):
        ours._epochs.skipped_batches += call.arguments.get("num_batches", 0)

    if stock is result:
        return ours
    adapter.base_dataloader = ours
    adapter.use_stateful_dataloader = had_state or asked_for_state
    if source is call.arguments["dataloader"]:
        _follow(adapter, ours)
    if adapter.use_stateful_dataloader:
        adapter.dl_state_dict = ours.state_dict()
    return result


def _follow(adapter: Any, ours: Any) -> None:
    """accelerate counts the epochs itself, and gives them to the samplers before each epoch."""
    state = getattr(ours, "_loaded", None)
    if state and state["pass"]:
        adapter.iteration = state["pass"]["epoch"]
    elif state and state["last_epoch"] is not None:
        adapter.iteration = state["last_epoch"] + 1
    elif ours._epochs.given is not None:
        adapter.iteration = ours._epochs.given


def _load_state_dict(original: Callable[..., None], adapter: Any, state_dict: Any) -> None:
    original(adapter, state_dict)
    if (ours := _ours_in(adapter)) is not None:
        _follow(adapter, ours)
        adapter.dl_state_dict = ours.state_dict()


def _set_epoch(original: Callable[..., None], adapter: Any, epoch: int) -> None:
    original(adapter, epoch)
    # Its own call before each epoch repeats the epoch after a break, so that one does not count.
    is_automatic = sys._getframe(2).f_globals["__name__"] == "accelerate.data_loader"
    if (ours := _ours_in(adapter)) is not None and not is_automatic:
        ours._epochs.given = int(epoch)


register(
    "accelerate.data_loader",
    DataLoader,
    [
        Hook("prepare_data_loader", _rebuild, needs=("dataloader",)),
        Hook("skip_first_batches", _rebuild, needs=("dataloader", "num_batches")),
        Hook("DataLoaderAdapter.load_state_dict", _load_state_dict, needs=("base_dataloader",)),
        Hook("DataLoaderShard.set_epoch", _set_epoch, needs=("iteration",)),
        Hook("DataLoaderDispatcher.set_epoch", _set_epoch, needs=("iteration",)),
    ],
    "This version of accelerate replaces shmloader's loader with a stock one, and drops its "
    "options. Upgrade accelerate, or call shmloader.install() to keep the pool.",
)
