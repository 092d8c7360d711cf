"""The policy of num_workers="auto" on machines that are simulated batch by batch."""

import dataclasses
import heapq
import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shmloader._loader.worker_policy import Choice, Limits, Reading, choose


def serve(servers, asked_at, seconds):
    """When the first free server has done it."""
    done_at = max(servers[0], asked_at) + seconds
    heapq.heapreplace(servers, done_at)
    return done_at


@dataclasses.dataclass
class Machine:
    """Batches queue for their worker, for the storage and for a core. The step is on a GPU."""

    cores: int
    cpu_s: float
    blocked_s: float
    step_s: float
    storage_lanes: int = 999  # How many reads the storage serves at once.

    @property
    def most(self):
        return max(32, 2 * self.cores)

    def read(self, workers, rng=None):
        free_at, cores, lanes = [0.0] * workers, [0.0] * self.cores, [0.0] * self.storage_lanes
        taken_at, rows, now = [0.0] * (2 * workers), [], 0.0
        for batch in range(12 * workers):
            worker, jitter = batch % workers, rng.lognormvariate(0, 0.05) if rng else 1
            began_at = max(free_at[worker], taken_at[batch])
            read_at = serve(lanes, began_at, self.blocked_s) if self.blocked_s else began_at
            free_at[worker] = serve(cores, read_at, self.cpu_s * jitter)
            starved_s = max(free_at[worker] - now, 0)
            taken_at.append(now + starved_s)
            now += starved_s + (step_s := self.step_s * jitter)
            rows.append((starved_s + step_s, starved_s, 0, self.cpu_s * jitter, read_at - began_at))
        steady = rows[4 * workers :]
        return Reading(
            workers, *(sum(column) / len(steady) for column in zip(*steady, strict=True))
        )

    def period(self, workers):
        return self.read(workers).period_s

    def best(self):
        return min(map(self.period, range(1, self.most + 1)))


def history(machine, readings, choice=None, rng=None):
    choice, choices = choice or Choice(2), []
    for _ in range(readings):
        seen = machine.read(choice.workers, rng)
        choices.append(choice := choose(choice, seen, Limits(machine.cores, machine.most, "most")))
    return choices


def changes(choices):
    return sum(a.workers != b.workers for a, b in itertools.pairwise(choices))


seconds = st.sampled_from([1e-4, 1e-3, 0.01, 0.05, 0.3, 2.0])
machines = st.builds(
    Machine,
    st.sampled_from([1, 2, 4, 8, 32]),
    seconds,
    seconds | st.just(0.0),
    seconds,
    st.sampled_from([999, 1, 3, 20]),
)


@given(machines)
def test_it_soon_comes_close_to_the_best_count_and_wastes_few(machine):
    last = history(machine, 12)[-1]
    assert machine.period(last.workers) <= 1.1 * machine.best()
    counts = range(1, machine.most + 1)
    fewest = next(n for n in counts if machine.period(n) <= 1.01 * machine.best())
    assert last.workers <= 1.75 * fewest + 1


@given(machines, st.integers(0, 100))
def test_with_noise_it_does_not_oscillate(machine, seed):
    choices = history(machine, 300, rng=random.Random(seed))
    assert changes(choices[100:]) <= 4
    late = [machine.period(choice.workers) for choice in choices[100::10]]
    assert sum(late) / len(late) <= 1.1 * machine.best()


@given(machines, machines)
def test_it_follows_a_workload_that_changes(first, second):
    second = dataclasses.replace(second, cores=first.cores)
    last = history(second, 150, history(first, 20)[-1])[-1]
    assert second.period(last.workers) <= 1.1 * second.best()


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
    seen = Machine(8, 0.1, 0, 0.001).read(8)
    assert choose(Choice(8), seen, Limits(8, 7, "memory is short")) == Choice(7, "memory is short")
