"""Compares a fused step with the original on real samples. The original runs once, and counts."""

from __future__ import annotations

import operator
import random
import threading
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from . import tables
from .draft import Draft, Unfused
from .own_draws import OwnDraws

# A step is trusted after three samples that it changed, or thirty that it left as they were.
_TRUST, _FOR_A_CHANGE = 30, 10
_MOST_DOUBTS = 10
ON_TRIAL = "it is being compared"


class Check:
    def __init__(self, draws_in_torch: bool, draws_in_python: bool) -> None:
        self._may_draw = draws_in_torch, draws_in_python, False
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
        before = _states()
        result = theirs()
        after = _states()
        is_alone = threading.current_thread() is threading.main_thread()
        drew = map(operator.ne, before, after)
        if is_alone and any(map(operator.gt, drew, self._may_draw)):
            self._doubts = _MOST_DOUBTS  # Something is patched, and would draw for our tables too.
            return result, ON_TRIAL
        try:
            fused, states = self._with_draws_from(before, ours)
            weight = _FOR_A_CHANGE if type(fused) is not Draft or fused.is_edited else 1
            agrees = tables.are_same(fused.finish() if type(fused) is Draft else fused, result)
        except Unfused as reason:
            return result, str(reason)
        except Exception:  # The original has not raised.
            agrees = False
        if agrees and (not is_alone or states == after):
            self._trust[kind] = self._trust.get(kind, 0) + weight
        else:  # Among threads, another one may have drawn in between.
            self._doubts += _MOST_DOUBTS if is_alone else 1
            self._trust.clear()
        return result, ON_TRIAL

    @staticmethod
    def _with_draws_from(states: _States, ours: Callable[[OwnDraws], Any]) -> tuple[Any, _States]:
        own = OwnDraws(0)
        own.generator.set_state(torch.frombuffer(bytearray(states[0]), dtype=torch.uint8))
        own.python.setstate(states[1])
        with own:
            result = ours(own)
        return result, (
            own.generator.get_state().numpy().tobytes(),
            own.python.getstate(),
            states[2],
        )


_States = tuple[bytes, Any, Any]  # Of torch's generator, Python's and NumPy's.


def _states() -> _States:
    numpy = np.random.get_state(legacy=False)["state"]
    numpy = [np.asarray(part).tobytes() if np.ndim(part) else part for part in numpy.values()]
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), numpy
