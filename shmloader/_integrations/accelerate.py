"""Keeps our pool, options and state where accelerate rebuilds one of our loaders as a stock one."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterator
from operator import length_hint
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import IterableDataset

from shmloader._loader import DataLoader, epoch_counter
from shmloader._resume import Place, StatefulDataLoader, count_delivered

from .patching import Patch, Wrapper, obstacle_to_any
from .rebuilding import loaded_state_of, rebuilt, would_lose_features
from .stock_loaders import is_installed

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


def _dispatches(adapter: Any) -> bool:
    """Whether the first process reads for all."""
    return "slice_fn" in vars(adapter)


def _batches_loaded_past(ours: Any) -> int:
    """How far into an epoch the state is that the next iteration continues."""
    return count_delivered(state["unfinished"]) if (state := loaded_state_of(ours)) else 0


def _prepare(original: Callable[..., Any], dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    if (source := _ours_in(dataloader)) is None:
        return original(dataloader, *args, **kwargs)
    with_state = kwargs.pop("use_stateful_dataloader", False)  # Ours stands in for torchdata's.
    result = original(dataloader, *args, **kwargs)
    _put_into(result, rebuilt(source, loader_in(result), with_state), source is dataloader)
    return result


def _skip_first_batches(original: Callable[..., Any], dataloader: Any, num_batches: int = 0) -> Any:
    if (source := _ours_in(dataloader)) is None:
        result = original(dataloader, num_batches)
        if is_installed():  # The options that it gives go by the epoch and the batch's index.
            _count_on(loader_in(dataloader), loader_in(result), num_batches)
        return result
    adapter, done = _adapter_in(dataloader), _batches_loaded_past(source)
    if _dispatches(adapter) and not adapter.split_batches:
        done = -(-done // adapter.state.num_processes)
    if done == num_batches and loaded_state_of(source):
        return dataloader
    if done:
        raise ValueError(
            f"This loader has loaded a state, and goes on after batch {done}. It cannot start "
            f"after batch {num_batches} instead. Iterate over the loader itself, or leave the "
            "state out."
        )
    is_map = not isinstance(source.dataset, IterableDataset)
    if loaded_state_of(source) and is_map and num_batches == length_hint(dataloader, -1):
        raise ValueError(
            "This loader has loaded a state, and goes on with a new epoch, which this would skip "
            "whole. A state from an epoch's last step is past that epoch: start from the next."
        )
    result = original(dataloader, num_batches)
    ours = rebuilt(source, loader_in(result), keeps_loaded=False)
    _count_on(source, ours, num_batches)
    if loader_in(result) is result:
        return ours
    _put_into(result, ours, source is dataloader)
    return result


def _count_on(source: Any, rest: Any, skipped: int) -> None:
    counter = epoch_counter(rest)
    vars(counter).update(vars(epoch_counter(source)))
    if not isinstance(rest.dataset, IterableDataset):
        counter.skipped_batches += skipped


def _put_into(prepared: Any, ours: Any, is_new: bool) -> None:
    adapter = _adapter_in(prepared)
    adapter.base_dataloader = ours
    adapter.use_stateful_dataloader = isinstance(ours, StatefulDataLoader)
    if is_new:
        _follow(adapter, ours)
    if adapter.use_stateful_dataloader:
        adapter.dl_state_dict = None  # Until it has yielded a batch, ours is up to date.
        if _dispatches(adapter):
            Place(ours).read_for_all_ranks()
            adapter.slice_fn = _Padding(adapter.slice_fn)


def _follow(adapter: Any, ours: Any) -> None:
    """accelerate counts the epochs itself, and gives them to the samplers before each epoch."""
    state, given = loaded_state_of(ours), epoch_counter(ours).given
    if state and state["unfinished"]:
        adapter.iteration = state["unfinished"]["epoch"]
    elif state and state["last_epoch"] is not None:
        adapter.iteration = state["last_epoch"] + 1
    elif given is not None:
        adapter.iteration = given
    elif state:
        adapter.iteration = 0


def _state_dict(original: Callable[..., Any], adapter: Any) -> Any:
    if not isinstance(ours := _ours_in(adapter), StatefulDataLoader):
        return original(adapter)
    if adapter.dl_state_dict is None:
        return ours.state_dict()
    state, place = original(adapter), Place(ours)
    if _dispatches(adapter):  # Only the first process has the samplers.
        return state
    return state | place.state_from(place.with_latest_samplers(place.content_of(state)))


def _load_state_dict(original: Callable[..., None], adapter: Any, state_dict: Any) -> None:
    original(adapter, state_dict)
    if (ours := _ours_in(adapter)) is not None:
        _follow(adapter, ours)
        state = ours.state_dict()
        if _dispatches(adapter):
            loaded = loaded_state_of(ours)
            rows = state_dict.get(_PADDING) if loaded and loaded["unfinished"] else None
            adapter.slice_fn.saved = state[_PADDING] = rows
        adapter.dl_state_dict = state


def _iterate(original: Callable[[Any], Iterator[Any]], adapter: Any) -> Iterator[Any]:
    ours = _ours_in(adapter)
    return original(adapter) if ours is None else _batches(original, adapter, ours)


def _batches(original: Callable[[Any], Iterator[Any]], adapter: Any, ours: Any) -> Iterator[Any]:
    """accelerate reads ahead. A state is published only with the batch that it follows."""
    has_state = isinstance(ours, StatefulDataLoader)
    if has_state:
        adapter.dl_state_dict = adapter.state_dict()
    if isinstance(ours.dataset, IterableDataset):
        # It skips a stream's batches by reading them, so a state from that epoch is past them.
        skips = vars(adapter).setdefault("_batches_to_skip", adapter.skip_batches)
        adapter.skip_batches = 0 if _batches_loaded_past(ours) else skips
    adapter._sets_its_own_epoch, adapter._coming_state = hasattr(type(adapter), "set_epoch"), None
    for batch in original(adapter):
        if has_state:
            adapter.dl_state_dict = adapter._coming_state
        yield batch
    if has_state and not _dispatches(adapter):
        adapter.dl_state_dict = ours.state_dict() | {_FINISHED: True}


def _set_epoch(original: Callable[..., None], adapter: Any, epoch: int) -> None:
    original(adapter, epoch)
    # Its own call before each epoch repeats the epoch after a break, so that one does not count.
    is_its_own = vars(adapter).pop("_sets_its_own_epoch", False)
    if (ours := _ours_in(adapter)) is not None and not is_its_own:
        epoch_counter(ours).given = int(epoch)


def _update_state_dict(original: Callable[..., None], adapter: Any) -> None:
    """accelerate would correct torchdata's counters for its reading ahead. Ours are exact."""
    if not isinstance(ours := _ours_in(adapter), StatefulDataLoader):
        original(adapter)
    elif not _dispatches(adapter):
        adapter._coming_state = ours.state_dict() | {_FINISHED: adapter.end_of_dataloader}
    elif adapter.end_of_dataloader:
        _share_state(adapter, ours)


