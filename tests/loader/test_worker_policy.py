"""The policy of num_workers="auto" on simulated machines."""

import dataclasses
import itertools
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shmloader._loader.worker_policy import Choice, Limits, Reading, choose


@dataclasses.dataclass
class Machine:
    cores: int
    cpu_s: float
    blocked_s: float
    step_s: float
    step_cores: float = 1.0
    storage_lanes: float = math.inf  # How many reads the storage serves at once.

    @property
    def most(self):
        return max(32, 2 * self.cores)

    def period(self, workers):
        return max(
            self.step_s,
            (self.cpu_s + self.blocked_s) / workers,
            (self.cpu_s + self.step_s * self.step_cores) / self.cores,
            self.blocked_s / self.storage_lanes,
        )

    def best(self):
        return min(map(self.period, range(1, self.most + 1)))

    def read(self, workers, rng, noise):
        period = self.period(workers)
        is_queueing = period == self.blocked_s / self.storage_lanes
        blocked = max(workers * period - self.cpu_s, 0) if is_queueing else self.blocked_s
        values = period, period - self.step_s, self.step_s * self.step_cores, self.cpu_s, blocked
        error = rng.lognormvariate(0, noise)
        return Reading(workers, *(value * error for value in values))


def history(machine, readings, choice=None, noise=0.0, seed=0):
    rng, choice, choices = random.Random(seed), choice or Choice(2), []
    for _ in range(readings):
        seen = machine.read(choice.workers, rng, noise)
        choices.append(choice := choose(choice, seen, Limits(machine.cores, machine.most, "most")))
    return choices


def changes(choices):
    return sum(a.workers != b.workers for a, b in itertools.pairwise(choices))


seconds = st.sampled_from([1e-4, 1e-3, 0.01, 0.05, 0.3, 2.0])
machines = st.builds(
    Machine,
    st.sampled_from([1, 2, 4, 8, 32, 64, 128]),
    seconds,
    seconds | st.just(0.0),
    seconds,
    st.sampled_from([0.0, 1.0]),
    st.sampled_from([math.inf, 1, 3, 20]),
)


@given(machines)
def test_it_soon_comes_close_to_the_best_count_and_wastes_few(machine):
    last = history(machine, 12)[-1]
    assert machine.period(last.workers) <= 1.15 * machine.best()
    counts = range(1, machine.most + 1)
    fewest = next(n for n in counts if machine.period(n) <= 1.001 * machine.best())
    assert last.workers <= 1.75 * fewest + 1


@given(machines, st.integers(0, 100))
def test_with_noise_it_does_not_oscillate(machine, seed):
    choices = history(machine, 3000, noise=0.04, seed=seed)
    assert changes(choices[500:]) <= 6
    late = [machine.period(choice.workers) for choice in choices[500:]]
    assert sum(late) / len(late) <= 1.15 * machine.best()


@given(machines, machines)
def test_it_follows_a_workload_that_changes(first, second):
    second = dataclasses.replace(second, cores=first.cores)
    last = history(second, 150, history(first, 20)[-1])[-1]
    assert second.period(last.workers) <= 1.15 * second.best()


@pytest.mark.parametrize(
    ("machine", "workers", "reason"),
    [
        (Machine(128, 0.1, 0, 1e-6), 128, "the cores are full"),
        (Machine(2, 0.001, 0.3, 1e-4), 32, "most"),
        (Machine(64, 0.01, 0, 0.1), 1, "the loop does not wait"),
        (Machine(64, 1e-4, 0.3, 1e-4, storage_lanes=2), 2, "more did not help"),
    ],
)
def test_it_says_why(machine, workers, reason):
    last = history(machine, 10)[-1]
    assert (last.workers, last.reason) == (workers, reason)


def test_a_limit_that_falls_retires_workers_at_once():
    seen = Machine(8, 0.1, 0, 0.001).read(8, random.Random(), 0)
    assert choose(Choice(8), seen, Limits(8, 7, "memory is short")) == Choice(7, "memory is short")
