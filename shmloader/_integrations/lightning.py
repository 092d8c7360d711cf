"""Makes a StatefulDataLoader resume exactly from any of Lightning's checkpoints.

Lightning saves a loader's state at an epoch's end, but does not load it. It stops an epoch by
counting batches, reads ahead in a loader with no length, opens some epochs twice, and may replace
a loader between epochs.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from shmloader._fetch import dataset_state
from shmloader._resume import Samplers, StatefulDataLoader, count_delivered, unseal

from .patching import Hook, register

_COUNTERS = ("ready", "started", "processed", "completed")  # Of Lightning's progress.


@dataclass
class _Training:
    """Our loaders in a trainer's CombinedLoader, and a saved content for each."""

    loaders: list[StatefulDataLoader[Any]]
    batches: Any  # Lightning's progress.
    before_opening: list[dict[str, Any]] = field(default_factory=list)
    before_read: list[dict[str, Any]] = field(default_factory=list)
    # How many steps were done at the latest read, and the contents before the next step's batch.
    before_step: tuple[int, list[dict[str, Any]]] | None = None
    is_ahead: bool = False  # Whether the latest read gave a batch for a later step.
    reads: int = 0  # Since they were opened.
    resumed_epoch: int | None = None

    def contents(self) -> list[dict[str, Any]]:
        return [loader._content() for loader in self.loaders]

    def before_untrained_batches(self) -> list[dict[str, Any]] | None:
        """None if every batch that was read has been trained on."""
        if self.before_step and self.before_step[0] == self.batches.total.processed:
            return self.before_step[1]
        return self.before_read if self.is_ahead else None

    def undo_unused_opening(self, fetcher: Any) -> None:
        """So it makes no difference how often Lightning opens an epoch."""
        if self.reads <= len(getattr(fetcher, "batches", ())):
            for loader, content in zip(self.loaders, self.before_opening, strict=False):
                loader._take_up(content)


def _training_of(owner: Any) -> _Training | None:
    """Takes a fit loop or a data fetcher."""
    return getattr(getattr(owner, "_combined_loader", None), "_shmloader_training", None)


def _open(original: Callable[[Any], Any], fetcher: Any) -> Any:
    if training := _training_of(fetcher):
        training.undo_unused_opening(fetcher)
        training.before_opening, training.reads = training.contents(), 0
        training.before_step, training.is_ahead = None, False
    return original(fetcher)


def _read(original: Callable[[Any], Any], fetcher: Any) -> Any:
    if not (training := _training_of(fetcher)):
        return original(fetcher)
    now = training.contents()
    steps = training.batches.total.processed
    training.before_step = steps, training.before_untrained_batches() or now
    training.before_read, training.is_ahead = now, False
    training.reads += 1
    batch = original(fetcher)
    training.is_ahead = fetcher.length is None and hasattr(fetcher, "batches")
    return batch


def _save(original: Callable[[Any], dict[str, Any]], loop: Any) -> dict[str, Any]:
    checkpoint = original(loop)
    if (training := _training_of(loop)) and (contents := training.before_untrained_batches()):
        stateful = [*map(id, filter(dataset_state.is_stateful, loop._combined_loader.flattened))]
        for loader, content in zip(training.loaders, contents, strict=True):
            checkpoint["combined_loader"][stateful.index(id(loader))] = loader._seal(content)
    return checkpoint


def _set_up_data(original: Callable[[Any], None], loop: Any) -> None:
    original(loop)
    training, every = _training_of(loop), loop.trainer.reload_dataloaders_every_n_epochs
    if training and every and (epoch := training.resumed_epoch) is not None:
        # Reloads then come when they would have, had the run not stopped.
        loop._last_train_dl_reload_epoch, training.resumed_epoch = epoch - epoch % every, None


def _load_states(original: Callable[[Any], None], loop: Any) -> None:
    """Lightning calls this with each new set of loaders, just before it opens them."""
    combined, states = loop._combined_loader, list(loop._combined_loader_states_to_load)
    ours = [each for each in combined.flattened if issubclass(type(each), StatefulDataLoader)]
    if not ours:
        return original(loop)
    training = _Training(ours, loop.epoch_loop.batch_progress)
    progress = loop.epoch_progress.current
    if earlier := _training_of(loop._data_fetcher):
        earlier.undo_unused_opening(loop._data_fetcher)
        for loader, predecessor in zip(ours, earlier.loaders, strict=False):
            loader._succeed(predecessor._content())
    # Not in a table of ours, where a dataset that refers to the trainer would keep both alive.
    combined._shmloader_training = training
    epoch, is_over = progress.processed, False
    if states:
        _undo_unfinished_step(training.batches)
    for at, loader in enumerate(
        [*filter(dataset_state.is_stateful, combined.flattened)][: len(states)]
    ):
        if any(loader is each for each in ours):
            is_over = _resume(loop, loader, states[at])
            epoch = progress.processed + (is_over and progress.started > progress.processed)
            training.resumed_epoch = max(epoch - is_over, 0)
            states[at] = loader.state_dict()
    loop._combined_loader_states_to_load = states
    original(loop)
    loop._combined_loader_states_to_load = []
    if states and loop.restarting and (is_over or progress.started <= progress.processed):
        _end_saved_epoch(loop, epoch)
    elif states and not hasattr(loop.epoch_loop, "restarted_on_train_batch_end"):
        # Before 2.5, it does not count the batch in which it saved, and so runs one too many.
        batches = loop.epoch_loop.batch_progress.current
        batches.completed = batches.processed
    if states or earlier:  # Lightning opens the epoch before it tells the samplers.
        for loader in ours:
            for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
                getattr(sampler, "set_epoch", int)(epoch)


