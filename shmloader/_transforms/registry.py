"""Finds the rule for a class. Only the libraries' own have one: a subclass may do anything."""

from __future__ import annotations

import sys
from typing import Any

from torchvision import transforms

from . import augmenting, colours, conversions, geometry
from .rules import Rule

_TORCHVISION = geometry.RULES | colours.RULES | conversions.RULES | augmenting.RULES
_BY_MODULE = {"timm.data.auto_augment": augmenting.TIMM_RULES}
_made: dict[type, Rule] = {}


def rule_for(step_class: type) -> Rule | None:
    name, module = step_class.__name__, step_class.__module__
    if package := _package_of(step_class):
        rules = _TORCHVISION
    elif module in _BY_MODULE and getattr(sys.modules.get(module), name, None) is step_class:
        rules = _BY_MODULE[module]
    else:
        return None
    if name not in rules:
        return None
    return _made.setdefault(step_class, rules[name](step_class, package not in (None, transforms)))


def is_container(step_class: type) -> bool:
    return step_class.__name__ in ("Compose", "RandomApply") and bool(_package_of(step_class))


def _package_of(step_class: type) -> Any:
    """`transforms` or `transforms.v2`, if it has this very class."""
    if step_class.__module__.startswith("torchvision."):
        for package in (transforms, vars(transforms).get("v2")):
            if getattr(package, step_class.__name__, None) is step_class:
                return package
    return None
