"""Steps that only call other steps."""

from __future__ import annotations

from typing import Any

import torch

from shmloader._base import torch_private

from . import rules, settings
from .draft import Unfused

# An instance with one of these attributes does not behave as its class does.
_METHODS = frozenset({"forward", "transform", "get_params", "make_params", "check_inputs"})


def is_as_made(step: Any) -> bool:
    """Whether a step of a known class has neither hooks nor replaced methods."""
    state = vars(step)
    return state.keys().isdisjoint(_METHODS) and not torch_private.is_hooked(state)


@rules.remembering
def container_kind(step_class: type) -> str | None:
    if step_class is torch.nn.Sequential:
        return "Sequential"
    name = step_class.__name__
    return name if name in ("Compose", "RandomApply") and rules.package_of(step_class) else None


def steps_in(step: Any) -> Any:
    """None unless it is a container that we can stand in for."""
    kind = container_kind(type(step))
    if kind is None or not is_as_made(step):
        return None
    if kind == "Sequential":
        return step
    if kind == "RandomApply":
        try:
            settings.chance(step)
        except Unfused:
            return None
    steps = step.transforms
    return steps if type(steps) in (list, tuple, torch.nn.ModuleList) and len(steps) else None


def is_random(container: Any) -> bool:
    return container_kind(type(container)) == "RandomApply"


def draws_its_turn(container: Any) -> bool:
    """The two versions of RandomApply differ when the draw equals `p`."""
    sign = rules.draw_against(container.p)
    return sign < 0 or (sign == 0 and ".v2." not in type(container).__module__)
