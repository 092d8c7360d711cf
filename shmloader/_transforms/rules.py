"""What each of torchvision's steps draws, and what it then does to a draft."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

import torch
from torchvision import transforms, tv_tensors
from torchvision.transforms import InterpolationMode

from . import pillow, settings
from .draft import Draft, Unfused

_EXAMPLE_FILTERS = InterpolationMode.BILINEAR, InterpolationMode.BICUBIC, InterpolationMode.NEAREST
_EXAMPLE_BORDERS = "edge", "reflect", "symmetric"


class Rule:
    """For one class of step, in `transforms` or in `transforms.v2`."""

    gains = False  # Whether it alone makes fusing worth while.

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

    def apply(self, step: Any, read: Any, draft: Draft) -> None:
        raise NotImplementedError


class HorizontalFlip(Edit):
    examples = ({"p": 0.4}, {"p": 1.0})
    edit = "flip_left_right"

    def read(self, step: Any) -> float:
        return settings.chance(step)

    def apply(self, step: Any, read: float, draft: Draft) -> None:
        if draw_against(read) < 0:
            draft.flip(self.edit)


class VerticalFlip(HorizontalFlip):
    edit = "flip_top_bottom"


class _Resizing(Edit):
    gains = True

    def takes_tensors(self, step: Any) -> bool:
        return self.is_v2 and step.antialias is True and self.read_filter(step) != "nearest"

    def read_filter(self, step: Any) -> str:
        return settings.filter_name(step, self._takes_names)

    @functools.cached_property
    def _takes_names(self) -> bool:
        """Newer versions take "bilinear" for InterpolationMode.BILINEAR."""
        return type(self.step_class(1).interpolation) is str

    @staticmethod
    def order(draft: Draft) -> pillow.PassOrder | None:
        if not draft.is_pil:
            return None
        if (order := pillow.pass_order()) is None:
            raise Unfused("the installed Pillow resizes differently")
        return order


class Resize(_Resizing):
    examples = (
        *({"size": 17, "interpolation": mode} for mode in _EXAMPLE_FILTERS),
        {"size": (45, 11)},
        {"size": 30, "max_size": 41},
    )

    def read(self, step: Any) -> tuple[tuple[int, ...], int | None, str]:
        size, longest = settings.whole_numbers("size", step.size, (1, 2), 1), step.max_size
        if longest is not None and (type(longest) is not int or size[1:] or longest <= size[0]):
            raise Unfused("its max_size does not go with its size")
        return size, longest, self.read_filter(step)

    def apply(self, step: Any, read: Any, draft: Draft) -> None:
        size, longest, name = read
        if len(size) == 2:
            height, width = size
        else:
            old_short, old_long = sorted((draft.height, draft.width))
            short, long = size[0], int(size[0] * old_long / old_short)
            if longest is not None and long > longest:
                short, long = int(longest * short / long), longest
            height, width = (long, short) if draft.width <= draft.height else (short, long)
        draft.require_size(height, width)
        draft.resize(height, width, name, self.order(draft))


class RandomResizedCrop(_Resizing):
    examples = (
        *({"size": (16, 19), "interpolation": mode} for mode in _EXAMPLE_FILTERS),
        {"size": 12, "ratio": (0.1, 10.0)},
    )

    def read(self, step: Any) -> tuple[tuple[int, ...], str, tuple[float, float]]:
        return settings.size(step), self.read_filter(step), settings.ratio(step)

    def apply(self, step: Any, read: Any, draft: Draft) -> None:
        (height, width), name, (narrowest, widest) = read
        draft.require_size(height, width)
        order = self.order(draft)
        # If ten draws fail, the crop's side comes from the ratio, and must not round to nothing.
        if draft.width / narrowest <= 0.5 or draft.height * widest <= 0.5:
            raise Unfused("its crop may be empty")
        if self.is_v2:
            box = step.make_params([draft.blank()])
            draft.crop(box["top"], box["left"], box["height"], box["width"])
        else:
            draft.crop(*step.get_params(draft.blank(), step.scale, step.ratio))
        draft.resize(height, width, name, order)


class CenterCrop(Edit):
    examples = ({"size": 10}, {"size": (13, 15)}, {"size": (40, 7)}, {"size": (65, 68)})

    def read(self, step: Any) -> tuple[int, ...]:
        return settings.size(step)

    def apply(self, step: Any, read: Any, draft: Draft) -> None:
        height, width = read
        draft.require_size(height, width)
        rows, columns = max(0, height - draft.height), max(0, width - draft.width)
        if rows or columns:
            draft.require_size(draft.height + rows, draft.width + columns)
            if not draft.is_pil:
                raise Unfused("it pads a tensor")
            sides = columns // 2, rows // 2, (columns + 1) // 2, (rows + 1) // 2
            draft.pad(sides, "constant", (0, 0, 0))
        top, left = round((draft.height - height) / 2), round((draft.width - width) / 2)
        draft.crop(top, left, height, width)


class _Padding(Edit):
    def read_border(self, step: Any) -> tuple[str, tuple[int, ...]]:
        border, fill = settings.border(step), step.fill
        if self.is_v2:  # It reads its own copy, which maps classes of input to fills.
            fills = vars(step).get("_fill")
            if type(fills) is not dict or list(fills) != ["others"]:
                raise Unfused("its fill depends on the input's class")
            fill = fills["others"]
        return border, settings.fill(fill)

    def takes_tensors(self, step: Any) -> bool:
        border, fill = self.read_border(step)
        return self.is_v2 and border == "constant" and len(fill) == 1

    @staticmethod
    def require_room(draft: Draft, sides: Sequence[int], border: str, fill: Sequence[int]) -> None:
        left, top, right, bottom = sides
        draft.require_size(top + draft.height + bottom, left + draft.width + right)
        if len(fill) > draft.form.channels:
            raise Unfused("its fill is a colour, and the image is grey")
        if border in ("reflect", "symmetric") and (
            max(left, right) >= draft.width or max(top, bottom) >= draft.height
        ):
            raise Unfused("it reflects more than once")


class Pad(_Padding):
    examples = (
        {"padding": 2},
        {"padding": (1, 3), "fill": 77},
        *({"padding": (1, 2, 3, 4), "padding_mode": mode} for mode in _EXAMPLE_BORDERS),
    )

    def read(self, step: Any) -> tuple[tuple[int, ...], str, tuple[int, ...]]:
        return settings.sides(step.padding), *self.read_border(step)

    def takes_tensors(self, step: Any) -> bool:
        """With nothing to add, torch keeps the layout that padding otherwise changes."""
        return super().takes_tensors(step) and any(settings.sides(step.padding))

    def apply(self, step: Any, read: Any, draft: Draft) -> None:
        sides, border, fill = read
        self.require_room(draft, sides, border, fill)
        draft.pad(sides, border, (fill * 3)[:3])


class RandomCrop(_Padding):
    examples = (
        {"size": (9, 12)},
        {"size": 18, "padding": (1, 2, 3, 4), "fill": 77},
        {"size": 18, "padding": 3, "padding_mode": "reflect"},
        {"size": (35, 30), "pad_if_needed": True},
    )

    def read(self, step: Any) -> tuple[Any, ...]:
        sides = None if step.padding is None else settings.sides(step.padding)
        if sides and self.is_v2:  # It keeps them in another order.
            left, right, top, bottom = settings.whole_numbers("padding", step.padding, (4,), 0)
            sides = left, top, right, bottom
        return settings.size(step), sides, *self.read_border(step)

    def apply(self, step: Any, read: Any, draft: Draft) -> None:
        (height, width), sides, border, fill = read
        left, top, right, bottom = sides or (0, 0, 0, 0)
        rows = max(0, height - (top + draft.height + bottom))
        columns = max(0, width - (left + draft.width + right))
        if (rows or columns) and not step.pad_if_needed:
            raise Unfused("the image is too small")
        draft.require_size(height, width)
        in_all = left + columns, top + rows, right + columns, bottom + rows
        self.require_room(draft, in_all, border, fill)
        fill = (fill * 3)[:3]

        if self.is_v2:
            drawn = step.make_params([draft.blank()])
            if drawn["needs_pad"]:
                draft.pad(tuple(drawn["padding"]), border, fill)
            if drawn["needs_crop"]:
                draft.crop(drawn["top"], drawn["left"], height, width)
            return
        if sides:
            draft.pad(sides, border, fill)
        if rows or columns:
            draft.pad((columns, rows, columns, rows), border, fill)
        draft.crop(*step.get_params(draft.blank(), step.size))


class ColorJitter(Edit):
    examples = (
        {"brightness": 0.9, "contrast": 0.9, "saturation": 0.9, "hue": 0.5},
        # With these factors many results are nearly whole numbers, so any other rounding shows.
        {"brightness": (0.6, 0.6), "contrast": (1.2, 1.2)},
        {"saturation": (0.6, 0.6)},
        {"hue": (-0.2, -0.1)},
    )
    gains = True
    _EDITS = "brightness", "contrast", "saturation", "hue"

    def takes_tensors(self, step: Any) -> bool:
        return False  # On them it has other arithmetic.

    def read(self, step: Any) -> None:
        for name in self._EDITS:
            bounds = getattr(step, name)
            least, most = (-0.5, 0.5) if name == "hue" else (0, 1e30)
            if bounds is not None and not (
                type(bounds) in (tuple, list)
                and all(type(bound) in (int, float) and least <= bound <= most for bound in bounds)
            ):
                raise Unfused(f"its {name} is no usual range")

    def apply(self, step: Any, read: Any, draft: Draft) -> None:
        if self.is_v2:
            drawn = step.make_params([draft.blank()])
            order, factors = drawn["fn_idx"], [drawn[f"{name}_factor"] for name in self._EDITS]
        else:
            bounds = step.brightness, step.contrast, step.saturation, step.hue
            order, *factors = step.get_params(*bounds)
        for position in order.tolist():
            name, factor = self._EDITS[position], factors[position]
            if factor is not None:
                draft.recolour(name, int(factor * 255) if name == "hue" else factor)


class Conversion(Rule):
    """Acts on each value alone. Its table is checked against it, so it needs no examples."""

    into: type | None = None  # The class of tensor, if it only moves an image into one.
    changes_values = False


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


_RULES: dict[str, type[Rule]] = {
    "RandomHorizontalFlip": HorizontalFlip,
    "RandomVerticalFlip": VerticalFlip,
    "Resize": Resize,
    "RandomResizedCrop": RandomResizedCrop,
    "CenterCrop": CenterCrop,
    "Pad": Pad,
    "RandomCrop": RandomCrop,
    "ColorJitter": ColorJitter,
    "ToTensor": ToTensor,
    "PILToTensor": PILToTensor,
    "ToImage": ToImage,
    "ToPureTensor": Conversion,
    "ConvertImageDtype": ToDtype,
    "ToDtype": ToDtype,
    "Normalize": Normalize,
}
_made: dict[type, Rule] = {}


def rule_for(step_class: type) -> Rule | None:
    """Only for torchvision's own classes: a subclass may do anything."""
    name, package = step_class.__name__, _package_of(step_class)
    if name not in _RULES or package is None:
        return None
    return _made.setdefault(step_class, _RULES[name](step_class, package is not transforms))


def is_container(step_class: type) -> bool:
    return step_class.__name__ in ("Compose", "RandomApply") and bool(_package_of(step_class))


def _package_of(step_class: type) -> Any:
    """`transforms` or `transforms.v2`, if it has this very class."""
    if step_class.__module__.startswith("torchvision."):
        for package in (transforms, vars(transforms).get("v2")):
            if getattr(package, step_class.__name__, None) is step_class:
                return package
    return None