def _undo_unfinished_step(batches: Any) -> None:
    """An exception or a signal saves within a step. The states are from before its batch."""
    if batches.current.ready > batches.current.processed:
        for tracker in (batches.current, batches.total):
            tracker.ready = tracker.started = tracker.processed
        batches.is_last_batch = False


def _end_saved_epoch(loop: Any, next_epoch: int) -> None:
    """Goes on as from a checkpoint between epochs. Lightning's own ways there differ by version,
    and some train on one more batch, or count an epoch twice."""
    epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
    is_in_last_batch = batches.current.completed < batches.current.processed
    if not is_in_last_batch and epochs.current.processed < next_epoch:
        return  # It was saved in validation. Lightning finishes that, and runs the epoch's hooks.
    for name in _COUNTERS:
        more = next_epoch - getattr(epochs.current, name)
        for tracker in (epochs.current, epochs.total):
            setattr(tracker, name, getattr(tracker, name) + more)
    batches.total.completed += is_in_last_batch
    loop.epoch_loop._batches_that_stepped += is_in_last_batch
    loop._restarting = loop.epoch_loop.restarting = False


def _resume(loop: Any, loader: Any, state: Any) -> bool:
    """Returns whether the saved epoch is over."""
    combined = loop._combined_loader
    limit = max(combined.limits)
    is_longest = combined.limits[[*map(id, combined.flattened)].index(id(loader))] == limit
    progress, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    was_last = batches.is_last_batch or progress.started <= progress.processed
    try:
        loader.load_state_dict(state)
    except ValueError:
        if loop.restarting and not was_last:
            raise
        _start_anew(loop, loader, state)
        return True
    record = loader._loaded["pass"]
    count = count_delivered(record) if record else 0
    is_over = not record or count >= limit or (count > 0 and (was_last or not loop.restarting))
    if record and is_longest and loader._loaded["shape"] != state["loader"]["shape"]:
        # The epoch now has another number of batches, and Lightning ends it by that number.
        shift = (limit if is_over else count) - batches.current.ready
        for name in _COUNTERS:
            setattr(batches.current, name, max(getattr(batches.current, name) + shift, 0))
        batches.is_last_batch = is_over
    if record and is_over:
        loader._skip_saved_epoch()
        samplers = Samplers(loader)
        epochs = samplers.epochs()[: len(samplers.chain)]
        samplers.set_epochs([epoch if epoch is None else epoch + 1 for epoch in epochs])
        loader._loaded["sampler_epochs"] = samplers.epochs()
    return is_over


def _start_anew(loop: Any, loader: Any, state: Any) -> None:
    """Between epochs, another dataset or batch size is legitimate."""
    try:
        content = unseal(state)
    except ValueError as error:
        return warnings.warn(f"{error} The loader starts anew.", stacklevel=2)
    loader._succeed(content)
    if not loop.trainer.reload_dataloaders_every_n_epochs:
        warnings.warn(
            "The checkpoint's state is from a loader with another dataset, sampler or batch size. "
            "This one starts a new epoch without it.",
            stacklevel=2,
        )


for _package in ("lightning.pytorch", "pytorch_lightning"):
    _NEEDS = ("_combined_loader_states_to_load", "_combined_loader", "restarting")
    _RELOAD = ("_last_train_dl_reload_epoch", "_load_combined_loader_states", "_data_fetcher")
    register(
        f"{_package}.loops.fit_loop",
        StatefulDataLoader,
        [
            Hook("_FitLoop._load_combined_loader_states", _load_states, _NEEDS),
            Hook("_FitLoop.setup_data", _set_up_data, _RELOAD),
            Hook("_FitLoop.on_save_checkpoint", _save, ("_state_dicts",)),
            Hook("_DataFetcher.__iter__", _open, ("combined_loader",)),
            Hook("_DataFetcher.__next__", _read, ("length", "iterator")),
        ],
        "With this version of Lightning, a StatefulDataLoader may repeat or skip batches when it "
        "resumes at an epoch's end, has no length, is reloaded or changes its size. Use Lightning "
        "2.4 or later, or upgrade shmloader.",
    )
