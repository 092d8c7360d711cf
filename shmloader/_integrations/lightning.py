"""Makes a StatefulDataLoader resume exactly from any of Lightning's checkpoints.

Lightning saves a loader's state at an epoch's end, but does not load it. It keeps only the first
rank's. It stops an epoch by counting batches, reads ahead in a loader with no length, opens some
epochs twice, and may replace a loader between epochs. No callback is called at these moments.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from shmloader._fetch import dataset_state
from shmloader._loader import DataLoader, epoch_counter
from shmloader._resume import (
    Content,
    Place,
    StatefulDataLoader,
    count_delivered,
    guards,
    next_epoch_of,
)

from .gathering import gather_on_first_rank
from .patching import Patch, obstacle_to_any

_COUNTERS = ("ready", "started", "processed", "completed")  # Of Lightning's progress.


@dataclass
class _Training:
    """Our loaders in a trainer's CombinedLoader, and a saved content for each."""

    loaders: list[StatefulDataLoader[Any]]
    plain: list[DataLoader[Any]]  # These have only a count of epochs.
    batches: Any  # Lightning's progress.
    counts_before_opening: list[int] = field(default_factory=list)
    before_read: list[Content] = field(default_factory=list)
    # How many steps were done at the latest read, and the contents before the next step's batch.
    before_step: tuple[int, list[Content]] | None = None
    is_ahead: bool = False  # Whether the latest read gave a batch for a later step.
    reads: int = 0  # Since they were opened.
    resumed_epoch: int | None = None
    openers: list[Callable[[], object]] = field(default_factory=list)  # Of epochs yet to begin.
    owes_read_ahead: bool = False  # Whether the fetcher has yet to fill its queue.

    def contents(self) -> list[Content]:
        return [Place(loader).now() for loader in self.loaders]

    def before_untrained_batches(self) -> list[Content] | None:
        """None if every batch that was read has been trained on."""
        if self.before_step and self.before_step[0] == self.batches.total.processed:
            return self.before_step[1]
        if not self.is_ahead:
            return None
        pairs = zip(self.loaders, self.before_read, strict=True)
        return [Place(loader).with_latest_samplers(content) for loader, content in pairs]

    def undo_unused_opening(self, fetcher: Any) -> None:
        """So it makes no difference how often Lightning opens an epoch."""
        if self.reads <= len(getattr(fetcher, "batches", ())):
            for plain, count in zip(self.plain, self.counts_before_opening, strict=False):
                epoch_counter(plain).started = count


def _training_of(owner: Any) -> _Training | None:
    """Takes a fit loop or a data fetcher."""
    return getattr(getattr(owner, "_combined_loader", None), "_shmloader_training", None)


def _open(original: Callable[[Any], Any], fetcher: Any) -> Any:
    if training := _training_of(fetcher):
        training.undo_unused_opening(fetcher)
        training.reads = 0
        training.counts_before_opening = [epoch_counter(each).started for each in training.plain]
        training.before_step, training.is_ahead = None, False
        # Lightning may open an epoch twice, and before it tells the samplers the epoch's number. A
        # sampler must run only once, so nothing is drawn until a batch is needed.
        training.openers = [Place(loader).open_late() for loader in training.loaders]
        if training.loaders and hasattr(fetcher, "batches"):
            fetcher.prefetch_batches, training.owes_read_ahead = 0, True
    return original(fetcher)


def _read(original: Callable[[Any], Any], fetcher: Any) -> Any:
    if not (training := _training_of(fetcher)):
        return original(fetcher)
    while training.openers:
        training.openers.pop(0)()
    now = training.contents()
    steps = training.batches.total.processed
    training.before_step = steps, training.before_untrained_batches() or now
    training.before_read, training.is_ahead = now, False
    training.reads += 1
    batch = original(fetcher)
    for loader in training.loaders if fetcher.done else ():
        Place(loader).finish_epoch()
    training.is_ahead = fetcher.length is None and hasattr(fetcher, "batches")
    if training.is_ahead and training.owes_read_ahead:
        training.owes_read_ahead = False
        with contextlib.suppress(StopIteration):
            fetcher.batches.append(_read(original, fetcher))
    return batch


def _save(original: Callable[[Any], dict[str, Any]], loop: Any) -> dict[str, Any]:
    checkpoint = original(loop)
    if not (training := _training_of(loop)) or not training.loaders:
        return checkpoint
    states = checkpoint["combined_loader"]
    stateful = [*map(id, _stateful_loaders(loop))]
    places = [stateful.index(id(loader)) for loader in training.loaders]
    if contents := training.before_untrained_batches():
        for at, loader, content in zip(places, training.loaders, contents, strict=True):
            states[at] = Place(loader).state_from(content)
    # Only states of the same step belong together. A signal may reach the ranks in different ones.
    step = f"{loop.epoch_progress.total.processed} {training.batches.total.processed}"
    own = [states[at] for at in places]
    for of_rank in gather_on_first_rank(step, own) if loop.trainer.world_size > 1 else ():
        for at, state in zip(places, of_rank, strict=True):
            states[at] = states[at] | state
    return checkpoint


def _stateful_loaders(loop: Any) -> list[Any]:
    """A checkpoint has a state for each of these, in this order."""
    return list(filter(dataset_state.is_stateful, loop._combined_loader.flattened))


def _set_up_data(original: Callable[[Any], None], loop: Any) -> None:
    original(loop)
    training, every = _training_of(loop), loop.trainer.reload_dataloaders_every_n_epochs
    if training and _was_opened_too_early(loop, training):
        loop._load_combined_loader_states()
        iter(loop._data_fetcher)
        training = _training_of(loop)
    if training and every and (epoch := training.resumed_epoch) is not None:
        # Reloads then come when they would have, had the run not stopped.
        loop._last_train_dl_reload_epoch, training.resumed_epoch = epoch - epoch % every, None


