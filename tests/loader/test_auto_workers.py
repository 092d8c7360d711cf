"""num_workers="auto" on real processes. Where timing would decide, the policy is replaced."""

import copy
import itertools
import os
import pickle
import random
import time

import pytest
import torch
from torch.utils.data import TensorDataset, get_worker_info

from shmloader import DataLoader, StatefulDataLoader, check
from shmloader._base import machine
from shmloader._loader import tuner
from shmloader._loader.worker_policy import Choice
from support.compare import assert_same, seed_everything
from support.datasets import Computed, Counting, draws, identity
from support.processes import descriptors, eventually, is_running, pids_of, run, script


@pytest.fixture
def restless(monkeypatch):
    """Changes the count at every reading, and reads often."""
    rng = random.Random(0)
    monkeypatch.setattr(tuner, "choose", lambda *_: Choice(rng.randint(1, 4), "at random"))
    monkeypatch.setattr(tuner, "_LEAST_READING_S", 0)
    monkeypatch.setattr(tuner, "_LEAST_STRETCH_S", 0)


def slowly(index):
    time.sleep(0.001)
    return draws(index)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("cls", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"persistent_workers": True, "device": "cpu"},
        {"prefetch_next_epoch": True, "persistent_workers": True},
        {"max_worker_restarts": 1, "max_bad_samples": 1},
        {"fetch_concurrency": 2, "prefetch_next_epoch": True, "persistent_workers": True},
    ],
    ids=str,
)
def test_batches_are_the_same_while_workers_come_and_go(restless, cls, options):
    load = identity if "fetch_concurrency" in options else slowly

    def epochs(workers):
        seed_everything(0)
        dataset, pids = Computed(200, load), set()
        with cls(dataset, 1, True, num_workers=workers, batch_seed=0, **options) as loader:
            got = []
            for limit in (None, 50, None):
                for batch in itertools.islice(batches := iter(loader), limit):
                    got.append(batch)
                    pids.update(pids_of(batches))
        return got, pids

    want, before = epochs(1)[0], descriptors()
    got, pids = epochs("auto")
    assert_same(got, want)
    assert len(pids) > 2
    assert not any(map(is_running, pids))
    assert descriptors() <= before


def test_each_worker_has_its_own_seed_and_an_id_below_the_count_that_it_is_told(restless):
    def load(index):
        time.sleep(0.001)
        info = get_worker_info()
        return os.getpid(), info.seed, info.id, info.num_workers

    pids, seeds, ids, counts = map(
        set, zip(*DataLoader(Computed(400, load), None, num_workers="auto"), strict=True)
    )
    assert len(pids) == len(seeds) > 2
    assert len(counts) == 1
    assert max(ids) < counts.pop()


@pytest.mark.long
def test_under_spawn(restless):
    dataset = Computed(10**6, identity)
    loader = DataLoader(dataset, None, num_workers="auto", multiprocessing_context="spawn")
    batches = iter(loader)
    first, numbers = set(pids_of(batches)), itertools.count()
    while not any(w.pid not in first and w.fetch_s for w in loader.stats().workers[2:]):
        for _ in range(20):
            assert next(batches) == next(numbers)
        time.sleep(0.01)


def test_it_passes_the_core_count_for_storage_and_remembers_that():
    loader = DataLoader(Computed(10**5, lambda _: time.sleep(0.02) or 0), num_workers="auto")
    assert loader.num_workers <= 2
    for _ in loader:
        if loader.num_workers > 8:
            break
    assert isinstance(loader.num_workers, int)
    assert f"chose {loader.num_workers} workers: " in str(loader.stats())
    assert len(pids_of(iter(loader))) == loader.num_workers > 8


def test_it_retires_workers_that_idle():
    batches = iter(loader := DataLoader(Computed(10**5, identity), num_workers="auto"))
    first = pids_of(batches)
    while len(pids_of(batches)) > 1:
        next(batches)
        time.sleep(0.01)
    assert loader.stats().auto_workers.startswith("1 worker: ")
    assert eventually(lambda: not any(map(is_running, first[1:])))


