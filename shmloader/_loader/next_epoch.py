"""Guesses a loader's next epoch: it expects the program to do between epochs what it did before."""

from __future__ import annotations

import warnings
import weakref
from typing import Any

import torch
from torch.utils.data import DataLoader

from shmloader._base import Fingerprint, rng

from .head_start import Guess
from .rehearsal import Interlude, epochs_of, generators_of, rehearse

_MISSES_BEFORE_WARNING = 3
_MOST_DRAWS = 1 << 14
_OTHER_ORDER = (
    "the order, the epoch or a value of batch_param_fn was not the one that it expected. If the "
    "loop seeds or draws from torch's global generator, give the loader its own: "
    "generator=torch.Generator().manual_seed(0)"
)


class NextEpoch:
    """The head start's `Guesser`. It outlives a pool."""

    base_seed = rank = 0  # Those of the iterator.

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = weakref.ref(loader)  # The loader owns us.
        self._interlude: Interlude | None = None
        self._epochs_at_start = epochs_of(loader)
        self._at_guess: tuple[list[int | None], list[bytes]] | None = None
        # The dataset as the workers got it, and as it was once the sampler had started.
        self._at_fork = self._in_epoch = Fingerprint({})
        self._at_judging: Fingerprint | None = None  # It is as good, and takes a millisecond.
        self._misses = 0
        self._has_warned = False

    def epoch_begins(self, loader: DataLoader[Any]) -> None:
        """Comes before its first draw."""
        self._epochs_at_start, self._at_judging = epochs_of(loader), None
        if self._at_guess is not None:
            (epochs, states), self._at_guess = self._at_guess, None
            pairs = zip(epochs, self._epochs_at_start, strict=False)
            self._interlude = Interlude(
                [step if (step := (now or 0) - (then or 0)) >= 0 else 1 for then, now in pairs],
                list(map(_count_draws, generators_of(loader), states)),
            )

    def workers_started(self, loader: DataLoader[Any]) -> None:
        self._at_fork = _fingerprint(loader)

    def needs_new_workers(self, loader: DataLoader[Any]) -> bool:
        """Comes when they would start without the option: a sampler may have set the dataset."""
        if changes := self._at_fork.unseen_by_workers(_fingerprint(loader)):
            self._missed(changes)
        return bool(changes)

    def epoch_has_begun(self, loader: DataLoader[Any]) -> None:
        """What the sampler has just written to shared memory must not pass for a worker's."""
        self._in_epoch, self._at_judging = self._at_judging or _fingerprint(loader), None

    def guess(self, count: int) -> Guess | None:
        if (loader := self._loader()) is None:
            return None
        epochs = epochs_of(loader)
        self._at_guess = epochs, list(map(rng.get_state, generators_of(loader)))
        # At first, it expects a `set_epoch`, unless the sampler has advanced by itself.
        pairs = zip(self._epochs_at_start, epochs, strict=False)
        interlude = self._interlude or Interlude([int(then == now) for then, now in pairs], [])
        try:
            return rehearse(loader, interlude, self.base_seed, self.rank, count)
        except Exception as error:
            self._warn(f"it cannot work out the next order ({type(error).__name__}: {error})")
            return None

    def epoch_ended(self) -> None:
        self._in_epoch.ignore_what_workers_write()

    def judge(self, is_right: bool) -> bool:
        loader = self._loader()
        assert loader is not None  # It is starting an epoch.
        self._at_judging = _fingerprint(loader)
        changes = self._in_epoch.changes_to(self._at_judging)
        if is_usable := is_right and not changes:
            self._misses = 0
        else:
            self._missed(changes)
        return is_usable

    def _missed(self, changes: list[str]) -> None:
        self._misses += 1
        if self._misses >= _MISSES_BEFORE_WARNING:
            reason = f"{changes[0]} had changed" if changes else _OTHER_ORDER
            self._warn(f"it threw its work away {self._misses} times in a row. Last, {reason}")

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"prefetch_next_epoch gains nothing here: {reason}.", stacklevel=2)


def _fingerprint(loader: DataLoader[Any]) -> Fingerprint:
    names = ("dataset", "collate_fn", "worker_init_fn")
    return Fingerprint({name: getattr(loader, name) for name in names}, avoid=loader)


def _count_draws(generator: torch.Generator, since: bytes) -> int:
    """0 if it was seeded anew, or has gone too far to tell."""
    if (now := rng.get_state(generator)) == since:
        return 0
    stream = rng.upcoming_bytes(generator, since, _MOST_DRAWS)
    return max(stream.find(rng.upcoming_bytes(generator, now, 16)), 0)
