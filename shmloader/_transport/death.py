"""What is known of a worker's death."""

from __future__ import annotations

import signal
from dataclasses import dataclass

# By name, because Windows lacks some.
_CRASHES = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT")


@dataclass(frozen=True)
class Death:
    worker_id: int
    pid: int
    exit_code: int | None  # Negative for a signal. None if the system did not tell.
    in_hand: str = ""  # Says what it was loading.
    output: str = ""  # The stack or traceback that it wrote as it died.
    had_begun: bool = True  # Our code was running. Before that, spawn imports the user's script.
    had_started: bool = True  # It had also run `worker_init_fn`, and was ready for tasks.
    is_out_of_memory: bool = False  # The cgroup counted a kill.

    @property
    def signal_number(self) -> int | None:
        return -self.exit_code if self.exit_code is not None and self.exit_code < 0 else None

    @property
    def signal_name(self) -> str | None:
        number = self.signal_number
        names = (each.name for each in signal.Signals if each == number)
        return next(names, f"number {number}") if number else None

    @property
    def is_crash(self) -> bool:
        return self.signal_name in _CRASHES

    @property
    def report(self) -> str:
        pid, code = self.pid, "unknown" if self.exit_code is None else self.exit_code
        if number := self.signal_number:
            headline = f"is killed by signal: {signal.strsignal(number)}. "
            how = f"was killed by signal: {signal.strsignal(number)} ({self.signal_name})"
        else:
            headline = f"exited unexpectedly with exit code {code}."
            how = f"ended with exit code {code}"
        # Stock has two messages for a death, and programs match on each.
        lines = [
            f"DataLoader worker (pid {pid}) {headline}",
            f"DataLoader worker (pid(s) {pid}) exited unexpectedly.",
            f"DataLoader worker (pid {pid}) exited unexpectedly: worker {self.worker_id} {how}.",
            self.in_hand if self.had_started else "It had not finished starting.",
        ]
        if self.is_out_of_memory:
            lines.append(
                "The cgroup shows that the out-of-memory killer ran. Raise the memory limit, or "
                "lower num_workers, prefetch_factor or batch_size."
            )
        return "\n".join([*lines, self.output]).strip()
