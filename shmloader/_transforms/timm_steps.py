"""timm's crops, resizes and conversions. They draw from Python's generator."""

from __future__ import annotations

from typing import Any

from torchvision.transforms import InterpolationMode

from . import conversions, geometry, settings
from .draft import Draft, Unfused
from .rules import Conversion, Edit, Rule


class _Resizing(Edit):
    gains = draws_in_python = True

    def read_filters(self, step: Any) -> str | list[str]:
        if "random" not in step.get_params.__code__.co_names:
            raise Unfused("the installed timm draws differently")
        modes = step.interpolation
        if type(modes) is InterpolationMode:
            return settings.name_of_filter(modes)
        if type(modes) not in (tuple, list) or not modes:
            raise Unfused("its interpolation is unusual")
        return [settings.name_of_filter(mode) for mode in modes]

    @staticmethod
    def draw_filter(step: Any, names: str | list[str]) -> str:
        generator = step.get_params.__globals__["random"]  # A twin has another.
        return names if isinstance(names, str) else str(generator.choice(names))


class RandomResizedCrop(_Resizing):
    examples = (
        {"size": (16, 19), "interpolation": "random"},
        {"size": 12, "ratio": (0.1, 10.0), "interpolation": "bicubic"},
    )

    def read(self, step: Any) -> tuple[Any, ...]:
        return settings.size(step), self.read_filters(step), settings.ratio(step)

    def apply(self, step: Any, read: Any, draft: Draft) -> None:
        (height, width), names, ratio = read
        draft.require_size(height, width)
        order = geometry.order_of_passes(draft)
        geometry.require_crop(draft, *ratio)
        draft.crop(*step.get_params(draft.blank(), step.scale, step.ratio))
        draft.resize(height, width, self.draw_filter(step, names), order)


class ResizeKeepRatio(_Resizing):
    examples = ({"size": 17, "interpolation": "random"}, {"size": (20, 31), "longest": 1.0})

    def read(self, step: Any) -> tuple[Any, ...]:
        chances = step.random_scale_prob, step.random_aspect_prob
        if any(type(chance) not in (int, float) or chance for chance in chances):
            raise Unfused("its size is random")  # Whether it is too small would show too late.
        return settings.size(step), self.read_filters(step)

    def apply(self, step: Any, read: Any, draft: Draft) -> None:
        size, names = read
        height, width = step.get_params(draft.blank(), size, step.longest)
        draft.require_size(height, width)
        order = geometry.order_of_passes(draft)
        draft.resize(height, width, self.draw_filter(step, names), order)


class CenterCropOrPad(Edit):
    examples = ({"size": (13, 15)}, {"size": (40, 7), "fill": 77}, {"size": (65, 68)})

    def read(self, step: Any) -> tuple[Any, ...]:
        return settings.size(step), settings.border(step), settings.fill(step.fill)

    def apply(self, step: Any, read: Any, draft: Draft) -> None:
        geometry.crop_centre(step, draft, *read)


RULES: dict[str, type[Rule]] = {
    "RandomResizedCropAndInterpolation": RandomResizedCrop,
    "ResizeKeepRatio": ResizeKeepRatio,
    "CenterCropOrPad": CenterCropOrPad,
    "MaybeToTensor": conversions.ToTensor,
    "MaybePILToTensor": Conversion,
}
