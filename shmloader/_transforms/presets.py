"""What `weights.transforms()` gives for images: a resize, a crop and conversions in one step."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torchvision import transforms

from . import geometry, settings, tables
from .draft import Draft, Unfused
from .rules import Edit, Rule

_RESIZE = geometry.Resize(transforms.Resize, False)
_CROP = geometry.CenterCrop(transforms.CenterCrop, False)


class Detection(Edit):
    examples: ClassVar[Any] = ({},)
    gains = makes_floats = True

    def read(self, step: Any) -> tuple[list[tuple[Edit, Any, Any]], tables.Tables]:
        converting = [transforms.PILToTensor(), transforms.ConvertImageDtype(torch.float)]
        edits = [(rule, part, rule.read(part)) for rule, part in self.edits(step)]
        return edits, tables.Tables([*converting, *self.normalising(step)])

    def edits(self, step: Any) -> list[tuple[Edit, Any]]:
        return []

    def normalising(self, step: Any) -> list[Any]:
        return []

    def apply(self, step: Any, read: Any, draft: Draft) -> torch.Tensor:
        edits, made = read
        draft = draft.copy()  # A later part may still refuse.
        for rule, part, its_settings in edits:
            rule.apply(part, its_settings, draft)
        table = made.get(draft.form)
        if table is None or min(draft.height, draft.width) == 1:
            raise Unfused("no kernel for this input")
        return draft.look_up(table)


class Segmentation(Detection):
    examples: ClassVar[Any] = ({"resize_size": 17}, {"resize_size": None})

    def edits(self, step: Any) -> list[tuple[Edit, Any]]:
        if step.resize_size is None and type(self) is Segmentation:
            return []
        if type(step.resize_size) is not list:
            raise Unfused("its resize_size is no list")
        resize = transforms.Resize(settings.whole_numbers("size", step.resize_size, (1, 2), 1))
        resize.interpolation, resize.antialias = step.interpolation, step.antialias
        return [(_RESIZE, resize)]

    def normalising(self, step: Any) -> list[Any]:
        if type(step.mean) is not list or type(step.std) is not list:
            raise Unfused("its mean or its std is no list")
        mean, std = settings.per_channel("mean", step.mean), settings.per_channel("std", step.std)
        return [transforms.Normalize(mean, std)]


class Classification(Segmentation):
    examples = ({"resize_size": 17, "crop_size": 14}, {"resize_size": 12, "crop_size": 15})

    def edits(self, step: Any) -> list[tuple[Edit, Any]]:
        crop = transforms.CenterCrop(settings.whole_numbers("size", step.crop_size, (1, 2), 1))
        return [*super().edits(step), (_CROP, crop)]


RULES: dict[str, type[Rule]] = {
    "ImageClassification": Classification,
    "SemanticSegmentation": Segmentation,
    "ObjectDetection": Detection,
}
