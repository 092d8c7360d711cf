"""The transforms whose result may be stored: torchvision's and timm's own that draw no number."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from shmloader._base import torch_private
from shmloader._transforms import unfused

_LIBRARIES = ("torchvision.transforms.", "timm.data.transforms")
_FIXED = {"Compose", "ImageClassification", "Resize", "CenterCrop", "Pad", "FiveCrop", "TenCrop"}
_FIXED |= {"Grayscale", "RGB", "ToTensor", "PILToTensor", "ToImage", "ToPureTensor", "ToDtype"}
_FIXED |= {"ConvertImageDtype", "Normalize", "MaybeToTensor", "MaybePILToTensor"}
_MODULE_STATE = frozenset(vars(torch.nn.Module()))


def _is_known(step: Any) -> bool:
    cls = type(step)
    return cls.__name__ in _FIXED and cls.__module__.startswith(_LIBRARIES)


def _steps_of(transforms: Any) -> Iterator[Any]:
    for step in map(unfused, transforms):
        yield step
        if _is_known(step) and type(step).__name__ == "Compose":
            yield from _steps_of(step.transforms)


def _is_fixed(step: Any) -> bool:
    if not _is_known(step):
        return False
    return "forward" not in vars(step) and not any(torch_private.hooks_in(vars(step)))


def _callables(transforms: dict[str, Any]) -> list[Any]:
    """A VisionDataset joins its `transform` and `target_transform` in a StandardTransform."""
    found = []
    for each in transforms.values():
        cls = type(each)
        if (cls.__module__, cls.__name__) == ("torchvision.datasets.vision", "StandardTransform"):
            found += [part for part in (each.transform, each.target_transform) if part is not None]
        else:
            found.append(each)
    return found


def are_fixed(transforms: dict[str, Any]) -> bool:
    return all(map(_is_fixed, _steps_of(_callables(transforms))))


def settings_of(transforms: dict[str, Any]) -> list[str]:
    """Differs once a fixed step has been added, removed or changed. Others count by their class."""
    return [_describe(step) for step in _steps_of(_callables(transforms))]


def _describe(step: Any) -> str:
    name = type(step).__name__
    if name == "Compose" or not _is_fixed(step):
        return name
    values = (value for key, value in vars(step).items() if key not in _MODULE_STATE)
    return repr([name, *(each.tolist() if hasattr(each, "tolist") else each for each in values)])
