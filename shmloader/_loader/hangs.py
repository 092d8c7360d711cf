"""Says so when a loop has waited long for a worker, and what the likely cure is."""

from __future__ import annotations

import linecache
import re
import warnings

PATIENCE_S = 30.0
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_LOCKING = re.compile(r"lock|acquire|mutex|semaphore|threading\.py|logging|synchronize\.py", re.I)
_READING = re.compile(
    r"socket|ssl\.py|http|urllib|requests|selectors|subprocess|\b(read|recv)\w*\("
)
_FORK_CURE = (
    "A forked worker inherits locks that other threads held, and thread pools without their "
    'threads. multiprocessing_context="spawn" starts it clean.'
)


class HangWatch:
    """One for each loader."""

    def __init__(self) -> None:
        self.patience_s = PATIENCE_S

    def warn(self, waited_s: float, worker: str, report: str, is_forked: bool) -> None:
        """`report` has the worker's batch and its stack."""
        self.ended(waited_s)
        warnings.warn(
            f"The DataLoader has waited {waited_s:.0f} seconds for {worker}, and is still "
            f"waiting. {report}\n{_likely_cure(report, is_forked)} To get an error instead of a "
            "wait, set timeout.",
            RuntimeWarning,
            stacklevel=2,
        )

    def ended(self, waited_s: float) -> None:
        """Such waits may be usual for this dataset, so only a far longer one is news."""
        self.patience_s = 10 * waited_s


def _likely_cure(report: str, is_forked: bool) -> str:
    # The main thread comes last, with its innermost frame first. A sample's stack has it last.
    frames = list(_FRAME.finditer(report.rpartition("hread 0x")[2]))
    if not frames:
        return "It shows no stack, so it is still importing your script, or has been stopped."
    frame = frames[-1 if "Still loading" in report else 0]
    place = f"{frame[1].rpartition('-packages')[2]} {linecache.getline(frame[1], int(frame[2]))}"
    if _READING.search(place):
        return "It seems to wait for a file, a server or a program. Give that call a time limit."
    if _LOCKING.search(place):
        return "It seems to wait for a lock. " + (_FORK_CURE if is_forked else "Find its holder.")
    slow = "If that line is only slow, all is well."
    return (
        f"{slow} If it never ends, the fork may be the cause. {_FORK_CURE}" if is_forked else slow
    )