def _fetch_batches(original: Callable[..., Any], adapter: Any, iterator: Any) -> Any:
    """A dispatcher reads a whole step ahead, so the state to save is the one from before that."""
    if isinstance(ours := _ours_in(adapter), StatefulDataLoader):
        _share_state(adapter, ours)
        if not (padding := adapter.slice_fn).follows(iterator):
            padding.begin(iterator, is_wanted=not adapter._drop_last)
        adapter._coming_state[_PADDING] = padding.rows
    return original(adapter, iterator)


def _share_state(adapter: Any, ours: StatefulDataLoader[Any]) -> None:
    """Only the first process reads the loader, but any may be asked for its state."""
    from accelerate.utils import broadcast_object_list

    (state,) = broadcast_object_list([None if adapter.state.process_index else ours.state_dict()])
    adapter._coming_state = state | {_FINISHED: adapter.end_of_dataloader}


class _Padding:
    """A dispatcher's `slice_fn`. The first rows that it cuts in an epoch pad that epoch's last
    batch, so a state must have them."""

    def __init__(self, cut: Callable[..., Any]) -> None:
        self._cut = cut
        self._iterator: weakref.ref[Any] | None = None  # That of the epoch under way.
        self.saved = self.rows = None
        self._is_due = False

    def follows(self, iterator: Any) -> bool:
        return self._iterator is not None and self._iterator() is iterator

    def begin(self, iterator: Any, is_wanted: bool) -> None:
        self._iterator, self._is_due = weakref.ref(iterator), is_wanted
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