def _was_opened_too_early(loop: Any, training: _Training) -> bool:
    """`estimated_stepping_batches` opens the loaders before a checkpoint is restored."""
    if training.loaders:
        return bool(loop._combined_loader_states_to_load)
    epoch = loop.epoch_progress.current.processed
    is_unused = training.reads <= len(getattr(loop._data_fetcher, "batches", ()))
    return is_unused and any(count < epoch for count in training.counts_before_opening)


def _load_states(original: Callable[[Any], None], loop: Any) -> None:
    """Lightning calls this with each new set of loaders, just before it opens them."""
    combined, progress = loop._combined_loader, loop.epoch_progress.current
    ours = [each for each in combined.flattened if issubclass(type(each), DataLoader)]
    if not ours:
        return original(loop)
    stateful = [each for each in ours if isinstance(each, StatefulDataLoader)]
    plain = [each for each in ours if not isinstance(each, StatefulDataLoader)]
    # The loaders of an earlier epoch, or of an earlier `fit`.
    if earlier := getattr(loop, "_shmloader_training", None):
        earlier.undo_unused_opening(loop._data_fetcher)
        for loader, predecessor in zip(stateful, earlier.loaders, strict=False):
            Place(loader).succeed(predecessor)
    # Not in a table of ours, where a dataset that refers to the trainer would keep both alive.
    training = _Training(stateful, plain, loop.epoch_loop.batch_progress)
    loop._shmloader_training = combined._shmloader_training = training
    if stateful and loop._combined_loader_states_to_load:
        epoch = _resume_all(original, loop, training)
    else:
        original(loop)
        epoch = progress.processed
    for counter in map(epoch_counter, plain):
        counter.started = max(counter.started, epoch)


def _resume_all(load: Callable[[Any], None], loop: Any, training: _Training) -> int:
    """Returns the epoch that comes next."""
    states, progress = list(loop._combined_loader_states_to_load), loop.epoch_progress.current
    epoch, is_over, ended = progress.processed, False, []
    _undo_unfinished_step(training.batches)
    for at, loader in enumerate(_stateful_loaders(loop)[: len(states)]):
        if any(loader is each for each in training.loaders):
            is_over = _resume(loop, loader, states[at])
            epoch = progress.processed + (is_over and progress.started > progress.processed)
            training.resumed_epoch = max(epoch - is_over, 0)
            states[at] = loader.state_dict()
            ended += [loader] * is_over
    loop._combined_loader_states_to_load = states
    load(loop)
    loop._combined_loader_states_to_load = []
    for loader in ended:
        Place(loader).end_loaded_epoch()
    if loop.restarting and (is_over or progress.started <= progress.processed):
        _end_saved_epoch(loop, epoch)
    elif not hasattr(loop.epoch_loop, "restarted_on_train_batch_end"):
        # Before 2.5, it does not count the batch in which it saved, and so runs one too many.
        training.batches.current.completed = training.batches.current.processed
    return int(epoch)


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
    if _asks_for_next_epoch(loader, state):
        return True
    try:
        loader.load_state_dict(state)
    except ValueError:
        if loop.restarting and not was_last:
            raise
        _start_anew(loop, loader, state)
        return True
    place = Place(loader)
    assert place.loaded is not None
    record = place.loaded["unfinished"]
    count = count_delivered(record)
    is_over = not record or count >= limit or (count > 0 and (was_last or not loop.restarting))
    if record and is_longest and place.loaded["shape"] != place.content_of(state)["shape"]:
        # The epoch now has another number of batches, and Lightning ends it by that number.
        shift = (limit if is_over else count) - batches.current.ready
        for name in _COUNTERS:
            setattr(batches.current, name, max(getattr(batches.current, name) + shift, 0))
        batches.is_last_batch = is_over
    return is_over


def _asks_for_next_epoch(loader: Any, state: Any) -> bool:
    """`loader.set_epoch` is the way past a state that cannot be continued."""
    if (counter := epoch_counter(loader)).given is None:
        return False
    content = Place(loader).content_of(state)
    if not content["unfinished"] or counter.given != next_epoch_of(content):
        return False
    counter.given = None
    Place(loader).begin_at(content["epochs_started"])
    return True


def _start_anew(loop: Any, loader: Any, state: Any) -> None:
    """Between epochs, another dataset or batch size is legitimate."""
    try:
        content = Place(loader).content_of(state)
    except ValueError as error:
        return warnings.warn(f"{error} The loader starts anew.", stacklevel=2)
    Place(loader).follow(content)
    if not loop.trainer.reload_dataloaders_every_n_epochs:
        warnings.warn(
            "The checkpoint's state is from a loader with another dataset, sampler or batch size. "
            "This one starts a new epoch without it.",
            stacklevel=2,
        )


_PATCHES = [
    Patch(
        f"{package}.loops.fit_loop",
        {
            "_FitLoop._load_combined_loader_states": _load_states,
            "_FitLoop.setup_data": _set_up_data,
            "_FitLoop.on_save_checkpoint": _save,
            "_DataFetcher.__iter__": _open,
            "_DataFetcher.__next__": _read,
        },
    ).apply_for(DataLoader)
    for package in ("lightning.pytorch", "pytorch_lightning")
]


def _require_hooks() -> None:
    if obstacle := obstacle_to_any(_PATCHES):
        raise RuntimeError(
            "This process has imported Lightning, under which a StatefulDataLoader would not "
            f"resume exactly, because {obstacle}."
        )


guards.append(_require_hooks)
