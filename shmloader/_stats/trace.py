"""The times of recent batches, and their Chrome trace."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

KEPT_BATCHES = 1000
_TIMING = struct.Struct("3d")


class BatchTimes(NamedTuple):
    """The meter keeps plain tuples of these fields, which are quicker to make."""

    epoch: int
    batch_index: int
    worker: int
    asked_at: float
    delivered_at: float
    seconds: float  # Of making it.
    timing: Any  # A worker's `Answer.timing`, or the same three as a tuple.

    def steps(self) -> Iterator[tuple[str, float, float]]:
        """The name, start and duration of each step in making it."""
        is_packed = isinstance(self.timing, bytes)
        began_at, fetch_s, collate_s = _TIMING.unpack(self.timing) if is_packed else self.timing
        yield "load", began_at, fetch_s
        yield "collate", began_at + fetch_s, collate_s
        if is_packed:
            made_s = fetch_s + collate_s
            yield "hand-off", began_at + made_s, max(self.seconds - made_s, 0.0)

    @property
    def work_s(self) -> float:
        return sum(seconds for _, _, seconds in self.steps())


def chrome_trace(batches: Sequence[BatchTimes]) -> dict[str, Any]:
    """Row 0 is the loop's, and row `n + 1` is worker `n`'s. All share the monotonic clock."""
    spans = []
    for batch, following in zip(batches, [*batches[1:], None], strict=False):
        spans.append((0, "wait", batch.asked_at, batch.delivered_at - batch.asked_at, batch))
        if following and following.epoch == batch.epoch:
            step_s = following.asked_at - batch.delivered_at
            spans.append((0, "step", batch.delivered_at, max(step_s, 0.0), batch))
        row = batch.worker + 1 if isinstance(batch.timing, bytes) else 0
        spans += [(row, *step, batch) for step in batch.steps()]
    origin = min((span[2] for span in spans), default=0.0)
    events: list[dict[str, Any]] = [
        {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "DataLoader"}}
    ]
    for row in sorted({span[0] for span in spans}):
        label = {"name": f"worker {row - 1}" if row else "loop"}
        events.append({"ph": "M", "pid": 1, "tid": row + 1, "name": "thread_name", "args": label})
    for row, name, began_at, seconds, batch in spans:
        # Whole microseconds, or rounding would make neighbours overlap, and Perfetto drop them.
        start, end = (round((at - origin) * 1e6) for at in (began_at, began_at + seconds))
        place = {"pid": 1, "tid": row + 1, "ts": start, "dur": end - start}
        about = {"epoch": batch.epoch, "batch": batch.batch_index}
        events.append({"ph": "X", "name": name, **place, "args": about})
    return {"traceEvents": events, "displayTimeUnit": "ms"}
