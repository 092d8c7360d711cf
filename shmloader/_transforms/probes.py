"""Compares a rule with the installed torchvision, once in a process, on small images."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torch.overrides import TorchFunctionMode

from . import pillow, rules, tables
from .draft import Unfused, draft_of
from .tables import Form

_SIZES = (61, 22), (23, 58), (32, 32)
_PIL_FORMS = Form(Image.Image, 3), Form(Image.Image, 1)
_TENSOR_FORMS = Form(torch.Tensor, 3), Form(torch.Tensor, 3, is_planar=True)


class _OwnGenerator(TorchFunctionMode):
    """Keeps this thread's draws off the global generator, which other threads may be using."""

    _DRAWS = frozenset({"rand", "randint", "randperm", "randn", "uniform_", "normal_", "random_"})

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) in self._DRAWS:
            kwargs = {**kwargs, "generator": self.generator}
        return func(*args, **kwargs)


def _agree(ours: Callable[[Any], Any], theirs: Callable[[Any], Any], image: Any, seed: int) -> bool:
    with _OwnGenerator(seed) as our_draws:
        our_result = ours(image)
    with _OwnGenerator(seed) as their_draws:
        their_result = theirs(image)
    return tables.are_same(our_result, their_result) and torch.equal(
        our_draws.generator.get_state(), their_draws.generator.get_state()
    )


def _fused(rule: rules.Edit, step: Any, image: Any) -> Any:
    draft = draft_of(image)
    assert draft is not None
    rule.apply(step, rule.read(step), draft)
    return draft.finish()


@functools.cache
def is_exact(rule: rules.Edit, on_tensor: bool) -> bool:
    forms = _TENSOR_FORMS if on_tensor else _PIL_FORMS
    images = [form.holding(pillow.noise(form.channels, *size)) for form in forms for size in _SIZES]
    seeds, compared = itertools.count(), 0
    try:
        for arguments in rule.examples:
            step = rule.step_class(**arguments)
            if on_tensor and not rule.takes_tensors(step):
                continue
            for image in images:
                try:
                    if not _agree(functools.partial(_fused, rule, step), step, image, next(seeds)):
                        return False
                except Unfused:
                    continue
                compared += 1
    except Exception:  # Another version may have other arguments and attributes.
        return False
    return compared > 0


@functools.cache
def applies_alike(random_apply: Any) -> bool:
    step = random_apply([torch.neg], p=0.4)

    def ours(value: torch.Tensor) -> torch.Tensor:
        return -value if rules.draws_its_turn(random_apply, 0.4) else value

    return all(_agree(ours, step, torch.ones(1), seed) for seed in range(8))
