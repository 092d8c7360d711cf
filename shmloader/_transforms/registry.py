"""Finds the rule for a class. Only the libraries' own have one: a subclass may do anything."""

from __future__ import annotations

import sys
from typing import Any

from torchvision import transforms

from . import augmenting, colours, conversions, geometry, presets, timm_steps
from .rules import Rule

_TORCHVISION = geometry.RULES | colours.RULES | conversions.RULES | augmenting.RULES
_BY_MODULE = {
    "torchvision.transforms._presets": presets.RULES,
    "timm.data.transforms": timm_steps.RULES,
    "timm.data.auto_augment": augmenting.TIMM_RULES,
}
METHODS = "__call__", "forward", "transform", "get_params", "make_params", "check_inputs"
_made: dict[type, Rule] = {}


def rule_for(step_class: type) -> Rule | None:
    if step_class in _made:
        return _made[step_class]
    name, module = step_class.__name__, _module_of(step_class)
    if _package_of(step_class):
        rules = _TORCHVISION
    elif module in _BY_MODULE and getattr(sys.modules.get(module), name, None) is step_class:
        rules = _BY_MODULE[module]
    else:
        return None
    if name not in rules:
        return None
    return _made.setdefault(step_class, rules[name](step_class, is_v2(step_class)))


def is_container(step_class: type) -> bool:
    return step_class.__name__ in ("Compose", "RandomApply") and bool(_package_of(step_class))


def is_v2(step_class: type) -> bool:
    return _package_of(step_class) not in (None, transforms)


def has_own_methods(step_class: type) -> bool:
    """False if a program has put code of its own in the place of one."""
    for name in METHODS:
        method = getattr(step_class, name, None)
        home = getattr(method, "__globals__", {}).get("__name__", "")
        if home.startswith("shmloader."):
            home = getattr(method.__wrapped__, "__globals__", {}).get("__name__", "")  # type: ignore[union-attr]
        if method is not None and home.partition(".")[0] not in ("torch", "torchvision", "timm"):
            return False
    return True


def _module_of(step_class: type) -> str:
    """A class may have None there, or a descriptor for its instances."""
    return module if isinstance(module := getattr(step_class, "__module__", ""), str) else ""


def _package_of(step_class: type) -> Any:
    """`transforms` or `transforms.v2`, if it has this very class."""
    if _module_of(step_class).startswith("torchvision."):
        for package in (transforms, vars(transforms).get("v2")):
            if getattr(package, step_class.__name__, None) is step_class:
                return package
    return None
