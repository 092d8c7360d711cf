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
    gains = changes_values = True


class ToDtype(Conversion):
    gains = changes_values = True

    def read(self, step: Any) -> None:
        if type(step.dtype) is not torch.dtype:
            raise Unfused("its dtype depends on the input's class")


class Normalize(Conversion):
    changes_values = True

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
