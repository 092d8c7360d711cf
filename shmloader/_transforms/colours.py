"""torchvision's steps that change colours."""

from __future__ import annotations

from typing import Any

from .draft import Draft, Unfused
from .rules import Edit, Rule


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
            drawn = draft.draw(step)
            order, factors = drawn["fn_idx"], [drawn[f"{name}_factor"] for name in self._EDITS]
        else:
            bounds = step.brightness, step.contrast, step.saturation, step.hue
            order, *factors = step.get_params(*bounds)
        for position in order.tolist():
            name, factor = self._EDITS[position], factors[position]
            if factor is not None:
                draft.recolour(name, int(factor * 255) if name == "hue" else factor)


RULES: dict[str, type[Rule]] = {
    "ColorJitter": ColorJitter,
}
