"""torchvision's flips, resizes, crops and pads."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torchvision.transforms import InterpolationMode

from . import pillow, samples, settings
from .draft import Draft, Unfused
from .rules import Edit, Rule, draw_against

_EXAMPLE_FILTERS = InterpolationMode.BILINEAR, InterpolationMode.BICUBIC, InterpolationMode.NEAREST
_EXAMPLE_BORDERS = "edge", "reflect", "symmetric"


def order_of_passes(draft: Draft) -> pillow.PassOrder | None:
    if not draft.is_pil:
        return None
    if (order := pillow.pass_order()) is None:
        raise Unfused("the installed Pillow resizes differently")
    return order


def require_crop(draft: Draft, narrowest: float, widest: float) -> None:
    """If ten draws fail, the crop's side comes from the ratio, and must not round to nothing."""
    if draft.width / narrowest <= 0.5 or draft.height * widest <= 0.5:
        raise Unfused("its crop may be empty")


def crop_centre(
    step: Any, draft: Draft, size: Sequence[int], border: str, fill: tuple[int, ...]
) -> None:
    """An image that is too small is padded first."""
    height, width = size
    draft.require_size(height, width)
    rows, columns = max(0, height - draft.height), max(0, width - draft.width)
    sides = columns // 2, rows // 2, (columns + 1) // 2, (rows + 1) // 2
    if any(sides):
        _Padding.require_room(draft, sides, border, fill)
        if not draft.is_pil:
            raise Unfused("it pads a tensor")
    draft.draw(step)
    if any(sides):
        draft.pad(sides, border, (fill * 3)[:3])
    draft.crop(round((draft.height - height) / 2), round((draft.width - width) / 2), height, width)


class HorizontalFlip(Edit):
    examples = ({"p": 0.4}, {"p": 1.0})
    edit = "flip_left_right"

    def read(self, step: Any) -> float:
        return settings.chance(step)

    def apply(self, step: Any, read: float, draft: Draft) -> None:
        if draw_against(read) < 0:
            draft.draw(step)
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
        order = order_of_passes(draft)
        draft.draw(step)
        draft.resize(height, width, name, order)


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
        order = order_of_passes(draft)
        require_crop(draft, narrowest, widest)
        if self.is_v2:
            box = draft.draw(step)
            draft.crop(box["top"], box["left"], box["height"], box["width"])
        else:
            draft.crop(*step.get_params(draft.blank(), step.scale, step.ratio))
        draft.resize(height, width, name, order)


class CenterCrop(Edit):
    examples = ({"size": 10}, {"size": (13, 15)}, {"size": (40, 7)}, {"size": (65, 68)})

    def read(self, step: Any) -> tuple[int, ...]:
        return settings.size(step)

    def apply(self, step: Any, read: Any, draft: Draft) -> None:
        crop_centre(step, draft, read, "constant", (0,))


class _Padding(Edit):
    def read_border(self, step: Any) -> tuple[str, tuple[int, ...]]:
        border, fill = settings.border(step), step.fill
        if self.is_v2:  # It reads its own copy, which maps classes of input to fills.
            fills = vars(step).get("_fill")
            if type(fills) is not dict or fills.keys() - samples.ANNOTATIONS != {"others"}:
                raise Unfused("its fill depends on the image's class")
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
        draft.draw(step)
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
            drawn = draft.draw(step)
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


RULES: dict[str, type[Rule]] = {
    "RandomHorizontalFlip": HorizontalFlip,
    "RandomVerticalFlip": VerticalFlip,
    "Resize": Resize,
    "RandomResizedCrop": RandomResizedCrop,
    "CenterCrop": CenterCrop,
    "Pad": Pad,
    "RandomCrop": RandomCrop,
}
