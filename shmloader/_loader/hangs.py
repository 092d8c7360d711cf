"""Says so when a loop has waited long for a worker."""

from __future__ import annotations

import warnings

PATIENCE_S = 30.0
_AFTER_A_FORK = (
    "A wait for a lock or a thread pool may never end, because a forked worker inherits those "
    'without their threads. multiprocessing_context="spawn" starts it clean. '
)


class HangWatch:
    """Warns of one loader's long waits, and is more patient after each."""

    def __init__(self) -> None:
        self.patience_s = PATIENCE_S

    def warn(self, waited_s: float, worker: str, report: str, is_forked: bool) -> None:
        """`report` has the worker's batch and its stack."""
        self.ended(waited_s)
        warnings.warn(
            f"The DataLoader has waited {waited_s:.0f} seconds for {worker}, and is still "
            f"waiting. {report}\nIf that work is only slow, all is well. A worker that shows no "
            "stack is still importing your script, or has been stopped. "
            f"{_AFTER_A_FORK if is_forked else ''}To get an error instead of a wait, set timeout.",
            RuntimeWarning,
            stacklevel=2,
        )

    def ended(self, waited_s: float) -> None:
        """Raises the limit, because waits of this length may be usual for the dataset."""
        self.patience_s = 10 * waited_s
