"""The dispatcher on a pool that has no processes, and so can have any timing."""

import types
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shmloader import DataLoader, WorkerDiedError
from shmloader._base import native
from shmloader._loader.dispatcher import Dispatcher
from shmloader._loader.epoch_plan import EpochPlan
from shmloader._loader.pool_interface import Settings
from shmloader._stats import Meter
from shmloader._transport import BATCH, Answer, Clocks, Death


class SimulatedPool:
    """Each batch is its indices. Workers answer in a random order, and die `deaths` times."""

    is_stopping = False

    def __init__(self, workers, rng, deaths=0):
        self.answers, self.rng, self.deaths, self.dead = self, rng, deaths, None
        self.queues = [[] for _ in range(workers)]

    @property
    def size(self):
        return len(self.queues)

    def begin(self, worker_id, start):
        assert start.worker == worker_id

    def submit(self, task, cancellable):
        self.queues[task.worker].append(task)

    def cancel(self, task):
        if is_waiting := self.rng.random() < 0.7:
            self.queues[task.worker].remove(task)
        return is_waiting

    def poll(self, timeout_s):
        busy = [worker for worker, queue in enumerate(self.queues) if queue and worker != self.dead]
        if busy and self.deaths and self.dead is None and self.rng.random() < 0.2:
            self.dead, self.deaths = self.rng.choice(busy), self.deaths - 1
        if self.dead is not None:
            return native.HUNG_UP
        return self.rng.choice(busy) if busy and (timeout_s or self.rng.random() < 0.5) else -1

    def take(self, ready):
        task = self.queues[ready].pop(0)
        parcel = types.SimpleNamespace(open=lambda: (task.indices(), None, (), None))
        return Answer(BATCH, task.id, parcel, self.rng.random(), worker=ready)

    def find_dead(self, hung_up):
        return self.dead

    def replace(self, worker_id, base_seed):
        self.queues[worker_id], self.dead = [], None

    def describe_death(self, worker_id, in_hand):
        return Death(worker_id, worker_id, 1, in_hand)

    def usage(self, worker_id):
        return worker_id, Clocks()


def begin(dispatcher, workers, indices, **options):
    plan = EpochPlan()
    dispatcher.drain()
    plan.open(DataLoader(range(1), num_workers=workers, **options), iter(indices), 0, 0)
    dispatcher.begin(plan, Meter(0, workers), None)
    return (answer.value for answer in iter(dispatcher.next_answer, None))


@given(
    st.integers(1, 4), st.booleans(), st.sampled_from([None, 1]), st.integers(0, 3), st.randoms()
)
def test_each_batch_comes_once_through_breaks_and_deaths(workers, in_order, seed, deaths, rng):
    pool = SimulatedPool(workers, rng, deaths)
    dispatcher = Dispatcher(pool, Settings(workers, in_order=in_order))
    options = {"batch_seed": seed, "max_worker_restarts": deaths}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        next(begin(dispatcher, workers, range(100, 130), **options))
        got = list(begin(dispatcher, workers, range(30), **options))
    assert (got if in_order else sorted(got)) == list(range(30))


@given(st.randoms())
def test_a_death_without_a_budget_names_the_indices_in_hand(rng):
    pool = SimulatedPool(2, rng)
    batches = begin(Dispatcher(pool, Settings(2)), 2, "abcdef")
    pool.dead = 1
    with pytest.raises(WorkerDiedError, match="batch 1 in hand, of dataset indices 'b'"):
        list(batches)


@given(st.randoms())
def test_an_interrupt_tears_the_books_unless_it_comes_in_a_wait(rng):
    def interrupt(*_):
        raise KeyboardInterrupt

    for method, is_torn in (("poll", False), ("take", True), ("submit", True)):
        dispatcher = Dispatcher(pool := SimulatedPool(1, rng), Settings(1))
        batches = begin(dispatcher, 1, range(9))
        setattr(pool, method, interrupt)
        with pytest.raises(KeyboardInterrupt):
            next(batches)
        assert dispatcher.ledger.is_torn == is_torn
