"""Drives one real ring and its worker through every step, in any order."""

import multiprocessing
import os

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from shmloader._base import native
from shmloader._loader.stages import run_stages
from shmloader._pool import ProcessPool
from shmloader._transport import BATCH, Job, RingStore, Start, Task, codec
from support.depth import examples

sizes = st.integers(1, 200_000) | st.integers(1, 3 << 20)


class Commands:
    """A dataset whose index is an order to the worker."""

    def __init__(self):
        self.held = []

    def __getitem__(self, command):
        name, *arguments = command
        return getattr(self, name)(*arguments)

    def allocate(self, size, value):
        self.held.append((native.empty_bytes(size).fill_(value), value))

    def publish(self, position, keep):
        assert all(tensor.eq(value).all() for tensor, value in self.held)
        return self.held[position] if keep else self.held.pop(position)


class RingMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.rings, self.kept, self.values = RingStore(), [], iter(range(10**6))
        self.start()

    def start(self):
        job = Job(Commands(), False, False, lambda value: value, False, num_workers=1)
        self.pool = ProcessPool(job, multiprocessing.get_context("fork"), self.rings, 0, 0, 1)
        self.pool.add(1, 0)
        self.pool.begin(0, Start(0))
        self.allocated = 0

    def order(self, *command):
        self.pool.submit(Task(0, 0, 0, codec.dumps((0, command, None))), cancellable=False)
        assert self.pool.answers.poll(30) == 0
        result = run_stages(self.pool.answers.take(0), None)
        assert result.kind == BATCH, result.value
        return result.value

    @rule(size=sizes)
    def allocate(self, size):
        self.order("allocate", size, next(self.values) % 251)
        self.allocated += 1

    @precondition(lambda self: self.allocated)
    @rule(position=st.integers(0), worker_keeps=st.booleans(), consumer_keeps=st.booleans())
    def publish(self, position, worker_keeps, consumer_keeps):
        tensor, value = self.order("publish", position % self.allocated, worker_keeps)
        self.allocated -= not worker_keeps
        assert np.all(tensor.numpy() == value)
        tensor.fill_(value := next(self.values) % 251)
        if consumer_keeps:
            self.kept.append((tensor.numpy(), value))

    @precondition(lambda self: self.allocated < 3 and len(self.kept) < 6)
    @rule()
    def grow(self):
        self.allocate(30 << 20)

    @precondition(lambda self: self.kept)
    @rule(position=st.integers(0))
    def release(self, position):
        del self.kept[position % len(self.kept)]

    @rule(kill=st.booleans(), close=st.booleans())
    def reset(self, kill, close):
        if kill:
            self.pool.workers[0].process.kill()
        self.pool.stop()
        if close:
            self.rings.close()
        self.start()

    @rule()
    def fork_and_scribble(self):
        if (pid := os.fork()) == 0:
            for array, _ in self.kept:
                array[:] = 255
            os._exit(0)
        os.waitpid(pid, 0)

    @invariant()
    def kept_data_stays_right(self):
        assert all(np.all(array == value) for array, value in self.kept)

    def teardown(self):
        self.pool.stop()
        self.kept.clear()
        assert self.rings.usage()[1] == 0
        self.rings.close()


TestRing = RingMachine.TestCase
TestRing.settings = settings(max_examples=examples(20), stateful_step_count=50)
