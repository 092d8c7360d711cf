"""The kinds of rule. A rule says what one class of step draws, and what it then does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torchvision import transforms

from .draft import Draft


class Rule:
    """For one class of step, in `transforms`, in `transforms.v2` or in timm."""

    gains = False  # Whether it alone makes fusing worth while.
    makes_floats = False
    draws_in_python = False  # From `random`, and not from torch's generator.

    def __init__(self, step_class: type, is_v2: bool) -> None:
        self.step_class, self.is_v2 = step_class, is_v2

    def read(self, step: Any) -> Any:
        """The step's settings, or `Unfused`. It runs none of the user's code."""


def draw_against(p: float) -> int:
    """The sign of `torch.rand(1) - p`, with `p` rounded to the draw's dtype as torch rounds it."""
    draw = torch.rand(1)
    difference = draw.item() - p
    if abs(difference) > 0.01:  # No dtype rounds by so much, and comparing tensors is slow.
        return 1 if difference > 0 else -1
    return int(bool(draw > p)) - int(bool(draw < p))


def draws_its_turn(random_apply: type, p: float) -> bool:
    """The two versions of RandomApply differ when the draw equals `p`."""
    sign = draw_against(p)
    return sign < 0 or (sign == 0 and random_apply is transforms.RandomApply)


class Edit(Rule):
    """Takes an 8-bit image and gives one."""

    # Arguments of the steps that are compared with torchvision at first use.
    examples: ClassVar[Sequence[dict[str, Any]]]

    def takes_tensors(self, step: Any) -> bool:
        return self.is_v2

    def apply(self, step: Any, read: Any, draft: Draft) -> Any:
        """Raises `Unfused` before any draw. A v2 step that acts calls `draft.draw` once.

        Only a rule that `makes_floats` returns something: the step's result.
        """
        raise NotImplementedError


class Conversion(Rule):
    """Acts on each value alone. Its table is checked against it, so it needs no examples."""

    into: type | None = None  # The class of tensor, if it only moves an image into one.


class Assist(Rule):
    """The step itself runs, on a PIL image that has kernels for its slow methods."""

    gains = True

    def require_unchanged(self, step: Any) -> None:
        """Before each call, for what a plan does not watch. It may raise `Unfused`."""
