"""Takes samples through a plan."""

from __future__ import annotations

import itertools
from typing import Any

from . import probes, rules, tables
from .draft import Draft, Unfused, draft_of, draft_of_stored
from .fused import StoredImage
from .plan import Node, Plan


class Program:
    """Between its stages, a sample is either a Draft or what the original steps would pass on."""

    def __init__(self, transform: Any) -> None:
        self.plan = Plan(transform)
        self._stages = _Builder(self.plan).stages_of(self.plan.nodes)

    def run(self, value: Any) -> Any:
        for stage in self._stages:
            value = stage.run(value)
        return _finished(value)

    def run_on_stored(self, image: StoredImage) -> Any:
        return self.run(draft_of_stored(image) or image.as_image())


def _finished(value: Any) -> Any:
    return value.finish() if type(value) is Draft else value


class _AsItIs:
    def __init__(self, step: Any) -> None:
        self._step = step

    def run(self, value: Any) -> Any:
        return self._step(_finished(value))


class _Sometimes:
    """A RandomApply."""

    def __init__(self, node: Node, stages: list[_Stage]) -> None:
        self._class, self._chance, self._stages = type(node.step), node.settings, stages
        self.steps = [node.step]

    def run(self, value: Any) -> Any:
        if rules.draws_its_turn(self._class, self._chance):
            for stage in self._stages:
                value = stage.run(value)
        return value


class _Fused:
    """Steps that still run as they are for an input that the kernels do not take."""

    def __init__(self, nodes: list[Node]) -> None:
        self.steps = [node.step for node in nodes]

    def take(self, draft: Draft) -> Any:
        raise NotImplementedError

    def run(self, value: Any) -> Any:
        draft = value if type(value) is Draft else draft_of(value)
        if draft is not None:
            try:
                return self.take(draft)
            except Unfused:
                pass
            value = draft.finish()
        for step in self.steps:
            value = step(value)
        return value


class _Edit(_Fused):
    def __init__(self, node: Node, rule: rules.Edit) -> None:
        super().__init__([node])
        self._node, self._rule = node, rule

    def take(self, draft: Draft) -> Draft:
        node = self._node
        if draft.is_pil:
            is_fused = node.takes_images
        else:
            is_fused = node.takes_tensors and draft.is_regular and probes.is_exact(self._rule, True)
        if not is_fused:
            raise Unfused("no kernel for this input")
        self._rule.apply(node.step, node.settings, draft)
        return draft


class _Assisted(_Fused):
    def __init__(self, node: Node, rule: rules.Assist) -> None:
        super().__init__([node])
        self._node, self._rule = node, rule

    def take(self, draft: Draft) -> Any:
        if not draft.is_pil:
            raise Unfused("no kernel for this input")
        return self._rule.call(self._node.step, self._node.settings, draft.finish())


class _Move(_Fused):
    """A ToImage or PILToTensor with edits after it."""

    def __init__(self, node: Node, into: type) -> None:
        super().__init__([node])
        self._into = into

    def take(self, draft: Draft) -> Draft:
        draft.move_into(self._into)
        return draft


class _Conversions(_Fused):
    def __init__(self, nodes: list[Node]) -> None:
        super().__init__(nodes)
        self._tables = tables.Tables(self.steps)

    def take(self, draft: Draft) -> Any:
        table = self._tables.get(draft.form)
        if table is None or draft.height == 1 or draft.width == 1:  # Whose strides are irregular.
            raise Unfused("no table")
        return draft.look_up(table)


class _AfterUsersCode:
    """A step of the user's may have changed the later ones, which then run as they are."""

    def __init__(self, stage: _Sometimes | _Fused, plan: Plan) -> None:
        self._stage, self._plan = stage, plan

    def run(self, value: Any) -> Any:
        if type(value) is Draft or self._plan.is_current():  # Any such step finishes the draft.
            return self._stage.run(value)
        for step in self._stage.steps:
            value = step(value)
        return value


_Stage = _AsItIs | _Sometimes | _Fused | _AfterUsersCode


class _Builder:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._follows_users_code = False

    def stages_of(self, nodes: list[Node]) -> list[_Stage]:
        stages: list[_Stage] = []
        for converts, group in itertools.groupby(nodes, _converts):
            run = list(group)
            if not converts:
                stages += map(self._stage_of, run)
            elif len(run) == 1 and run[0] is not nodes[-1] and (into := _into(run[0])):
                stages.append(self._guarded(_Move(run[0], into)))
            else:
                stages.append(self._guarded(_Conversions(run)))
        return stages

    def _stage_of(self, node: Node) -> _Stage:
        if node.inner:
            return self._guarded(_Sometimes(node, self.stages_of(node.inner)))
        if isinstance(node.rule, rules.Edit) and not node.reason:
            return self._guarded(_Edit(node, node.rule))
        if isinstance(node.rule, rules.Assist) and not node.reason:
            return self._guarded(_Assisted(node, node.rule))
        self._follows_users_code = True
        return _AsItIs(node.step)

    def _guarded(self, stage: _Sometimes | _Fused) -> _Stage:
        return _AfterUsersCode(stage, self._plan) if self._follows_users_code else stage


def _converts(node: Node) -> bool:
    return isinstance(node.rule, rules.Conversion) and not node.reason


def _into(node: Node) -> type | None:
    return node.rule.into if isinstance(node.rule, rules.Conversion) else None
