"""Counts an epoch's bad samples against `max_bad_samples`."""

from __future__ import annotations

import warnings

from shmloader._stats import BadSample, Meter
from shmloader._transport import EMPTY, ERROR, Answer

from .epoch_plan import EpochPlan


def admit(answer: Answer, plan: EpochPlan, meter: Meter) -> None:
    """For an answer with bad samples, in its turn. It becomes an error if the loop cannot go on."""
    found = [BadSample(index, failure.rebuild()) for index, failure in answer.bad]
    is_first, allowed = not meter.bad_samples, plan.options.max_bad_samples
    meter.bad_samples += found
    problem = None
    if plan.bad_count + len(found) > allowed:
        earlier = plan.bad_count + len(found) - len(meter.bad_samples)
        problem = f"More than max_bad_samples={allowed} samples were bad in this epoch"
        problem += f", {earlier} of them before it was resumed" * (earlier > 0)
        problem += "".join([":", *(f"\n  {each}" for each in meter.bad_samples)])
    elif answer.kind == EMPTY and plan.world_size > 1:
        problem = (
            "Every sample of a batch was bad. Dropping it would leave this rank a batch short, and "
            "the other ranks would hang waiting for it. Repair or remove these, or use larger "
            "batches:"
        ) + "".join(f"\n  {each}" for each in found)
    if problem:
        answer.kind, answer.value = ERROR, RuntimeError(problem)
        answer.value.__cause__ = found[-1].error
    elif is_first:
        warnings.warn(
            f"A bad sample was left out of its batch: {found[0]}\nUp to {allowed} may be in this "
            "epoch, with no further warning. loader.stats().bad_samples lists them.",
            RuntimeWarning,
            stacklevel=2,
        )
