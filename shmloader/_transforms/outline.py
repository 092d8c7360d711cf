"""Which steps would be fused for a PIL image, and why not the others. No step is called."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import containers, probes, rules
from .draft import Unfused


class Line(NamedTuple):
    depth: int
    name: str
    verdict: str = ""
    gains: bool = False

    def __str__(self) -> str:
        return "    " * self.depth + self.name + (f": {self.verdict}" if self.verdict else "")


class _Input(enum.Enum):
    IMAGE = enum.auto()  # Or whatever a step that we do not know has made of it.
    BYTE_TENSOR = enum.auto()
    CONVERTING = enum.auto()  # Within a run of conversions.
    CONVERTED = enum.auto()


def outline(transform: Any, probing: bool) -> list[Line]:
    lines, given = [], _Input.IMAGE
    for depth, step, is_container in _walk(transform, 0):
        name = type(step).__name__
        if is_container:
            lines.append(Line(depth, name))
            continue
        rule = rules.rule_for(type(step))
        try:
            gains = _require_fusable(step, rule, given, probing)
        except Unfused as reason:
            lines.append(Line(depth, name, f"as it is ({reason})"))
            if given is _Input.CONVERTING or _makes_floats(type(step)):
                given = _Input.CONVERTED
            continue
        lines.append(Line(depth, name, "fused", gains))
        if isinstance(rule, rules.Conversion):
            only_moves = rule.into is not None and given is not _Input.CONVERTING
            given = _Input.BYTE_TENSOR if only_moves else _Input.CONVERTING
    return lines


def _walk(step: Any, depth: int) -> Iterator[tuple[int, Any, bool]]:
    inner = containers.steps_in(step)
    yield depth, step, inner is not None
    for each in inner or ():
        yield from _walk(each, depth + 1)


def _makes_floats(step_class: type) -> bool:
    makers = rules.ToTensor, rules.ToDtype, rules.ConvertImageDtype, rules.Normalize
    return any(isinstance(rules.rule_for(base), makers) for base in step_class.__mro__)


def _require_fusable(step: Any, rule: rules.Rule | None, given: _Input, probing: bool) -> bool:
    """Returns whether the step makes fusing worth while."""
    if rule is None:
        if containers.container_kind(type(step)):
            raise Unfused("it has hooks, replaced methods or unusual settings")
        is_subclass = any(map(rules.rule_for, type(step).__mro__))
        raise Unfused("a subclass may do anything" if is_subclass else "no kernel for this step")
    if not containers.is_as_made(step):
        raise Unfused("it has hooks or replaced methods")
    is_edit, on_tensor = isinstance(rule, rules.Edit), given is _Input.BYTE_TENSOR
    is_late = is_edit if given is _Input.CONVERTING else isinstance(rule, rules.Normalize)
    if given is _Input.CONVERTED or is_late:
        raise Unfused("its input is no longer an 8-bit image")
    rule.read(step, on_tensor)
    # A probe of tensors may start torch's threads, which must wait until workers have forked.
    if is_edit and probing and not on_tensor and not probes.is_exact(rule, False):
        raise Unfused("the installed Pillow or torchvision gives other results")
    return rule.gains
