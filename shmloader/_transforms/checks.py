"""Compares a fused step with the original on real samples. The original runs once, and counts."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any

from shmloader._base import rng

from . import tables
from .draft import Draft, Unfused
from .own_draws import OwnDraws

# A step is trusted after three samples that it changed, or thirty that it left as they were.
_TRUST, _FOR_A_CHANGE = 30, 10
_MOST_DOUBTS = 10
ON_TRIAL = "it is being compared"


class Check:
    def __init__(self, draws_in_torch: bool, draws_in_python: bool) -> None:
        self._may_draw = {"torch": draws_in_torch, "random": draws_in_python}
        self._trust: dict[Hashable, int] = {}
        self._doubts = 0

    @property
    def has_failed(self) -> bool:
        return self._doubts >= _MOST_DOUBTS

    def trusts(self, kind: Hashable) -> bool:
        return self._trust.get(kind, 0) >= _TRUST

    def compare(
        self, kind: Hashable, theirs: Callable[[], Any], ours: Callable[[OwnDraws], Any]
    ) -> tuple[Any, str]:
        """Gives the original's result, and why the step is not fused for it."""
        before = _global_states()
        result = theirs()
        after = _global_states()
        is_alone = threading.current_thread() is threading.main_thread()
        drawn = [name for name in before if not rng.are_equal(before[name], after[name])]
        if is_alone and not all(map(self._may_draw.get, drawn)):
            self._doubts = _MOST_DOUBTS  # Something is patched, and would draw for our tables too.
            return result, ON_TRIAL
        own = OwnDraws(0)
        own.restore(before)
        try:
            with own:
                fused = ours(own)
            weight = _FOR_A_CHANGE if type(fused) is not Draft or fused.is_edited else 1
            agrees = tables.are_same(fused.finish() if type(fused) is Draft else fused, result)
        except Unfused as reason:
            return result, str(reason)
        except Exception:  # The original has not raised.
            agrees = False
        if agrees and (not is_alone or rng.are_equal(after | own.states(), after)):
            self._trust[kind] = self._trust.get(kind, 0) + weight
        else:  # Among threads, another one may have drawn in between.
            self._doubts += _MOST_DOUBTS if is_alone else 1
            self._trust.clear()
        return result, ON_TRIAL


def _global_states() -> dict[str, Any]:
    return {name: rng.capture(generator) for name, generator in rng.BY_NAME.items()}
