"""A v2 sample: one image, and the masks, boxes, key points and labels that go with it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torchvision import tv_tensors

from shmloader._base import torch_private

# Key points came with torchvision 0.23.
ANNOTATIONS = frozenset(
    getattr(tv_tensors, name, tv_tensors.Mask) for name in ("Mask", "BoundingBoxes", "KeyPoints")
)
_CONTAINERS = tuple, list, dict


def place_of_image(leaves: list[Any]) -> int | None:
    """None unless v2's steps take exactly one leaf for an image, and know all other tensors."""
    images, plain = [], []
    for at, leaf in enumerate(leaves):
        if type(leaf) is torch.Tensor:
            plain.append(at)
        elif type(leaf) is tv_tensors.Image or isinstance(leaf, Image.Image):
            images.append(at)
        elif isinstance(leaf, torch.Tensor) and type(leaf) not in ANNOTATIONS:
            return None
    found = images or plain[:1]  # Beside an image, a plain tensor is a label.
    return found[0] if len(found) == 1 else None


class Sample:
    def __init__(self, whole: Any, leaves: list[Any], spec: Any, at: int) -> None:
        self._whole = whole  # None once a step has acted on it.
        self._leaves, self._spec, self._at = leaves, spec, at
        self.image = leaves[at]

    @staticmethod
    def of(value: Any) -> Sample | None:
        if not isinstance(value, _CONTAINERS):
            return None
        leaves, spec = torch_private.tree_flatten(value)
        at = place_of_image(leaves)
        return None if at is None else Sample(value, leaves, spec, at)

    def draw(self, step: Any, blank: torch.Tensor) -> Any:
        """Draws the step's parameters, and has it transform all but the image with them."""
        leaves = self._leaves
        inputs = [
            blank if at == self._at else leaf
            for at, leaf in enumerate(leaves)
            if at == self._at or type(leaf) in ANNOTATIONS
        ]
        drawn = step.make_params(inputs)
        self._leaves = [step.transform(x, drawn) if type(x) in ANNOTATIONS else x for x in leaves]
        self._whole = None
        return drawn

    def has_only_labels(self) -> bool:
        """Such as numbers and names, which every step passes on."""
        others = (leaf for at, leaf in enumerate(self._leaves) if at != self._at)
        return all(type(leaf) in (int, float, str) for leaf in others)

    def after(self, steps: Callable[[Any], Any], image: Any) -> Sample | None:
        """What steps make of it with this image. None if they move the image or add another."""
        done = Sample.of(steps(self._with(image)))
        if done is None or (done._spec, done._at) != (self._spec, self._at):
            return None
        done._whole = None
        return done

    def around(self, image: Any) -> Any:
        """Steps that did nothing give back the very container."""
        return self._with(image) if self._whole is None or image is not self.image else self._whole

    def _with(self, image: Any) -> Any:
        leaves = self._leaves.copy()
        leaves[self._at] = image
        return torch_private.tree_unflatten(leaves, self._spec)
