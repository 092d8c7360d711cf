"""All that Lightning, accelerate and Ray Train need of a StatefulDataLoader, beyond its methods."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from shmloader._base import rng

from .content import Content, for_place
from .stateful_loader import StatefulDataLoader


class _LateIterator:
    def __init__(self, loader: StatefulDataLoader[Any]) -> None:
        self._loader = loader
        self._batches: Iterator[Any] | None = None

    def open(self) -> Iterator[Any]:
        if self._batches is None:
            self._batches = iter(self._loader)
        return self._batches

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self.open())


class Place:
    """A loader's place in its epochs, for a library that reads ahead or replaces loaders."""

    def __init__(self, loader: StatefulDataLoader[Any]) -> None:
        self._loader = loader

    @property
    def loaded(self) -> Content | None:
        """A state that the next iteration continues."""
        return self._loader._loaded

    def now(self) -> Content:
        """It stays as it is while the loader goes on."""
        return self._loader._content()

    def with_latest_samplers(self, content: Content) -> Content:
        """For a content from before a batch that was read ahead. The loop may have changed them."""
        log, record = self._loader._log, content["unfinished"]
        if not log.samplers.has_state:
            return content
        run, samplers = content["samplers"]["run"], log.record()
        if not (run and samplers["run"] and run["seed"] == samplers["run"]["seed"]):
            return content
        return {**content, "samplers": for_place(samplers, record)}

    def state_from(self, content: Content) -> dict[str, Any]:
        return self._loader._seal(content)

    def content_of(self, state: Any) -> Content:
        return self._loader._unseal(state)

    def open_late(self) -> Callable[[], object]:
        """The next iterator begins no epoch until it is read, or the result is called."""
        late = self._loader._late_iterator = _LateIterator(self._loader)
        return late.open

    def read_for_all_ranks(self) -> None:
        self._loader._reads_for_all_ranks = True

    def finish_epoch(self) -> None:
        """The library has had the last batch, and will not ask for the end."""
        self._loader._log.finish_run()

    def end_loaded_epoch(self) -> None:
        """The library's loop had left that epoch, but may give the samplers its number again."""
        self._loader._skip_saved_epoch()
        if (samplers := self._loader._log.loaded) is not None:
            samplers.repeats_epoch = True

    def begin_at(self, epoch: int) -> None:
        """Goes on with seeds that this loader's earlier epochs, in another run, have not had."""
        loader = self._loader
        loader._epochs.started = epoch
        rng.load(loader._seeding_generator(), loader._seeded_anew(epoch))

    def follow(self, content: Content) -> None:
        """Takes over the count of epochs from another loader, and its stream of seeds."""
        loader = self._loader
        loader._epochs.started = content["epochs_started"]
        loader._global_seeds = content["global_seeds"]
        if content["generator"] and loader._seeding_generator() is loader._own_generator:
            rng.load(loader._seeding_generator(), content["generator"])

    def succeed(self, earlier: StatefulDataLoader[Any]) -> None:
        """As `follow`. A sampler that both loaders have keeps its journal."""
        if earlier is self._loader:
            return
        self.follow(earlier._content())
        if self._loader._log.samplers.innermost is earlier._log.samplers.innermost:
            if earlier._loaded:
                earlier._log.prepare(None)
                earlier._require_repeatable(earlier._loaded)
            self._inherit_samplers(earlier)

    def replace(self, source: StatefulDataLoader[Any], keeps_loaded: bool = True) -> None:
        """For a loader that a library has built from the dataset and samplers of `source`."""
        loader = self._loader
        loader._own_generator = source._seeding_generator()
        loader._global_seeds, loader._stream_change = source._global_seeds, source._changed_stream()
        loader._loaded = source._loaded if keeps_loaded else None
        self._inherit_samplers(source)

    def fit_again(self, source: StatefulDataLoader[Any]) -> None:
        """A state that `source` has loaded was fitted to its sampler, which this loader lacks."""
        if saved := source._loaded and (source._as_saved or source._loaded):
            self._loader._load(saved)

    def _inherit_samplers(self, source: StatefulDataLoader[Any]) -> None:
        is_alike = len(source._log.samplers.chain) == len(self._loader._log.samplers.chain)
        self._loader._start_log(source._log.record_for_a_copy(with_checksums=is_alike))
