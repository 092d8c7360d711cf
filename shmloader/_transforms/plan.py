"""Which steps of a transform are fused, and why not the others. Making a plan calls no step."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from shmloader._base import torch_private

from . import conversions, probes, registry, rules, settings
from .draft import Unfused

# An instance with one of these attributes does not behave as its class does.
_METHODS = {"forward", "transform", "get_params", "make_params", "check_inputs"}
_CONVERTED = "its input is no longer an 8-bit image"


@dataclass
class Node:
    """One step. A Compose has no node: its steps take its place."""

    step: Any
    rule: rules.Rule | None = None
    reason: str = ""  # Why it runs as it is.
    settings: Any = None  # What the rule has read from it.
    takes_images: bool = True  # It may be fused for tensors only, or for images only.
    takes_tensors: bool = True
    inner: list[Node] | None = None  # The steps of a RandomApply.


@dataclass
class _Watch:
    """Tells quickly whether any attribute, hook or list of steps has changed."""

    views: list[Iterable[Any]] = field(default_factory=list)
    seen: list[Any] = field(default_factory=list)

    def add(self, step: Any) -> None:
        state = vars(step)
        self.views += [state.values(), *torch_private.hooks_in(state)]
        for value in state.values():
            if type(value) is list:
                self.views.append(value)
            elif type(value) is dict and value:
                self.views.append(value.values())
                self.views += [each for each in value.values() if type(each) is list]

    def start(self) -> None:
        self.views.append([object()])  # It moves if anything before it grows or shrinks.
        self.seen = list(itertools.chain.from_iterable(self.views))

    def is_unchanged(self) -> bool:
        return all(map(operator.is_, itertools.chain.from_iterable(self.views), self.seen))


class Plan:
    def __init__(self, transform: Any) -> None:
        self.transform = transform
        self._watch = _Watch()
        self._with_arrays: list[Node] = []  # Their contents can change in place.
        self.nodes = self._parse(transform)
        self._watch.start()
        steps = [node for _, node in self._walk() if node.inner is None]
        _follow_the_input(steps)
        _drop_runs_without_gain(steps)

    def is_current(self) -> bool:
        if not self._watch.is_unchanged():
            return False
        for node in self._with_arrays:
            assert node.rule is not None
            try:
                if node.rule.read(node.step) != node.settings:
                    return False
            except Unfused:
                return False
        return True

    def lines(self) -> Iterator[str]:
        for depth, node in self._walk():
            verdict = f": as it is ({node.reason})" if node.reason else ": fused"
            yield "    " * depth + type(node.step).__name__ + ("" if node.inner else verdict)

    def _walk(self, nodes: list[Node] | None = None, depth: int = 0) -> Iterator[tuple[int, Node]]:
        for node in nodes or self.nodes:
            yield depth, node
            if node.inner:
                yield from self._walk(node.inner, depth + 1)

    def _parse(self, step: Any) -> list[Node]:
        kind = type(step)
        rule = registry.rule_for(kind)
        is_container = kind is torch.nn.Sequential or registry.is_container(kind)
        if rule is None and not is_container:
            is_subclass = any(
                registry.rule_for(base) or registry.is_container(base) for base in kind.__mro__
            )
            return [Node(step, reason="a subclass may do anything" if is_subclass else "no kernel")]
        self._watch.add(step)
        try:
            if vars(step).keys() & _METHODS or any(torch_private.hooks_in(vars(step))):
                raise Unfused("it has hooks or replaced methods")
            return self._open(step) if rule is None else [self._read(step, rule)]
        except Unfused as reason:
            return [Node(step, rule, str(reason))]

    def _open(self, container: Any) -> list[Node]:
        steps = container if type(container) is torch.nn.Sequential else container.transforms
        if type(steps) is torch.nn.ModuleList:
            self._watch.add(steps)
        elif type(steps) not in (list, tuple, torch.nn.Sequential):
            raise Unfused("its steps are no list")
        nodes = [node for step in steps for node in self._parse(step)]
        if not nodes:
            raise Unfused("it has no steps")
        if type(container).__name__ != "RandomApply":
            return nodes
        chance = settings.chance(container)
        if not probes.applies_alike(container.__class__):
            raise Unfused("the installed torchvision draws differently")
        return [Node(container, settings=chance, inner=nodes)]

    def _read(self, step: Any, rule: rules.Rule) -> Node:
        node = Node(step, rule, settings=rule.read(step))
        if isinstance(rule, rules.Edit):
            node.takes_tensors = rule.takes_tensors(step)
            node.takes_images = probes.is_exact(rule, False)
        elif isinstance(rule, rules.Assist):
            node.takes_tensors = False
        elif any(type(value) in (np.ndarray, torch.Tensor) for value in vars(step).values()):
            self._with_arrays.append(node)
        return node


def _follow_the_input(steps: list[Node]) -> None:
    """Gives a reason to each step whose input, for a PIL image, has no kernel."""
    has_tensor = has_floats = is_converting = False
    for node in steps:
        rule = node.rule
        if node.reason:
            pass
        elif isinstance(rule, rules.Conversion):
            if not is_converting and (has_floats or isinstance(rule, conversions.Normalize)):
                node.reason = _CONVERTED
        elif has_floats:
            node.reason = _CONVERTED
        elif has_tensor and not node.takes_tensors:
            node.reason = "no kernel for it on tensors"
        elif not has_tensor and not node.takes_images:
            node.reason = "the installed Pillow or torchvision gives other results"
        is_converting = isinstance(rule, rules.Conversion) and not node.reason
        if type(node.step).__name__ == "ToPILImage":
            has_tensor = has_floats = False
        for known in map(registry.rule_for, type(node.step).__mro__):
            if isinstance(known, rules.Conversion):
                has_tensor, has_floats = True, has_floats or known.changes_values


def _drop_runs_without_gain(steps: list[Node]) -> None:
    for has_reason, group in itertools.groupby(steps, lambda node: bool(node.reason)):
        run = list(group)
        if not has_reason and not any(node.rule and node.rule.gains for node in run):
            for node in run:
                node.reason = "no faster unless next to a resize, ColorJitter or ToTensor"
