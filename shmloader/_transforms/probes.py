"""Compares a rule with the installed torchvision, once in a process, on small images."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torchvision import tv_tensors

from shmloader._base import rng

from . import pillow, rules, tables
from .draft import Unfused, draft_of, draft_of_sample
from .own_draws import OwnDraws
from .tables import Form

_SIZES = (61, 22), (23, 58), (32, 32)
RGB = Form(Image.Image, 3)


def _agree(
    ours: Callable[[Any, Any], Any], step: Any, value: Any, seed: int, in_python: bool = False
) -> bool:
    def outcome(call: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
        with OwnDraws(seed) as own:
            result = call(own.twin_of(step) if in_python else step, value)
        return result, own.states()

    our_result, our_draws = outcome(ours)
    their_result, their_draws = outcome(lambda step, value: step(value))
    return rng.are_equal(our_draws, their_draws) and tables.are_same(our_result, their_result)


def _fused(rule: rules.Edit, step: Any, value: Any) -> Any:
    draft = draft_of(value) or draft_of_sample(value)
    assert draft is not None
    tensor = rule.apply(step, rule.read(step), draft)
    return draft.finish() if tensor is None else tensor


def _agrees_on(rule: rules.Edit, values: list[Any], on_tensor: bool) -> bool:
    seeds, compared = itertools.count(), 0
    try:
        for arguments in rule.examples:
            step = rule.step_class(**arguments)
            if on_tensor and not rule.takes_tensors(step):
                continue
            ours = functools.partial(_fused, rule)
            for value in values:
                with contextlib.suppress(Unfused):
                    if not _agree(ours, step, value, next(seeds), rule.draws_in_python):
                        return False
                    compared += 1
    except Exception:  # Another version may have other arguments and attributes.
        return False
    return compared > 0


@functools.cache
def is_exact(rule: rules.Edit, form: Form) -> bool:
    images = [form.holding(pillow.noise(form.channels, *size)) for size in _SIZES]
    return _agrees_on(rule, images, on_tensor=form.kind is not Image.Image)


@functools.cache
def is_exact_for_samples(rule: rules.Edit) -> bool:
    image = RGB.holding(pillow.noise(3, 23, 58))
    mask = tv_tensors.Mask(torch.tensor(pillow.noise(1, 23, 58)))
    return _agrees_on(rule, [(torch.ones(2), image, {"mask": mask})], on_tensor=False)


@functools.cache
def applies_alike(random_apply: Any) -> bool:
    step = random_apply([torch.neg], p=0.4)

    def ours(_: Any, value: torch.Tensor) -> torch.Tensor:
        return -value if rules.draws_its_turn(random_apply, 0.4) else value

    return all(_agree(ours, step, torch.ones(1), seed) for seed in range(8))
