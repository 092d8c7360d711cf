"""Takes one sample through a transform: known steps go into a draft, and the others are called."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from . import containers, probes
from .draft import Draft, Unfused, draft_of, draft_of_pixels
from .rules import Edit, rule_for


def run(transform: Any, value: Any) -> Any:
    return _run_steps(_steps_of(transform), value, None)


def run_on_pixels(transform: Any, pixels: np.ndarray[Any, Any]) -> Any:
    draft = draft_of_pixels(pixels)
    first = transform
    while (inner := containers.steps_in(first)) and not containers.is_random(first):
        first = inner[0]
    if draft is None or not _is_known(first):
        return NotImplemented
    steps = _steps_of(transform)
    if not _record(next(steps), draft):
        return NotImplemented
    return _run_steps(steps, None, draft)


def _run_steps(steps: Iterator[Any], value: Any, draft: Draft | None) -> Any:
    """The sample is in `draft` if there is one, and otherwise in `value`."""
    for step in steps:
        if _is_known(step):
            draft = draft or draft_of(value)
            if draft is not None and _record(step, draft):
                continue
        if draft is not None:
            value, draft = draft.finish(), None
        value = step(value)
    return value if draft is None else draft.finish()


def _steps_of(transform: Any) -> Iterator[Any]:
    """Lazy, so that a RandomApply draws after the steps before it."""
    steps = containers.steps_in(transform)
    if steps is None:
        yield transform
        return
    if containers.is_random(transform):
        if not probes.applies_alike(type(transform)):
            yield transform
            return
        if not containers.draws_its_turn(transform):
            return
    for step in steps:
        if containers.container_kind(type(step)) is None:
            yield step
        else:
            yield from _steps_of(step)


def _is_known(step: Any) -> bool:
    return rule_for(type(step)) is not None and containers.is_as_made(step)


def _record(step: Any, draft: Draft) -> bool:
    rule = rule_for(type(step))
    assert rule is not None
    try:
        if isinstance(rule, Edit):
            draft.prepare_to_edit()
            if not probes.is_exact(rule, draft.is_tensor):
                return False
        rule.apply(step, draft)
    except Unfused:
        return False
    return True
