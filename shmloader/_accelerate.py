"""Keeps our pool and options where accelerate rebuilds one of our loaders as a stock one."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset

from . import _attributes, _patching, _serving
from ._options import Options


@functools.cache
def hook() -> None:
    """accelerate treats every other loader as before."""
    _patching.when_imported("accelerate.data_loader", _patch)


def _patch(module: Any) -> None:
    try:
        adapter, wrappers = (
            module.DataLoaderAdapter,
            (module.DataLoaderShard, module.DataLoaderDispatcher),
        )
        hooks = [
            (_undecorated(module, "prepare_data_loader"), _rebuild),
            (_undecorated(module, "skip_first_batches"), _rebuild),
            (_undecorated(adapter, "load_state_dict"), _load_state_dict),
            *((_undecorated(wrapper, "set_epoch"), _set_epoch) for wrapper in wrappers),
        ]
    except AttributeError:
        _serving.warn_once(
            "This version of accelerate replaces shmloader's loader with a stock one, and drops "
            "its options. Upgrade accelerate, or call shmloader.install() to keep the pool."
        )
        return
    for function, wrapper in hooks:
        _patching.wrap_in_place(function, wrapper)


def _undecorated(owner: Any, name: str) -> types.FunctionType:
    """accelerate's own function, which another library may have wrapped in any way."""
    outermost = inspect.unwrap(getattr(owner, name))
    for _, found in _attributes.reachable(outermost, name, through_code=True):
        if (
            type(found) is types.FunctionType
            and found.__code__.co_name == name
            and found.__globals__["__name__"] == "accelerate.data_loader"
        ):
            return found
    raise AttributeError(name)


def _ours_in(loader: Any) -> Any:
    """Our loader, bare or inside accelerate's wrappers; else None."""
    base = getattr(_adapter_in(loader), "base_dataloader", loader)
    return base if getattr(type(base), "_has_shmloader_options", False) else None


def _adapter_in(loader: Any) -> Any:
    return loader.dataloader if type(loader).__name__ == "MpDeviceLoaderWrapper" else loader


def _rebuild(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from . import DataLoader, StatefulDataLoader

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
    vars(ours).update(vars(stock), **Options.of(source)._asdict())
    carried = ["_shmloader_epoch", "_shmloader_passes", "_shmloader_skipped"]
    if had_state or asked_for_state:
        ours.snapshot_every_n_steps = getattr(source, "snapshot_every_n_steps", 1)
    if had_state:
        ours._own_generator = source._seeding_generator()
        carried += [] if "num_batches" in call.arguments else ["_loaded"]
    vars(ours).update({name: vars(source)[name] for name in carried if name in vars(source)})
    if not isinstance(ours.dataset, IterableDataset):
        ours._shmloader_skipped = getattr(ours, "_shmloader_skipped", 0) + call.arguments.get(
            "num_batches", 0
        )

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
    """accelerate counts the epochs itself, and gives them to the samplers before each pass."""
    state = getattr(ours, "_loaded", None)
    if state and state["pass"]:
        adapter.iteration = state["pass"]["epoch"]
    elif state and state["last_epoch"] is not None:
        adapter.iteration = state["last_epoch"] + 1
    elif getattr(ours, "_shmloader_epoch", None) is not None:
        adapter.iteration = ours._shmloader_epoch


def _load_state_dict(original: Callable[..., None], adapter: Any, state_dict: Any) -> None:
    original(adapter, state_dict)
    if (ours := _ours_in(adapter)) is not None:
        _follow(adapter, ours)
        adapter.dl_state_dict = ours.state_dict()


def _set_epoch(original: Callable[..., None], adapter: Any, epoch: int) -> None:
    original(adapter, epoch)
    # Its own call before each pass repeats the epoch after a break, so that one does not count.
    is_automatic = sys._getframe(2).f_globals["__name__"] == "accelerate.data_loader"
    if (ours := _ours_in(adapter)) is not None and not is_automatic:
        ours._shmloader_epoch = int(epoch)
