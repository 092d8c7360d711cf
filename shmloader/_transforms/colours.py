"""torchvision's steps that change colours."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch

from shmloader._base import native

from . import settings
from .draft import Draft, Unfused
from .rules import Edit, Rule, draw_against

_ADJUSTMENTS = "brightness", "contrast", "saturation", "hue"
_RAMP = np.arange(256, dtype=np.uint8).repeat(3).reshape(1, 256, 3)


@functools.cache
def _torch_has_fma() -> bool | None:
    """Whether `add_(plane, alpha=)` rounds once, or None if that differs from loop to loop."""
    # The square of this is 1 + 2**-11 + 2**-24, whose last term is lost if it is rounded.
    number = 1 + 2**-12
    once = []
    for height, width in ((2, 2), (3, 21)):  # No vectors; and vectors with the longest remainder.
        planes = torch.empty((3, height, width), dtype=torch.float32)
        pixels = torch.empty((height, width, 3), dtype=torch.float32).permute(2, 0, 1)
        for sums in (planes, pixels, planes[:1]):
            plane = sums.new_full((1, height, width), number)
            sums.fill_(-1 - 2**-11).add_(plane, alpha=number)
            once.append(sums.numpy().ravel() != 0)
    everywhere = np.concatenate(once)
    return bool(everywhere[0]) if everywhere.all() == everywhere.any() else None


def _require_known_arithmetic(draft: Draft) -> None:
    if not draft.is_pil and (
        torch.get_default_dtype() is not torch.float32 or _torch_has_fma() is None
    ):
        raise Unfused("no kernel for torch's arithmetic")


def _require_usual_ranges(step: Any) -> None:
    for name in _ADJUSTMENTS:
        bounds = getattr(step, name)
        least, most = (-0.5, 0.5) if name == "hue" else (0, 1e30)
        if bounds is not None and not (
            type(bounds) in (tuple, list)
            and all(type(bound) in (int, float) and least <= bound <= most for bound in bounds)
        ):
            raise Unfused(f"its {name} is no usual range")


def _adjust(draft: Draft, name: str, factor: float | None) -> None:
    if factor is None:
        return
    if draft.is_pil or name == "brightness":
        draft.recolour(name, int(factor * 255) if name == "hue" else factor)
    elif name == "hue":
        draft.retouch(("tensor_hue", factor), makes_planar=True)
    elif name == "saturation":
        draft.retouch(("tensor_saturation", factor, _torch_has_fma()))
    else:
        _adjust_tensor_contrast(draft, factor)


def _adjust_tensor_contrast(draft: Draft, factor: float) -> None:
    # The order of a float sum shows in the mean, so torch takes it, of a plane laid out as its own.
    greys = draft.preview(("tensor_saturation", 0.0, _torch_has_fma()))
    plane = torch.from_numpy(greys[None, :, :, 0].astype(np.float32, order="C"))
    mean = plane.mean((0, 1, 2), keepdim=True).item()
    # Even with FMA, torch rounds twice in parts of the loop that adds the mean. That seldom shows.
    once, twice = (("tensor_contrast", factor, mean, fma) for fma in (True, False))
    if native.render_bytes(_RAMP, [once], 1, 256) == native.render_bytes(_RAMP, [twice], 1, 256):
        draft.retouch(twice)
    else:
        from torchvision.transforms.v2.functional import adjust_contrast

        draft.restart_from(adjust_contrast(draft.image(), factor))


class ColorJitter(Edit):
    examples = (
        {"brightness": 0.9, "contrast": 0.9, "saturation": 0.9, "hue": 0.5},
        # With these factors many results are nearly whole numbers, so any other rounding shows.
        {"brightness": (0.6, 0.6), "contrast": (1.2, 1.2)},
        {"saturation": (0.6, 0.6)},
        {"hue": (-0.2, -0.1)},
    )
    gains = True

    def read(self, step: Any) -> None:
        _require_usual_ranges(step)

    def apply(self, step: Any, read: Any, draft: Draft) -> None:
        _require_known_arithmetic(draft)
        if self.is_v2:
            drawn = draft.draw(step)
            order, factors = drawn["fn_idx"], [drawn[f"{name}_factor"] for name in _ADJUSTMENTS]
        else:
            bounds = step.brightness, step.contrast, step.saturation, step.hue
            order, *factors = step.get_params(*bounds)
        for position in order.tolist():
            _adjust(draft, _ADJUSTMENTS[position], factors[position])


class PhotometricDistort(Edit):
    # With the probes' seeds, one image is permuted while its channels are still last.
    examples = ({"brightness": (0.6, 0.6), "saturation": (0.6, 0.6)},)
    gains = True

    def read(self, step: Any) -> None:
        _require_usual_ranges(step)
        settings.chance(step)

    def apply(self, step: Any, read: Any, draft: Draft) -> None:
        _require_known_arithmetic(draft)
        drawn = draft.draw(step)
        order = ["brightness", "saturation", "hue"]
        order.insert(1 if drawn["contrast_before"] else 3, "contrast")
        for name in order:
            _adjust(draft, name, drawn[f"{name}_factor"])
        if (permutation := drawn["channel_permutation"]) is not None:
            channels = permutation.tolist() if draft.form.channels == 3 else (0, 0, 0)
            draft.retouch(("channels", *channels), keeps_info=False, makes_planar=True)


class Grayscale(Edit):
    examples = ({"p": 0.6},)

    def takes_tensors(self, step: Any) -> bool:
        return False  # The result's three channels share one plane, which a draft cannot follow.

    def read(self, step: Any) -> float:
        return settings.chance(step)

    def apply(self, step: Any, read: float, draft: Draft) -> None:
        if draw_against(read) < 0:
            draft.draw(step)
            draft.retouch(("saturation", 0.0), keeps_info=draft.form.channels == 1)


class Solarize(Edit):
    examples = ({"threshold": 100, "p": 0.6}, {"threshold": 200.5, "p": 1.0})

    def read(self, step: Any) -> tuple[float, int]:
        """Its chance, and the least value that it inverts."""
        threshold = step.threshold
        if type(threshold) not in (int, float) or not 0 <= threshold <= 255:
            raise Unfused("its threshold is no number from 0 to 255")
        least = math.ceil(threshold)
        if math.ceil(np.float32(threshold)) != least:
            raise Unfused("its threshold rounds to a whole number")
        return settings.chance(step), least

    def apply(self, step: Any, read: tuple[float, int], draft: Draft) -> None:
        chance, least = read
        if not draft.is_pil and torch.get_default_dtype() is not torch.float32:
            raise Unfused("torch rounds the threshold to its default dtype")
        # v1 compares its draw as a Python float, so its chance is not rounded.
        if draw_against(chance) < 0 if self.is_v2 else torch.rand(1).item() < chance:
            draft.draw(step)
            draft.retouch(("solarize", least))


RULES: dict[str, type[Rule]] = {
    "ColorJitter": ColorJitter,
    "RandomGrayscale": Grayscale,
    "RandomPhotometricDistort": PhotometricDistort,
    "RandomSolarize": Solarize,
}
