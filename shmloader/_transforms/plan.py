"""Which steps of a transform are fused, and why not the others. Making a plan calls no step."""

from __future__ import annotations

import itertools
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from shmloader._base import torch_private

from . import conversions, pillow, probes, registry, rules, settings
from .draft import Unfused

_CONVERTED = "its input is no longer an 8-bit image"
DIFFERS = "the installed Pillow or torchvision gives other results"

# Where a step is: its list and its place there, then those of the containers around it.
_Path = tuple[tuple[Iterable[Any], int], ...]


@dataclass(slots=True)
class Node:
    """One step. A Compose that is given one input has no node: its steps take its place."""

    step: Any
    call: Callable[..., Any]
    path: _Path
    rule: rules.Rule | None = None
    reason: str = ""  # Why it always runs as it is.
    settings: Any = None  # What the rule has read from it, or a RandomApply's chance.
    takes_tensors: bool = True  # It may be fused for images only.
    inner: list[Node] | None = None  # The steps of a container.
    row: int = 0  # Its place among the steps that are no containers.
    calls: int = 0
    refusals: int = 0  # Calls for which it ran as it is, and the latest reason.
    refusal: str = ""

    def note_call(self, refusal: str) -> None:
        self.calls += 1
        if refusal:
            self.refusals, self.refusal = self.refusals + 1, refusal

    def verdict(self) -> str:
        if self.reason or 0 < self.refusals == self.calls:
            return f"as it is ({self.reason or self.refusal})"
        if self.refusals:
            return f"as it is for {self.refusals} of {self.calls} samples ({self.refusal})"
        return "fused"

    def run_rest(self, value: Any, spreads: bool) -> Any:
        """The later steps as they are now, since this one has changed some."""
        for steps, place in self.path:
            for step in itertools.islice(steps, place + 1, None):
                value = step(*value) if spreads else step(value)
        return value