def _state_file(folder: str, number: int, process: int) -> Path:
    """The first process uses accelerate's own name."""
    stem = f"dl_state_dict_{number}" if number else "dl_state_dict"
    return Path(folder, f"{stem}.process{process}.bin" if process else f"{stem}.bin")


@contextlib.contextmanager
def _left_to_us(dataloaders: list[Any]) -> Iterator[dict[int, Any]]:
    """Hides our loaders' states from accelerate, which has all processes share one file."""
    adapters = {
        number: adapter
        for number, adapter in enumerate(map(_adapter_in, dataloaders))
        if _ours_in(adapter) is not None and getattr(adapter, "use_stateful_dataloader", False)
    }
    try:
        for adapter in adapters.values():
            adapter.use_stateful_dataloader = False
        yield adapters
    finally:
        for adapter in adapters.values():
            adapter.use_stateful_dataloader = True


def _save_state(
    original: Callable[..., Any],
    output_dir: str,
    model_states: Any,
    optimizers: Any,
    schedulers: Any,
    dataloaders: list[Any],
    process_index: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    given = output_dir, model_states, optimizers, schedulers, dataloaders, process_index
    with _left_to_us(dataloaders) as adapters:
        result = original(*given, *args, **kwargs)
    for number, adapter in adapters.items():
        path = _state_file(output_dir, number, process_index)
        torch.save(adapter.state_dict(), unfinished := path.with_suffix(".part"))
        unfinished.replace(path)
    return result


def _load_state(
    original: Callable[..., Any],
    input_dir: str,
    models: Any,
    optimizers: Any,
    schedulers: Any,
    dataloaders: list[Any],
    process_index: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    given = input_dir, models, optimizers, schedulers, dataloaders, process_index
    with _left_to_us(dataloaders) as adapters:
        result = original(*given, *args, **kwargs)
    from accelerate.utils import load

    arguments = inspect.signature(original).bind(*given, *args, **kwargs).arguments
    for number, adapter in adapters.items():
        paths = (_state_file(input_dir, number, process) for process in (process_index, 0))
        if path := next(filter(Path.exists, paths), None):
            adapter.load_state_dict(load(path, **arguments.get("load_kwargs") or {}))
    return result


_REBUILDERS: dict[str, Wrapper] = {
    "prepare_data_loader": _prepare,
    "skip_first_batches": _skip_first_batches,
}
_PATCHES = [
    Patch(
        "accelerate.data_loader",
        {
            **_REBUILDERS,
            "DataLoaderAdapter.state_dict": _state_dict,
            "DataLoaderAdapter.load_state_dict": _load_state_dict,
            "DataLoaderAdapter._update_state_dict": _update_state_dict,
            "DataLoaderShard.__iter__": _iterate,
            "DataLoaderShard.set_epoch": _set_epoch,
            "DataLoaderDispatcher.__iter__": _iterate,
            "DataLoaderDispatcher.set_epoch": _set_epoch,
            "DataLoaderDispatcher._fetch_batches": _fetch_batches,
            "SkipDataLoader.__iter__": _iterate,
        },
    ),
    Patch(
        "accelerate.checkpointing",
        {"save_accelerator_state": _save_state, "load_accelerator_state": _load_state},
    ),
    # These are the same functions as above, unless another library has wrapped those.
    Patch("accelerate.accelerator", _REBUILDERS),
]
for _patch in _PATCHES:
    # It cannot wait for a loader: `skip_first_batches(make_loader())` looks the function up first.
    _patch.apply_for(DataLoader).apply()


class _IsPrepared:
    """`Accelerator.prepare` reads this attribute of a loader before it replaces the loader."""

    def __get__(self, loader: Any, cls: type) -> bool:
        if (
            loader is not None
            and (obstacle := obstacle_to_any(_PATCHES))
            and would_lose_features(loader)
        ):
            raise RuntimeError(
                f"accelerate would drop this loader's options and state, because {obstacle}."
            )
        return False


DataLoader._is_accelerate_prepared = _IsPrepared()  # type: ignore[attr-defined]