def test_tables_are_gathered_without_workers_in_the_same_order():
    def epochs(workers):
        torch.manual_seed(0)
        loader = DataLoader(TensorDataset(torch.arange(64)), 16, True, num_workers=workers)
        return [list(loader) for _ in range(3)], loader

    got, loader = epochs("auto")
    assert_same(got, epochs(2)[0])
    assert loader.stats().auto_workers.startswith("0 workers")
    assert loader.num_workers > 0  # Stock refuses 0 with a prefetch_factor, when it is rebuilt.


def test_two_tables_that_are_zipped_draw_their_orders_as_with_workers():
    def orders(workers):
        torch.manual_seed(0)
        table = torch.utils.data.TensorDataset(torch.arange(64))
        first, second = (DataLoader(table, 2, True, num_workers=workers) for _ in range(2))
        return [[*zip(first, second, strict=True)] for _ in range(3)], first

    got, loader = orders("auto")
    assert_same(got, orders(2)[0])
    assert loader.stats().auto_workers.startswith("0 workers")


def test_code_of_the_users_always_runs_in_a_worker():
    loader = DataLoader(Computed(2, lambda _: get_worker_info().id), num_workers="auto")
    assert [len(list(loader)) for _ in range(3)] == [2, 2, 2]


def test_an_iterable_dataset_keeps_its_count_also_through_a_resume(restless, monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 3)
    loader = StatefulDataLoader(Counting(90, identity), None, num_workers="auto")
    assert list(loader) == list(range(90))
    monkeypatch.setattr(machine, "cores", lambda: 1)
    assert list(itertools.islice(loader, 40)) == list(range(40))
    other = StatefulDataLoader(Counting(90, identity), None, num_workers="auto")
    other.load_state_dict(loader.state_dict())
    assert list(other) == list(range(40, 90))
    assert loader.num_workers == other.num_workers == 3


@pytest.mark.parametrize(
    "again",
    [
        copy.copy,
        lambda loader: pickle.loads(pickle.dumps(loader)),
        lambda loader: DataLoader(loader.dataset, num_workers=loader.num_workers),
    ],
)
def test_a_loader_that_is_made_again_stays_automatic(again):
    loader = again(DataLoader(range(4), num_workers="auto"))
    assert len(list(loader)) == 4
    assert loader.stats().auto_workers
    assert type(pickle.loads(pickle.dumps(loader.num_workers))) is int
    loader.num_workers = 1
    assert len(list(loader)) == 4
    assert loader.stats().auto_workers is None


def test_it_goes_on_with_the_workers_that_can_start(tmp_path):
    source = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors() + 36,) * 2)
        dataset = Computed(10**5, lambda index: time.sleep(0.02) or index)
        loader = DataLoader(dataset, None, num_workers="auto")
        for want, got in enumerate(loader):
            assert want == got
            if want > 200 and "could start" in loader.stats().auto_workers:
                break
        assert 2 < loader.num_workers < 8
    """
    run(script(tmp_path, source))


def test_the_share_of_the_machine(tmp_path):
    source = """
        from shmloader._base import machine
        all_cores, spare = machine.cores(), machine.spare_memory()
        os.environ["LOCAL_WORLD_SIZE"] = "4"
        assert machine.cores() == all_cores / 4
        assert 0 < machine.spare_memory() < spare / 2
        del os.environ["LOCAL_WORLD_SIZE"]
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        assert machine.cores() <= 1
        assert len(iter(DataLoader(Computed(9, identity), num_workers="auto"))._workers) == 1
    """
    run(script(tmp_path, source))


def test_short_memory_stops_the_growth(monkeypatch):
    monkeypatch.setattr(machine, "spare_memory", lambda: -1)
    loader = DataLoader(Computed(10**5, lambda _: time.sleep(0.02) or 0), num_workers="auto")
    batches, counts = iter(loader), []
    for _ in range(60):
        next(batches), counts.append(loader.num_workers)
    assert max(counts) <= 2
    assert loader.stats().auto_workers == "1 worker: memory is short"


def test_inside_another_loaders_worker_and_under_check():
    inner = DataLoader(Computed(3, identity), None, num_workers="auto")
    assert list(DataLoader(Computed(1, lambda _: list(inner)), None, num_workers=1)) == [[0, 1, 2]]
    assert check(inner).ok


def test_another_word_is_refused():
    with pytest.raises(TypeError, match='an int or "auto"'):
        DataLoader(range(3), num_workers="4")
