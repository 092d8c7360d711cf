"""Takes samples through a plan, and times its steps."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from . import rules, stages
from .checks import ON_TRIAL
from .draft import Draft, draft_of_stored
from .plan import Node, Plan
from .stored import StoredImage
from .timings import timings


@dataclass(slots=True)
class _Entry:
    """The start of a RandomApply, or of an inner Compose that is given several inputs."""

    node: Node
    end: int = 0  # The place of the first stage after it.


class Program:
    """Between its stages, a sample is either a Draft or what the original steps would pass on."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.has_fused = False  # Whether the latest sample met a fused step, or one on trial.
        self._stages: list[stages.Fused | _Entry | Node] = []  # A node runs as it is.
        self._add(plan.nodes)

    def _add(self, nodes: list[Node]) -> None:
        for converts, group in itertools.groupby(nodes, _converts):
            run = list(group)
            if not converts:
                for node in run:
                    self._add_one(node)
            elif len(run) == 1 and run[0] is not nodes[-1] and (into := _into(run[0])):
                self._stages.append(stages.Move(run[0], into, self.plan))
            else:
                self._stages.append(stages.Conversions(run, self.plan))

    def _add_one(self, node: Node) -> None:
        if node.inner:
            self._stages.append(entry := _Entry(node))
            self._add(node.inner)
            entry.end = len(self._stages)
        elif isinstance(node.rule, rules.Edit) and not node.reason:
            self._stages.append(stages.Edit(node, node.rule, self.plan))
        elif isinstance(node.rule, rules.Assist) and not node.reason:
            self._stages.append(stages.Assisted(node, node.rule, self.plan))
        else:
            self._stages.append(node)

    def run_on_stored(self, image: StoredImage) -> Any:
        return self.run(draft_of_stored(image) or image.as_image())

    def run(self, value: Any) -> Any:
        """With several inputs, `value` is their tuple."""
        plan, todo, at, has_fused = self.plan, self._stages, 0, False
        tally = timings.tally(plan.names, (plan.sizes, plan.fuses))
        tally.samples += 1
        row, began = 0, perf_counter()  # A draft's pixels are paid for by its last step.
        while at < len(todo):
            stage, at = todo[at], at + 1
            if isinstance(stage, _Entry):
                if not plan.spreads or type(value) is Draft or stages.is_several(value):
                    chance = stage.node.settings
                    if chance is not None and not rules.draws_its_turn(
                        type(stage.node.step), chance
                    ):
                        at = stage.end
                    continue
                at, stage = stage.end, stage.node
            if isinstance(stage, Node):
                if type(value) is Draft:
                    value, now = value.finish(), perf_counter()
                    tally.seconds[row], began = tally.seconds[row] + now - began, now
                value = stage.call(*value) if plan.spreads else stage.call(value)
                row = stage.row
                if not plan.is_current():
                    return stage.run_rest(value, plan.spreads)
            else:
                value, reason = stage.run(value)
                has_fused = has_fused or reason in ("", ON_TRIAL)
                for node in stage.nodes:
                    node.note_call(reason)
                    tally.fused[row := node.row] += not reason
            now = perf_counter()
            tally.seconds[row], began = tally.seconds[row] + now - began, now
        value, self.has_fused = stages.finished(value), has_fused
        tally.seconds[row] += perf_counter() - began
        return value


def unasked_program(
    transform: Any, original: Callable[..., Any], spreads: bool, fuses: bool
) -> Program:
    """It refers to a twin with the same attributes, so that the transform can be freed."""
    twin = object.__new__(type(transform))
    object.__setattr__(twin, "__dict__", vars(transform))
    return Program(Plan(twin, spreads, fuses, functools.partial(original, twin)))


def _converts(node: Node) -> bool:
    return isinstance(node.rule, rules.Conversion) and not node.reason


def _into(node: Node) -> type | None:
    return node.rule.into if isinstance(node.rule, rules.Conversion) else None
