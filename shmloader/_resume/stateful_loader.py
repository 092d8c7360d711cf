"""The public StatefulDataLoader."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, IterDataPipe, Sampler

from shmloader._base import require_int, rng, seeding
from shmloader._fetch import dataset_state
from shmloader._loader import DataLoader, next_epoch, options

from . import fitting, ranks, sampler_history, state_format
from .record import (
    Record,
    Snapshots,
    count_delivered,
    is_under_way,
    new_record,
    next_epoch_of,
    no_progress,
)
from .resumable_plan import ResumablePlan, lasting_workers
from .sampler_state import Samplers

_T_co = TypeVar("_T_co", covariant=True)
_ARGUMENTS = list(inspect.signature(DataLoader.__init__).parameters)[1:-1]

# Integrations add themselves here. Each raises if a state that is saved or loaded could be misused.
guards: list[Callable[[], None]] = []


class StatefulDataLoader(DataLoader[_T_co]):
    """A DataLoader that can save its place in an epoch, and continue there in another process.

    Args:
        snapshot_every_n_steps: How many batches lie between two calls of `state_dict` on a sampler,
            or on a worker's iterable dataset. A resume reads the batches after the last one again.
            None takes no snapshots within an epoch.
    """

    _own_generator: torch.Generator | None = None
    _global_seeds: list[int] | None = None
    _sampler_draws = False  # Whether it has used the global generators in an earlier epoch.
    _sampler_history: sampler_history.History = None  # Of the epochs before the latest.
    _stream_change: str | None = None  # Likewise.
    _reads_for_all_ranks = False  # As under accelerate's `dispatch_batches`.
    _loaded: dict[str, Any] | None = None  # A state that no epoch has taken up yet.
    _as_saved: dict[str, Any] | None = None  # That state, before it was fitted to this loader.
    _samplers_are_ready = False  # Whether they are already where that state says.
    _takes_any_order = False  # Whether the epoch after that state was asked for before the load.
    _opens_late = False  # Whether the next iterator does nothing until it is read.
    _at_epoch_start: dict[str, str]  # The generators that a stream holds.
    _in_transition: dict[str, Any] | None = None
    _latest: ResumablePlan | None = None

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

    def _require_exact_dataset_state(self) -> None:
        for name in ("fetch_concurrency", "prefetch_next_epoch"):
            if getattr(self, name) and dataset_state.is_stateful(self.dataset):
                raise ValueError(
                    f"StatefulDataLoader cannot save a dataset's state_dict with {name}: samples "
                    "that load ahead would have changed it, and a resume would be inexact."
                )

    def __iter__(self) -> Any:
        if self._opens_late:
            self._opens_late = False
            return itertools.chain(self)
        with self._saving(self._content()):
            if self._latest and self._latest.unused_state:
                self._take_up(self._latest.unused_state)
            return super().__iter__()

    def _plan_epoch(self) -> ResumablePlan:
        self._require_exact_dataset_state()
        epoch = next_epoch(self)
        if (record := self._loaded and self._loaded["pass"]) and epoch > record["epoch"]:
            # Skipping the rest is the way past a refusal, so it must not be refused itself.
            is_complete = not _warn_if_unfinished(self, record, epoch)
            self._skip_saved_epoch(epoch, is_exact=is_complete, is_read_to_end=is_complete)
            if self._epochs.given is not None:
                Samplers(self).set_hidden_epochs(epoch)
            record = None
        state, samplers, lanes = self._loaded, Samplers(self), max(self.num_workers, 1)
        snapshots = state["snapshots"] if state else self._lasting_snapshots()
        if state and not self._samplers_are_ready:
            lost = sampler_history.catch_up(samplers, state["sampler_history"])
            # Within an epoch, the checksums of what was delivered will tell.
            if not (is_under_way(state) or self._takes_any_order):
                fitting.require_repeatable(state, lost)
        if record:
            assert state is not None
            samplers.set_epochs(record["sampler_epochs"])
            self._set_dataset_generators(state["dataset_generators"])
            if len(record["counts"]) != lanes:
                record = {**record, **no_progress(lanes)}
        else:
            if state and not self._samplers_are_ready:
                samplers.set_states(state["sampler_states"], finished=state["pass_count"] > 0)
            record = self._new_record(epoch, samplers, lanes)
            if isinstance(self.dataset, IterableDataset):
                record["origins"] = snapshots + [None] * (lanes - len(snapshots))
        self._at_epoch_start = self._dataset_generators()
        workers = self._workers_for(record, state["workers"] if state else self._lasting_workers())
        every = self.snapshot_every_n_steps or 0
        return ResumablePlan(record, snapshots, workers, state, every, StatefulDataLoader._follow)

    def _new_record(self, epoch: int, samplers: Samplers, lanes: int) -> Record:
        generator, count = self._seeding_generator(), self._epochs.started
        if epoch and not count and generator is self._own_generator:
            rng.load(generator, self._seeded_anew(epoch))  # Or it would repeat a run's first epoch.
        record = new_record(_draw_seed(generator), epoch, samplers.epochs(), lanes)
        if seeds := self._seeds_of_global_generators(samplers):
            record["global_seeds"] = [seeding.derive(seed, count, epoch) for seed in seeds]
        return record

    def _workers_for(self, record: Record, earlier: dict[str, Any] | None) -> dict[str, Any] | None:
        """Persistent workers keep their seed, and a stream's generators run on in them."""
        if not self.persistent_workers:
            return None
        if earlier and len(earlier["generators"]) == len(record["counts"]):
            return earlier
        # A DataPipe shuffles by the workers' seed, so it needs a new one in each epoch.
        seed = None if isinstance(self.dataset, IterDataPipe) else record["seed"]
        return {"seed": seed, "generators": [{}] * len(record["counts"])}

    def _follow(self, plan: ResumablePlan) -> None:
        self._sampler_draws |= self._latest is not None and self._latest.run.has_drawn()
        self._sampler_history, self._stream_change = self._changes(with_latest=True)
        self._latest, self._loaded, self._as_saved = plan, None, None

    def _changes(self, with_latest: bool) -> tuple[sampler_history.History, str | None]:
        """What samplers and a stream that have no state have done to themselves."""
        history, change, latest = self._sampler_history, self._stream_change, self._latest
        if latest is None or not with_latest:
            return history, change
        history = sampler_history.extended(history, latest.place()[0], latest.run)
        return history, change or latest.stream_change

    @contextlib.contextmanager
    def _saving(self, content: dict[str, Any]) -> Iterator[None]:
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

    def _seal(self, content: dict[str, Any]) -> dict[str, Any]:
        rank, size = self._rank_and_size()
        content = {
            "shape": fitting.shape_of(self, self._samplers()),
            "rank": rank,
            "world_size": size,
            **content,
        }
        return state_format.seal(content, rank)

    def _unseal(self, state_dict: Any) -> dict[str, Any]:
        return state_format.unseal(state_dict, self._rank_and_size()[0])

    def _rank_and_size(self) -> tuple[int, int]:
        return (0, 1) if self._reads_for_all_ranks else ranks.this_process()

    def _content(self) -> dict[str, Any]:
        if (given := self._in_transition or self._loaded) is not None:
            return given
        samplers, latest = self._samplers(), self._latest
        is_running = latest is not None and not latest.finished
        record, snapshots = (
            latest.place() if latest and is_running else (None, self._lasting_snapshots())
        )
        at_rest = latest is None or latest.run.exhausted
        history, stream_change = self._changes(with_latest=record is None)
        return {
            "num_workers": int(self.num_workers),
            "pass_count": self._epochs.started,
            "last_epoch": latest and latest.epoch,
            "given_epoch": self._epochs.given,
            "generator": rng.dump(self._seeding_generator()),
            "global_seeds": self._seeds_of_global_generators(samplers),
            "dataset_generators": self._at_epoch_start if record else self._dataset_generators(),
            "workers": latest.workers if latest and record else self._lasting_workers(),
            "sampler_draws": self._sampler_draws or (latest is not None and latest.run.has_drawn()),
            "sampler_epochs": record["sampler_epochs"] if record else samplers.epochs(),
            "sampler_generators": samplers.generators(),
            "sampler_states": samplers.states() if at_rest else [],
            "sampler_history": history,
            "sampler_attributes": latest and latest.run.attributes_at_start,
            "sampler_progress": latest and sampler_history.progress_of(latest.run, samplers),
            "set_epoch_varies": False,
            "stream_change": stream_change,
            "snapshots": snapshots,
            "pass": record,
        }

    def _samplers(self) -> Samplers:
        """A trainer may save at every step, so they are searched for only once in mid-epoch."""
        plan = self._latest
        if plan is None or plan.run.exhausted or not count_delivered(plan.place()[0]):
            return Samplers(self)
        plan.samplers = plan.samplers or Samplers(self)
        return plan.samplers

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The next iteration continues from the state. If it is refused, nothing changes."""
        for guard in guards:
            guard()
        self._load(self._unseal(state_dict))

    def _load(self, saved: dict[str, Any]) -> None:
        state = fitting.fitted(saved, self, fitting.shape_of(self, self._samplers()))
        state = ranks.adopt(state, saved["shape"], self, *self._rank_and_size())
        if state["generator"] is None:
            state = {**state, "generator": self._seeded_anew(state["pass_count"])}
        if self._loaded is None:  # A trainer may load a state twice.
            self._takes_any_order = not self._latest and self._epochs.given == next_epoch_of(state)
        with self._saving(state):
            self._take_up(state)
            self._as_saved, self._epochs.given = saved, state["given_epoch"]
            if fitting.is_automatic(self) and fitting.has_places_for_workers(state):
                self.num_workers = options.AutomaticCount(max(state["num_workers"], 1), True)
            samplers = Samplers(self)
            samplers.set_epochs(state["sampler_epochs"])
            samplers.set_generators(state["sampler_generators"])  # set_epoch may have drawn.
            if not is_under_way(state):
                epoch = next_epoch_of(state) - 1
                state["set_epoch_varies"] |= sampler_history.varies_by_call(samplers, state, epoch)
            if state["pass"] is None and any(samplers.layout()):
                # Now, or it would undo what the loop sets for the next epoch.
                samplers.set_states(state["sampler_states"], finished=state["pass_count"] > 0)
                self._samplers_are_ready = not state["stream_change"]

    def _take_up(self, state: dict[str, Any]) -> None:
        generator = self.generator
        if generator is None or generator is torch.default_generator:
            generator = torch.Generator()
        rng.load(generator, state["generator"])
        self.close()
        if generator is not self.generator:
            self._own_generator = generator
        self._loaded, self._latest, self._samplers_are_ready = state, None, False
        # An epoch that is continued is counted again when it starts.
        self._epochs.started = state["pass_count"] - (state["pass"] is not None)
        self._global_seeds, self._sampler_draws = state["global_seeds"], state["sampler_draws"]
        self._sampler_history = state["sampler_history"]
        self._stream_change = state["stream_change"]
        Samplers(self).set_generators(state["sampler_generators"])
        self._set_dataset_generators(state["dataset_generators"])

    def _succeed(self, content: dict[str, Any]) -> None:
        """Takes over the count of epochs from an earlier loader, and its stream of seeds."""
        self._epochs.started, self._global_seeds = content["pass_count"], content["global_seeds"]
        if self.generator is None or self.generator is torch.default_generator:
            self._own_generator = torch.Generator()
            rng.load(self._own_generator, content["generator"])

    def _begin_at(self, epoch: int) -> None:
        """Goes on with seeds that this loader's earlier epochs, in another run, have not had."""
        self._epochs.started = epoch
        rng.load(self._seeding_generator(), self._seeded_anew(epoch))

    def _skip_saved_epoch(self, epoch: int, is_exact: bool, is_read_to_end: bool) -> None:
        """Makes the loaded state one from after the end of its epoch.

        The samplers' `set_epoch` may be tried with `epoch`.
        """
        state = self._loaded
        assert state is not None
        history, lost = sampler_history.pass_saved_epoch(Samplers(self), state, is_read_to_end)
        samplers = Samplers(self)
        if is_exact and not self._takes_any_order:
            varies = sampler_history.varies_by_call(samplers, state, epoch)
            fitting.require_repeatable({**state, "set_epoch_varies": varies}, lost)
        lasting = self.persistent_workers or not self.num_workers
        after = {
            "pass": None,
            "snapshots": _from_earlier_pass(state["snapshots"]) if lasting else [],
            "workers": state["workers"] and lasting_workers(state["workers"], state["pass"]),
            "sampler_epochs": samplers.epochs(),
            "sampler_generators": samplers.generators(),
            "sampler_states": samplers.states(),
            "sampler_history": None if lost else history,
            "sampler_attributes": None,
            "set_epoch_varies": False,
            "stream_change": None,
        }
        self._take_up(state | after)
        self._samplers_are_ready = True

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

    def _dataset_generators(self) -> dict[str, str]:
        return {path: rng.dump(each) for path, each in self._held_generators().items()}

    def _set_dataset_generators(self, states: dict[str, str]) -> None:
        for path, generator in self._held_generators().items() if states else ():
            if path in states:
                rng.load(generator, states[path])

    def _lasting_workers(self) -> dict[str, Any] | None:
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
        return {**super().__getstate__(), "_latest": None, "_barren": set()}


def _length(loader: DataLoader[Any]) -> float:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return math.inf


def _draw_seed(generator: torch.Generator) -> int:
    return int(torch.randint(2**62, (), generator=generator, device=generator.device))


def _from_earlier_pass(snapshots: Snapshots) -> Snapshots:
    return [
        {**snapshot, **dataset_state.AT_START, "earlier_pass": True}
        if snapshot and "dataset" in snapshot
        else None
        for snapshot in snapshots
    ]


def _warn_if_unfinished(loader: DataLoader[Any], record: Record, epoch: int) -> bool:
    if is_unfinished := (delivered := count_delivered(record)) < _length(loader):
        warnings.warn(
            f"The state was saved after {delivered} batches of epoch {record['epoch']}, but the "
            f"epoch has been set to {epoch} since. The rest of the saved epoch is skipped.",
            stacklevel=4,
        )
    return is_unfinished
