"""Steps whose time is in affine warps and sharpness."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from PIL import Image
from torchvision.transforms import InterpolationMode

from .draft import Unfused
from .rules import Assist, Rule

_PILLOW_FILTERS = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC
_FILTERS = InterpolationMode.BILINEAR, InterpolationMode.BICUBIC, "bilinear", "bicubic"
_NO_GAIN = "it has no bilinear or bicubic warp"


class Policy(Assist):
    """RandAugment and its kin. Sharpness is among their operations, whatever the interpolation."""

    def read(self, step: Any) -> None:
        if any(map(callable, vars(step).values())):
            raise Unfused("it has replaced methods")
        _require_common_fill(step)

    def require_unchanged(self, step: Any) -> None:
        _require_common_fill(step)  # A plan does not watch the keys of a dict.


class Warp(Policy):
    def read(self, step: Any) -> None:
        super().read(step)
        if step.interpolation not in (*_FILTERS, *_PILLOW_FILTERS):
            raise Unfused(_NO_GAIN)


def _require_common_fill(step: Any) -> None:
    """v2 looks a fill up by the exact class of the image, which an assisted image does not have."""
    for key in vars(step).get("_fill", ()):
        if isinstance(key, type) and issubclass(key, Image.Image):
            raise Unfused("it has a fill for one class of PIL image")


class TimmRandAugment(Assist):
    def read(self, step: Any) -> None:
        if not any(map(_has_kernel, self._own_ops(step))):
            raise Unfused(f"{_NO_GAIN}, and no sharpness")

    def require_unchanged(self, step: Any) -> None:
        self._own_ops(step)  # A plan does not watch the ops' attributes.

    def ops(self, step: Any) -> Sequence[Any]:
        return _listed(step.ops)

    def _own_ops(self, step: Any) -> Sequence[Any]:
        timm = vars(sys.modules[self.step_class.__module__])
        ops = self.ops(step)
        for op in ops:
            if type(op) is not timm["AugmentOp"]:
                raise Unfused("one of its ops is not timm's")
            if getattr(op.aug_fn, "__globals__", None) is not timm:
                raise Unfused("one of its ops has a function that is not timm's")
        return ops


class TimmAutoAugment(TimmRandAugment):
    def ops(self, step: Any) -> Sequence[Any]:
        return [op for ops in _listed(step.policy) for op in _listed(ops)]


def _listed(ops: Sequence[Any]) -> Sequence[Any]:
    if type(ops) not in (list, tuple):
        raise Unfused("its ops are no list")
    return ops


def _has_kernel(op: Any) -> bool:
    name = op.aug_fn.__name__
    if name.startswith(("rotate", "shear", "translate")):
        return bool(op.kwargs.get("resample") != Image.Resampling.NEAREST)
    return bool(name == "sharpness")


RULES: dict[str, type[Rule]] = {
    "AutoAugment": Policy,
    "RandAugment": Policy,
    "TrivialAugmentWide": Policy,
    "RandomAffine": Warp,
    "RandomRotation": Warp,
}
TIMM_RULES: dict[str, type[Rule]] = {
    "AutoAugment": TimmAutoAugment,
    "RandAugment": TimmRandAugment,
}
