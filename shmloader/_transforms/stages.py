"""The fused parts of a program. For an input that it cannot take, each runs its steps."""

from __future__ import annotations

import functools
from typing import Any

from . import assisted, pillow, probes, rules, samples, tables
from .checks import Check
from .draft import Draft, Unfused, draft_of, draft_of_sample
from .own_draws import OwnDraws
from .plan import DIFFERS, Node, Plan

_NO_KERNEL = "no kernel for this input"


def finished(value: Any) -> Any:
    return value.finish() if type(value) is Draft else value


def is_several(value: Any) -> bool:
    """Whether a v2 step that is given `*value` sees the same tuple."""
    return type(value) is tuple and len(value) > 1


class Fused:
    """Takes a Draft, or what the original steps would be given, and passes on either."""

    compares = True  # Whether an unasked plan compares it with its steps at first.

    def __init__(self, nodes: list[Node], plan: Plan) -> None:
        self.nodes, self._spreads = nodes, plan.spreads
        self._takes_samples = all(node.rule and node.rule.is_v2 for node in nodes)
        rule = nodes[0].rule
        draws = (True, rule.draws_in_python) if isinstance(rule, rules.Edit) else (False, False)
        self._check = Check(*draws) if plan.is_unasked and self.compares else None

    def take(self, draft: Draft) -> Any:
        raise NotImplementedError

    def take_on_trial(self, draft: Draft, own: OwnDraws) -> Any:
        return self.take(draft)

    def require_probes(self, draft: Draft) -> None:
        """They come after the comparison, so they do not run what is patched to draw."""

    def run(self, value: Any) -> tuple[Any, str]:
        """Gives why the steps ran as they are, if they did."""
        draft = value if type(value) is Draft else self._draft_of(value)
        if draft is None or (draft.sample and not self._takes_samples):
            return self.as_they_are(finished(value)), _NO_KERNEL
        if check := self._check:
            if check.has_failed:
                return self.as_they_are(finished(value)), DIFFERS
            if not check.trusts(kind := (draft.form, bool(draft.sample))):
                value = finished(value)
                original = functools.partial(self.as_they_are, value)
                return check.compare(kind, original, functools.partial(self._take_anew, value))
        try:
            self.require_probes(draft)
            return self.take(draft), ""
        except Unfused as unfused:
            reason = str(unfused)
        return self.as_they_are(draft.finish()), reason

    def as_they_are(self, value: Any) -> Any:
        for node in self.nodes:
            value = node.call(*value) if self._spreads else node.call(value)
        return value

    def _draft_of(self, value: Any) -> Draft | None:
        if self._spreads:
            return draft_of_sample(value) if is_several(value) else None
        return draft_of(value) or (draft_of_sample(value) if self._takes_samples else None)

    def _take_anew(self, value: Any, own: OwnDraws) -> Any:
        if (draft := self._draft_of(value)) is None:
            raise Unfused(_NO_KERNEL)
        return self.take_on_trial(draft, own)

    def _rest_after_steps(self, draft: Draft, table: tables.Table) -> samples.Sample:
        """The steps themselves convert a sample's other parts, beside a tiny image."""
        assert draft.sample is not None
        pixels = pillow.noise(draft.form.channels, 2, 3)
        rest = draft.sample.after(self.as_they_are, draft.form.holding(pixels))
        if rest is None or not tables.are_same(rest.image, table.render(pixels, [], 2, 3)):
            raise Unfused("it takes another part of the sample for an image")
        return rest


class Edit(Fused):
    def __init__(self, node: Node, rule: rules.Edit, plan: Plan) -> None:
        super().__init__([node], plan)
        self._node, self._rule = node, rule

    def require_probes(self, draft: Draft) -> None:
        self._require_kernel(draft)
        if not probes.is_exact(self._rule, draft.form):
            raise Unfused(DIFFERS)
        if draft.sample and not probes.is_exact_for_samples(self._rule):
            raise Unfused(DIFFERS)

    def take(self, draft: Draft) -> Any:
        return self._apply(self._node.step, draft)

    def take_on_trial(self, draft: Draft, own: OwnDraws) -> Any:
        self._require_kernel(draft)
        step = self._node.step
        return self._apply(own.twin_of(step) if self._rule.draws_in_python else step, draft)

    def _apply(self, step: Any, draft: Draft) -> Any:
        tensor = self._rule.apply(step, self._node.settings, draft)
        return draft if tensor is None else tensor

    def _require_kernel(self, draft: Draft) -> None:
        if not (draft.is_pil or (self._node.takes_tensors and draft.is_regular)):
            raise Unfused(_NO_KERNEL)


class Assisted(Fused):
    compares = False  # Its kernels compare themselves with Pillow's methods.

    def __init__(self, node: Node, rule: rules.Assist, plan: Plan) -> None:
        super().__init__([node], plan)
        self._node, self._rule = node, rule

    def take(self, draft: Draft) -> Any:
        if not draft.is_pil:
            raise Unfused(_NO_KERNEL)
        self._rule.require_unchanged(self._node.step)
        if (sample := draft.sample) is None:
            return assisted.call(self._node.step, draft.image())

        def on_sample(image: Any) -> Any:
            nonlocal sample
            sample = sample and sample.after(self.as_they_are, image)
            assert sample is not None  # These steps keep a sample's shape.
            return sample.image

        image = assisted.call(on_sample, draft.image())
        return sample.around(image)


class Move(Fused):
    """A ToImage or PILToTensor with edits after it."""

    def __init__(self, node: Node, into: type, plan: Plan) -> None:
        super().__init__([node], plan)
        self._into = into

    def take(self, draft: Draft) -> Draft:
        if draft.sample:
            form = draft.form_in(self._into)
            draft.sample = self._rest_after_steps(draft, tables.identity(form))
        draft.move_into(self._into)
        return draft


class Conversions(Fused):
    def __init__(self, nodes: list[Node], plan: Plan) -> None:
        super().__init__(nodes, plan)
        self._tables = tables.Tables([node.call for node in nodes])
        self._writes_in_place = any(vars(node.step).get("inplace") for node in nodes)

    def take(self, draft: Draft) -> Any:
        table = self._tables.get(draft.form)
        if table is None or draft.height == 1 or draft.width == 1:  # Whose strides are irregular.
            raise Unfused(_NO_KERNEL)
        if not draft.sample:
            return draft.look_up(table)
        if draft.sample.has_only_labels():
            return draft.sample.around(draft.look_up(table))
        if self._writes_in_place:
            raise Unfused("it may write to another part of the sample")
        return self._rest_after_steps(draft, table).around(draft.look_up(table))
