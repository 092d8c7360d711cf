"""Keeps our pool and options where accelerate rebuilds one of our loaders as a stock one."""

from __future__ import annotations

import dataclasses
import inspect
import sys
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import IterableDataset

from shmloader._loader import DataLoader, options
from shmloader._resume import StatefulDataLoader, count_delivered

from .patching import Hook, register

# Keys that a prepared loader's state has beside ours.
_FINISHED, _PADDING = "_iterator_finished", "_padding_rows"


def loader_in(loader: Any) -> Any:
    """The loader inside accelerate's wrappers, if it has any."""
    return getattr(_adapter_in(loader), "base_dataloader", loader)


def _ours_in(loader: Any) -> Any:
    base = loader_in(loader)
    return base if issubclass(type(base), DataLoader) else None


def _adapter_in(loader: Any) -> Any:
    return loader.dataloader if type(loader).__name__ == "MpDeviceLoaderWrapper" else loader


def _continues_epoch(ours: Any) -> bool:
    state = getattr(ours, "_loaded", None)
    return bool(state and state["pass"] and count_delivered(state["pass"]))


def _rebuild(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    source = _ours_in(call.arguments["dataloader"])
    if source is None:
        return original(*args, **kwargs)
    if "num_batches" in call.arguments and _continues_epoch(source):
        warnings.warn(
            "This loader has loaded a state, and already goes on from the saved batch. The one "
            "from skip_first_batches does not have that state, so training will repeat samples "
            "and may lose others. Iterate over this loader itself.",
            stacklevel=3,
        )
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
        if "slice_fn" in vars(adapter):  # It dispatches.
            adapter.slice_fn = _Padding(adapter.slice_fn)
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
    elif state:
        adapter.iteration = 0


def _load_state_dict(original: Callable[..., None], adapter: Any, state_dict: Any) -> None:
    original(adapter, state_dict)
    if (ours := _ours_in(adapter)) is not None:
        _follow(adapter, ours)
        adapter.dl_state_dict = ours.state_dict()
        if isinstance(padding := vars(adapter).get("slice_fn"), _Padding):
            padding.saved = state_dict.get(_PADDING) if ours._loaded["pass"] else None
            adapter.dl_state_dict[_PADDING] = padding.saved


def _update_state_dict(original: Callable[..., None], adapter: Any) -> None:
    """accelerate would correct torchdata's counters for its reading ahead. Ours are exact."""
    if not isinstance(ours := _ours_in(adapter), StatefulDataLoader):
        original(adapter)
    elif "slice_fn" not in vars(adapter):
        adapter.dl_state_dict = ours.state_dict() | {_FINISHED: adapter.end_of_dataloader}
    elif adapter.end_of_dataloader:
        _share_state(adapter, ours)


def _fetch_batches(original: Callable[..., Any], adapter: Any, iterator: Any) -> Any:
    """A dispatcher reads a whole step ahead, so the state to save is the one from before that."""
    if isinstance(ours := _ours_in(adapter), StatefulDataLoader):
        _share_state(adapter, ours)
        if (padding := adapter.slice_fn).iterator() is not iterator:
            padding.begin(iterator, is_wanted=not adapter._drop_last)
        adapter.dl_state_dict[_PADDING] = padding.rows
    return original(adapter, iterator)


def _share_state(adapter: Any, ours: StatefulDataLoader[Any]) -> None:
    """Only the first process reads the loader, but `save_state` has all write the one file."""
    from accelerate.utils import broadcast_object_list

    (state,) = broadcast_object_list([None if adapter.state.process_index else ours.state_dict()])
    adapter.dl_state_dict = state | {_FINISHED: adapter.end_of_dataloader}


class _Padding:
    """A dispatcher's `slice_fn`. The first rows that it cuts in an epoch pad that epoch's last
    batch, so a state must have them."""

    def __init__(self, cut: Callable[..., Any]) -> None:
        self._cut = cut
        self.iterator: Callable[[], Any] = type(None)  # Weak: that of the epoch under way.
        self.saved = self.rows = None
        self._is_due = False

    def begin(self, iterator: Any, is_wanted: bool) -> None:
        self.iterator, self._is_due = weakref.ref(iterator), is_wanted
        self.rows, self.saved = self.saved, None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from accelerate.utils import find_device, recursively_apply

        rows = self._cut(*args, **kwargs)
        if not self._is_due:
            return rows
        self._is_due, device = False, find_device(rows)
        if self.rows is None:
            self.rows = recursively_apply(lambda leaf: leaf.to("cpu", copy=True), rows)
        return recursively_apply(lambda leaf: leaf.to(device), self.rows)

    def __reduce__(self) -> Any:
        return _Padding, (self._cut,)


def _set_epoch(original: Callable[..., None], adapter: Any, epoch: int) -> None:
    original(adapter, epoch)
    # Its own call before each epoch repeats the epoch after a break, so that one does not count.
    is_automatic = sys._getframe(2).f_globals["__name__"] == "accelerate.data_loader"
    if (ours := _ours_in(adapter)) is None:
        return
    if not is_automatic:
        ours._epochs.given = int(epoch)
    elif isinstance(ours.dataset, IterableDataset):
        # It skips a stream's batches by reading them, so a state from that epoch is past them.
        skips = vars(adapter).setdefault("_batches_to_skip", adapter.skip_batches)
        adapter.skip_batches = 0 if _continues_epoch(ours) else skips


register(
    "accelerate.data_loader",
    DataLoader,
    [
        Hook("prepare_data_loader", _rebuild, needs=("dataloader",)),
        Hook("skip_first_batches", _rebuild, needs=("dataloader", "num_batches")),
        Hook("DataLoaderAdapter.load_state_dict", _load_state_dict, needs=("base_dataloader",)),
        Hook("DataLoaderAdapter._update_state_dict", _update_state_dict, needs=("dl_state_dict",)),
        Hook("DataLoaderDispatcher._fetch_batches", _fetch_batches, ("iterator", "_drop_last")),
        Hook("DataLoaderShard.set_epoch", _set_epoch, needs=("iteration",)),
        Hook("DataLoaderDispatcher.set_epoch", _set_epoch, needs=("iteration",)),
    ],
    "This version of accelerate replaces shmloader's loader with a stock one, and drops its "
    "options and its state. Upgrade accelerate, or call shmloader.install() to keep the pool.",
)


def _save_state(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Every process writes a loader's state to the same file, which would mix ours up."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    adapters = {
        number: adapter
        for number, adapter in enumerate(map(_adapter_in, given["dataloaders"]))
        if _ours_in(adapter) is not None and getattr(adapter, "use_stateful_dataloader", False)
    }
    try:
        for adapter in adapters.values():
            adapter.use_stateful_dataloader = False
        result = original(*args, **kwargs)
    finally:
        for adapter in adapters.values():
            adapter.use_stateful_dataloader = True
    for number, adapter in adapters.items():
        path = Path(given["output_dir"], f"dl_state_dict{f'_{number}' * bool(number)}.bin")
        torch.save(adapter.state_dict(), whole := path.with_suffix(f".{given['process_index']}"))
        whole.replace(path)
    return result


register(
    "accelerate.checkpointing",
    DataLoader,
    [Hook("save_accelerator_state", _save_state, ("dataloaders", "output_dir", "process_index"))],
    "With this version of accelerate, save_state() on several processes may damage the file with a "
    "StatefulDataLoader's state. Save the prepared loader's state_dict() yourself.",
)