@dataclass
class _Watch:
    """Tells quickly whether any attribute, hook or list of steps has changed."""

    views: list[Iterable[Any]] = field(default_factory=list)
    seen: list[Any] = field(default_factory=list)

    def add(self, step: Any) -> None:
        state = vars(step)
        self.views += [state.values(), vars(type(step)).values(), *torch_private.hooks_in(state)]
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
    """`spreads` is for a call with several inputs. Without `fuses`, steps are only timed.

    A worker makes plans unasked, and gives the transform's `original` call, which it has wrapped.
    """

    def __init__(
        self,
        transform: Any,
        spreads: bool = False,
        fuses: bool = True,
        original: Callable[..., Any] | None = None,
    ) -> None:
        self.transform, self.spreads, self.fuses = transform, spreads, fuses
        self.is_unasked = original is not None
        self._watch = _Watch()
        self._with_arrays: list[Node] = []  # Their contents can change in place.
        self.nodes = self._parse(transform, ())
        self._watch.start()
        steps = [node for _, node in self._walk() if node.inner is None]
        # Whether the transform must be called itself, as when it has hooks.
        self.is_closed = steps[0].step is transform and bool(steps[0].reason)
        if original and steps[0].step is transform:
            steps[0].call = original
        for row, node in enumerate(steps):
            node.row = row
            if not (fuses or node.reason):
                node.reason = "it has not yet taken long"
        self.names = tuple(_name_of(node.step) for node in steps)
        self.sizes = tuple(_size_of(node) for node in steps)
        # A worker has the time for a probe only once it knows that a step needs it.
        _follow_the_input(steps, probes_now=not self.is_unasked)
        _drop_runs_without_gain(steps)

    def is_current_for(self, transform: Any) -> bool:
        planned = self.transform
        is_same = type(planned) is type(transform) and vars(planned) is vars(transform)
        return is_same and self.is_current()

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
            verdict = "" if node.inner else f": {node.verdict()}"
            yield "    " * depth + _name_of(node.step) + verdict

    def _walk(self, nodes: list[Node] | None = None, depth: int = 0) -> Iterator[tuple[int, Node]]:
        for node in nodes or self.nodes:
            yield depth, node
            if node.inner:
                yield from self._walk(node.inner, depth + 1)

    def _parse(self, step: Any, path: _Path) -> list[Node]:
        kind = type(step)
        node = Node(step, step, path, rule := registry.rule_for(kind))
        is_container = kind is torch.nn.Sequential or registry.is_container(kind)
        if rule is None and not is_container:
            is_subclass = any(
                registry.rule_for(base) or registry.is_container(base) for base in kind.__mro__
            )
            node.reason = "a subclass may do anything" if is_subclass else "no kernel"
            return [node]
        self._watch.add(step)
        try:
            is_replaced = vars(step).keys() & registry.METHODS or not registry.has_own_methods(kind)
            if is_replaced or any(torch_private.hooks_in(vars(step))):
                raise Unfused("it has hooks or replaced methods")
            if self.spreads and not registry.is_v2(kind):
                raise Unfused("it takes one input")
            return self._open(node) if rule is None else [self._read(node, rule)]
        except Unfused as reason:
            node.reason = str(reason)
        except AttributeError:  # It is of another version, or was pickled by one.
            node.reason = "it lacks an attribute that we read"
        return [node]

    def _open(self, node: Node) -> list[Node]:
        container, kind = node.step, type(node.step)
        steps = container if kind is torch.nn.Sequential else container.transforms
        if type(steps) in (torch.nn.ModuleList, torch.nn.Sequential):
            self._watch.add(steps)
        elif type(steps) not in (list, tuple):
            raise Unfused("its steps are no list")
        nodes = [
            each
            for place, step in enumerate(steps)
            for each in self._parse(step, ((steps, place), *node.path))
        ]
        if not nodes:
            raise Unfused("it has no steps")
        if kind.__name__ == "RandomApply":
            node.settings = settings.chance(container)
            if not probes.applies_alike(container.__class__):
                raise Unfused("the installed torchvision draws differently")
        elif not (self.spreads and node.path):
            return nodes
        node.inner = nodes
        return [node]

    def _read(self, node: Node, rule: rules.Rule) -> Node:
        if self.is_unasked and not isinstance(rule, rules.Conversion) and pillow.is_patched():
            raise Unfused("Pillow has replaced methods")  # They may draw, or count their calls.
        node.settings = rule.read(node.step)
        if isinstance(rule, rules.Edit):
            node.takes_tensors = rule.takes_tensors(node.step)
        elif isinstance(rule, rules.Assist):
            node.takes_tensors = False
        elif any(type(value) in (np.ndarray, torch.Tensor) for value in vars(node.step).values()):
            self._with_arrays.append(node)
        return node


def _name_of(step: Any) -> str:
    return step.__name__ if type(step) is types.FunctionType else type(step).__name__


def _size_of(node: Node) -> str:
    size = vars(node.step).get("size") if node.rule else None
    return repr(size) if type(size) in (int, tuple, list) else ""


def _follow_the_input(steps: list[Node], probes_now: bool) -> None:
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
        elif probes_now and not has_tensor and isinstance(rule, rules.Edit):
            node.reason = "" if probes.is_exact(rule, probes.RGB) else DIFFERS
        is_converting = isinstance(rule, rules.Conversion) and not node.reason
        if type(node.step).__name__ == "ToPILImage":
            has_tensor = has_floats = False
        for known in map(registry.rule_for, type(node.step).__mro__):
            if known and (known.makes_floats or isinstance(known, rules.Conversion)):
                has_tensor, has_floats = True, has_floats or known.makes_floats


def _drop_runs_without_gain(steps: list[Node]) -> None:
    for has_reason, group in itertools.groupby(steps, lambda node: bool(node.reason)):
        run = list(group)
        if not has_reason and not any(node.rule and node.rule.gains for node in run):
            for node in run:
                node.reason = "no faster unless next to a step that gains"
