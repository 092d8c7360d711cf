"""The public StatefulDataLoader."""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, IterDataPipe, Sampler

from shmloader._base import require_int, rng, seeding
from shmloader._fetch import dataset_state
from shmloader._loader import DataLoader, next_epoch, options

from . import fitting, ranks, state_format
from .content import (
    Content,
    EpochRecord,
    Generators,
    SamplerRecord,
    Snapshots,
    Workers,
    count_delivered,
    for_place,
    for_workers,
    is_under_way,
    new_record,
    next_epoch_of,
)
from .resumable_plan import ResumablePlan, lasting_workers
from .sampler_log import NO_RUN, SamplerLog
from .samplers import Samplers, length_of

_T_co = TypeVar("_T_co", covariant=True)
_ARGUMENTS = list(inspect.signature(DataLoader.__init__).parameters)[1:-1]

# Integrations add themselves here. Each raises if a state that is saved or loaded could be misused.
guards: list[Callable[[], None]] = []


class StatefulDataLoader(DataLoader[_T_co]):
    """A DataLoader that can save its place in an epoch, and continue there in another process.

    Args:
        snapshot_every_n_steps: How many batches lie between two calls of `state_dict` on a sampler,
            or on a worker's iterable dataset. A resume reads the batches after the last one again.
            None takes such snapshots only as an epoch starts or ends.
    """

    _own_generator: torch.Generator | None = None
    _global_seeds: list[int] | None = None
    _stream_change: str | None = None  # In the epochs before the latest.
    _reads_for_all_ranks = False  # As under accelerate's `dispatch_batches`.
    _loaded: Content | None = None  # A state that no epoch has taken up yet.
    _as_saved: Content | None = None  # That state, before it was fitted to this loader.
    _takes_any_order = False  # Whether the user has chosen to go on past a refusal of that state.
    _has_refused = False
    _late_iterator: Iterator[Any] | None = None  # What the next `iter()` gives instead.
    _at_epoch_start: Generators  # Those that a stream holds.
    _in_transition: Content | None = None
    _latest: ResumablePlan | None = None
    _owned_log: tuple[weakref.ref[Any], SamplerLog] | None = None

    # Lightning keeps only the options that are in this signature or in torch's.
    def __init__(
        self,
        dataset: Dataset[_T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        snapshot_every_n_steps: int | None = 1,
        initial_ring_bytes: int | None = None,
        batch_seed: int | None = None,
        batch_param_fn: Callable[[np.random.Generator], Any] | None = None,
        max_worker_restarts: int = 0,
        fetch_concurrency: int | None = None,
        max_bad_samples: int = 0,
        prefetch_next_epoch: bool = False,
        device: torch.device | str | int | None = None,
        **newer_torch_arguments: Any,
    ) -> None:
        given = locals()
        require_int("snapshot_every_n_steps", snapshot_every_n_steps, 0, optional=True)
        super().__init__(**{name: given[name] for name in _ARGUMENTS}, **newer_torch_arguments)
        self.snapshot_every_n_steps = snapshot_every_n_steps
        self._require_exact_dataset_state()
        self._start_log(None)

    def _start_log(self, record: SamplerRecord | None) -> SamplerLog:
        """With a `record`, the samplers are already where it says."""
        owner = weakref.ref(self)
        log = SamplerLog(
            Samplers(self), record or NO_RUN, functools.partial(_global_seeds_of, owner)
        )
        self._owned_log = owner, log
        if record is None and self._loaded is not None:
            log.load(self._loaded)
        return log

    @property
    def _log(self) -> SamplerLog:
        """A loader that was made from another's attributes starts its own."""
        if self._owned_log is None or self._owned_log[0]() is not self:
            return self._start_log(None)
        if not (log := self._owned_log[1]).samplers.are_of(self):
            log.follow(Samplers(self))
        return log

    def _require_exact_dataset_state(self) -> None:
        for name in ("fetch_concurrency", "prefetch_next_epoch"):
            if getattr(self, name) and dataset_state.is_stateful(self.dataset):
                raise ValueError(
                    f"StatefulDataLoader cannot save a dataset's state_dict with {name}: samples "
                    "that load ahead would have changed it, and a resume would be inexact."
                )

    def __iter__(self) -> Any:
        if late := vars(self).pop("_late_iterator", None):
            return late
        with self._saving(self._content()):
            if self._latest and self._latest.unused_state:
                self._take_up(self._latest.unused_state)
            return super().__iter__()

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch of later iterations, here and in samplers that have `set_epoch`."""
        require_int("epoch", epoch, least=0)
        self._epochs.given, log = int(epoch), self._log
        if self._loaded and epoch >= next_epoch_of(self._loaded):
            self._takes_any_order |= self._has_refused
            log.expect_later_epoch()
        for sampler in log.samplers.chain:
            if callable(set_epoch := getattr(sampler, "set_epoch", None)):
                log.on_set_epoch(
                    sampler, int(epoch), functools.partial(set_epoch, epoch), {"0": int(epoch)}
                )

    def _plan_epoch(self) -> ResumablePlan:
        self._require_exact_dataset_state()
        log, record = self._log, self._loaded["unfinished"] if self._loaded else None
        if record and (next_epoch(self) > record["epoch"] or log.has_left(record)):
            self._skip_saved_epoch(has_rest=_warn_if_unfinished(self, record))
            record = None
        log.prepare(record)
        state, num_workers = self._loaded, max(self.num_workers, 1)
        if state:
            self._require_repeatable(state)
        snapshots = state["snapshots"] if state else self._lasting_snapshots()
        if state and record:
            self._set_dataset_generators(state["dataset_generators"])
            record = for_workers(record, num_workers)
        else:
            record = self._new_record(next_epoch(self), log.samplers, num_workers)
            if isinstance(self.dataset, IterableDataset):
                record["origins"] = snapshots + [None] * (num_workers - len(snapshots))
        self._at_epoch_start = self._dataset_generators()
        workers = self._workers_for(record, state["workers"] if state else self._lasting_workers())
        every = self.snapshot_every_n_steps or 0
        return ResumablePlan(
            record, snapshots, workers, state, log, every, StatefulDataLoader._follow
        )

    def _require_repeatable(self, state: Content) -> None:
        # Within an epoch, the checksums of a stream's batches will tell.
        failure = self._log.failure
        if not (failure or (state["stream_change"] and not is_under_way(state))):
            return
        if not self._takes_any_order:
            self._has_refused = True
            raise fitting.refusal(state, failure)
        self._stream_change = None
        if failure:
            self._log.forget_failure()

    def _new_record(self, epoch: int, samplers: Samplers, num_workers: int) -> EpochRecord:
        generator, count = self._seeding_generator(), self._epochs.started
        if epoch and not count and generator is self._own_generator:
            rng.load(generator, self._seeded_anew(epoch))  # Or it would repeat a run's first epoch.
        record = new_record(_draw_seed(generator), epoch, num_workers)
        if seeds := self._seeds_of_global_generators(samplers):
            record["global_seeds"] = [seeding.derive(seed, count, epoch) for seed in seeds]
        return record

    def _workers_for(self, record: EpochRecord, earlier: Workers | None) -> Workers | None:
        """Persistent workers keep their seed, and a stream's generators run on in them."""
        if not self.persistent_workers:
            return None
        if earlier and len(earlier["generators"]) == len(record["counts"]):
            return earlier
        # A DataPipe shuffles by the workers' seed, so it needs a new one in each epoch.
        seed = None if isinstance(self.dataset, IterDataPipe) else record["seed"]
        return {"seed": seed, "generators": [{}] * len(record["counts"])}

    def _follow(self, plan: ResumablePlan) -> None:
        if self._loaded and self._log.failure:
            self._require_repeatable(self._loaded)
        self._stream_change = self._changed_stream()
        self._latest, self._loaded, self._as_saved = plan, None, None

    def _changed_stream(self) -> str | None:
        return self._stream_change or (self._latest.stream_change if self._latest else None)

    @contextlib.contextmanager
    def _saving(self, content: Content) -> Iterator[None]:
        """While the block changes the loader, a signal handler's `state_dict()` gives this."""
        try:
            self._in_transition = content
            yield
        finally:
            self._in_transition = None

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that the latest iterator delivered.

        A signal handler may call it at any moment.
        """
        for guard in guards:
            guard()
        return self._seal(self._content())

    def _seal(self, content: Content) -> dict[str, Any]:
        return state_format.seal(content, self._rank_and_size()[0])

    def _unseal(self, state_dict: Any) -> Content:
        return state_format.unseal(state_dict, self._rank_and_size()[0])

    def _rank_and_size(self) -> tuple[int, int]:
        return (0, 1) if self._reads_for_all_ranks else ranks.this_process()

    def _content(self) -> Content:
        if self._in_transition is not None:
            return self._in_transition
        log, latest = self._log, self._latest
        if self._loaded is not None:
            return {**self._loaded, "samplers": log.record()}
        record, snapshots, workers = None, self._lasting_snapshots(), self._lasting_workers()
        if latest is not None and not latest.finished:
            (record, snapshots), workers = latest.place(), latest.workers
            if not self.num_workers and self._at_epoch_start:  # For a loop that leaves the epoch.
                record = {**record, "generators": [self._dataset_generators()]}
        samplers, (rank, size) = log.record(), self._rank_and_size()
        return {
            "shape": fitting.shape_of(self, log.samplers),
            "num_workers": int(self.num_workers),
            "rank": rank,
            "world_size": size,
            "epochs_started": self._epochs.started,
            "last_epoch": latest.epoch if latest else None,
            "given_epoch": self._epochs.given,
            "generator": rng.dump(self._seeding_generator()),
            "global_seeds": self._seeds_of_global_generators(log.samplers),
            "dataset_generators": self._at_epoch_start if record else self._dataset_generators(),
            "workers": workers,
            "snapshots": snapshots,
            "stream_change": self._stream_change if record else self._changed_stream(),
            "samplers": for_place(samplers, record),
            "unfinished": record,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The next iteration continues from the state. If it is refused, nothing changes."""
        for guard in guards:
            guard()
        self._load(self._unseal(state_dict))

    def _load(self, saved: Content) -> None:
        log, given = self._log, self._epochs.given
        state = fitting.fitted(saved, self, log.samplers)
        state = ranks.adopt(state, saved["shape"], self, log.samplers, self._rank_and_size())
        if state["generator"] is None:
            state = {**state, "generator": self._seeded_anew(state["epochs_started"])}
        is_new = self._latest is None and self._loaded is None
        self._takes_any_order = is_new and given == next_epoch_of(state)
        self._has_refused = False
        with self._saving(state):
            self._take_up(state)
            self._as_saved, self._epochs.given = saved, state["given_epoch"]
            if fitting.is_automatic(self) and fitting.has_places_for_workers(state):
                self.num_workers = options.AutomaticCount(max(state["num_workers"], 1), True)
            log.load(state)
        if self._takes_any_order and given is not None:
            self.set_epoch(given)

    def _take_up(self, state: Content) -> None:
        """All of a state but its samplers."""
        generator = self.generator
        if generator is None or generator is torch.default_generator:
            generator = torch.Generator()
        assert state["generator"] is not None
        rng.load(generator, state["generator"])
        self.close()
        if generator is not self.generator:
            self._own_generator = generator
        self._loaded, self._latest = state, None
        # An epoch that is continued is counted again when it starts.
        self._epochs.started = state["epochs_started"] - (state["unfinished"] is not None)
        self._global_seeds, self._stream_change = state["global_seeds"], state["stream_change"]
        self._set_dataset_generators(state["dataset_generators"])

    def _skip_saved_epoch(self, has_rest: bool = False) -> None:
        """Makes the loaded state one from after the end of its epoch."""
        state = self._loaded
        if state is None or (record := state["unfinished"]) is None:
            return
        lasting = self.persistent_workers or not self.num_workers
        after: Content = {
            **state,
            "unfinished": None,
            "snapshots": _from_earlier_pass(state["snapshots"]) if lasting else [],
            "workers": state["workers"] and lasting_workers(state["workers"], record),
            "stream_change": None if has_rest else state["stream_change"],
        }
        if not self.num_workers:
            after["dataset_generators"] = state["dataset_generators"] | record["generators"][0]
        self._take_up(after)

    def _seeding_generator(self) -> torch.Generator:
        """Each epoch draws one number from it, and takes all its randomness from that."""
        given: torch.Generator | None = self.generator
        if given is not None and given is not torch.default_generator:
            return given
        if self._own_generator is None:
            drawn = torch.Generator().manual_seed(_draw_seed(torch.default_generator))
            # A signal handler may have saved a state meanwhile, and so have chosen one.
            vars(self).setdefault("_own_generator", drawn)
        assert self._own_generator is not None
        return self._own_generator

    def _seeded_anew(self, epoch: int) -> str:
        """The state of a seeding generator for a run that begins at this epoch."""
        generator = self._seeding_generator()
        seed = seeding.derive(_draw_seed(generator), epoch)
        return rng.dump(torch.Generator(generator.device).manual_seed(seed))

    def _seeds_of_global_generators(self, samplers: Samplers) -> list[int] | None:
        """For a user's code that runs in this process, and gets global generators of its own."""
        is_stream = isinstance(self.dataset, IterableDataset)
        if self._global_seeds is None and (
            not self.num_workers if is_stream else samplers.may_draw
        ):
            drawn = seeding.draw_global_seeds()
            self._global_seeds = self._global_seeds or drawn  # A signal handler may have come.
        return self._global_seeds

    def _held_generators(self) -> dict[str, Any]:
        """Those of a stream. A map dataset's are seeded for each batch, and need no saving."""
        if not isinstance(self.dataset, IterableDataset):
            return {}
        held = rng.held_by(dataset=self.dataset, collate_fn=self.collate_fn)
        seeding_generator = self._seeding_generator()
        return {path: each for path, each in held.items() if each is not seeding_generator}

    def _dataset_generators(self) -> Generators:
        return {path: rng.dump(each) for path, each in self._held_generators().items()}

    def _set_dataset_generators(self, states: Generators) -> None:
        for path, generator in self._held_generators().items() if states else ():
            if path in states:
                rng.load(generator, states[path])

    def _lasting_workers(self) -> Workers | None:
        latest = self._latest
        if latest is None or latest.workers is None or self._iterator is None:
            return None
        return lasting_workers(latest.workers, latest.place()[0])

    def _lasting_snapshots(self) -> Snapshots:
        """Those of the dataset's copies that live on into the next epoch."""
        if self._latest is None or (self.num_workers and self._iterator is None):
            return []
        return _from_earlier_pass(self._latest.snapshots)

    def __getstate__(self) -> dict[str, Any]:
        own = {"_latest": None, "_owned_log": None, "_record": self._log.record_for_a_copy()}
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start_log(vars(self).pop("_record", None))


def _global_seeds_of(owner: weakref.ref[StatefulDataLoader[Any]]) -> list[int] | None:
    loader = owner()
    return None if loader is None else loader._seeds_of_global_generators(loader._log.samplers)


def _draw_seed(generator: torch.Generator) -> int:
    return int(torch.randint(2**62, (), generator=generator, device=generator.device))


def _from_earlier_pass(snapshots: Snapshots) -> Snapshots:
    return [
        {**snapshot, **dataset_state.AT_START, "earlier_pass": True}
        if snapshot and "dataset" in snapshot
        else None
        for snapshot in snapshots
    ]


def _warn_if_unfinished(loader: DataLoader[Any], record: EpochRecord) -> bool:
    delivered, length = count_delivered(record), length_of(loader)
    if is_unfinished := length is None or delivered < length:
        warnings.warn(
            f"The state was saved after {delivered} batches of epoch {record['epoch']}, but a "
            "later epoch has been set since. The rest of the saved epoch is skipped.",
            stacklevel=4,
        )
    return is_unfinished
