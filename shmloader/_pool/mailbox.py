"""Where the answers of a pool's workers arrive."""

from __future__ import annotations

from shmloader._base import native
from shmloader._transport import Answer


class Mailbox:
    """Apart from the pool, so that a thread that reads it does not keep the dataset alive."""

    def __init__(self) -> None:
        self.ports: list[native.ConsumerPort] = []

    def poll(self, timeout_s: float) -> int:
        return native.wait_for_result(self.ports, timeout_s)

    def take(self, ready: int) -> Answer:
        return Answer(*self.ports[ready].receive(), ready)
