"""Keeps the threads of `fetch_concurrency` busy across batches, when there are no workers."""

from __future__ import annotations

import copy
import os
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from shmloader._fetch import BatchRunner

from .epoch_plan import EpochPlan


def _as_they_are_now(indices: Any) -> Any:
    """A sampler may fill the same container again for its next batch."""
    if isinstance(indices, torch.Tensor):
        return indices.clone()
    return copy.copy(indices) if isinstance(indices, (list, dict, deque, np.ndarray)) else indices


class ReadAhead:
    """Pulls tasks early. An error of the sampler or of `batch_param_fn` waits for its turn."""

    def __init__(self, plan: EpochPlan, runner: BatchRunner, window: float) -> None:
        self._plan, self._runner, self._window = plan, runner, window
        # Each is what the plan gave or raised, the param or what that raised, and its share.
        self._ahead: deque[tuple[Any, Any, Exception | None, float]] = deque()
        self._in_hand: tuple[Any, Any, Exception | None, float] = None, None, None, 0
        self._filled = 0.0
        self._pid = os.getpid()
        self._ending: str | None = None

    def next_task(self) -> tuple[int, Any] | None:
        if self._pid != os.getpid():
            self._ending = "This iterator's threads belong to the process that made it."
        if self._ending is not None:
            if self._ending:
                raise RuntimeError(f"{self._ending} Iterate the loader again.")
            return None
        # As with workers, two batches at least are on their way while the loop has one.
        least = 3 if self._window else 1
        while (len(self._ahead) < least or self._filled < self._window) and self._pull():
            pass
        if not self._ahead:
            return None
        pulled, _, _, share = self._in_hand = self._ahead.popleft()
        self._filled -= share
        if pulled is None:
            self.param()
        return pulled  # type: ignore[no-any-return]

    def param(self) -> Any:
        """That of the task in hand."""
        if self._in_hand[2] is not None:
            raise self._in_hand[2]
        return self._in_hand[1]

    def _pull(self) -> bool:
        pulled = None
        try:
            if (pulled := next(self._plan.tasks, None)) is None:
                return False
            pulled = pulled[0], _as_they_are_now(pulled[1])
            param = self._plan.param(pulled[0])
        except Exception as error:
            self._ahead.append((pulled, None, error, 0))
            return False
        if self._window:
            self._runner.prefetch(*pulled, param)
        self._ahead.append((pulled, param, None, share := self._plan.share_of_window(pulled[1])))
        self._filled += share
        return True

    def interrupted(self) -> None:
        """Nothing more starts unless the loop goes on, and then it gets the batch in hand."""
        if self._runner.managed:
            self._runner.managed.cancel()
        self._ahead.appendleft(self._in_hand)
        self._filled += self._in_hand[3]

    def stop(self, ending: str = "") -> None:
        self._ending = self._ending if self._ending is not None else ending
        if self._runner.managed and self._pid == os.getpid():
            self._runner.managed.close(wait=False)

    # For `loader.close()`, as on a Lifetime.

    def ask_to_stop(self) -> None:
        self.stop("This DataLoader was closed.")

    close = ask_to_stop

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # By then, this module's globals may be gone.
            self.stop()
