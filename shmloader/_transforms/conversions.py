"""torchvision's steps that make a tensor, or change each of its values alone."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torchvision import tv_tensors

from . import settings
from .draft import Unfused
from .rules import Conversion, Rule


class PILToTensor(Conversion):
    into = torch.Tensor


class ToImage(Conversion):
    into = tv_tensors.Image


class ToTensor(Conversion):
    gains = makes_floats = True


class ToDtype(Conversion):
    gains = makes_floats = True

    def read(self, step: Any) -> None:
        if type(step.dtype) not in (torch.dtype, dict):
            raise Unfused("its dtype is no dtype and no plain dict")


class Normalize(Conversion):
    makes_floats = True

    def read(self, step: Any) -> Hashable:
        return settings.per_channel("mean", step.mean), settings.per_channel("std", step.std)


RULES: dict[str, type[Rule]] = {
    "ToTensor": ToTensor,
    "PILToTensor": PILToTensor,
    "ToImage": ToImage,
    "ToPureTensor": Conversion,
    "ConvertImageDtype": ToDtype,
    "ToDtype": ToDtype,
    "Normalize": Normalize,
}
