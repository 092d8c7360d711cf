"""prefetch_next_epoch. The oracle is the same program without it, or stock's."""

import itertools
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import types
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler, Sampler, SubsetRandomSampler, WeightedRandomSampler

from shmloader import DataLoader, StatefulDataLoader, WorkerDiedError, check, get_batch_info
from support.compare import assert_same, random_streams, seed_everything
from support.datasets import Computed, Counting, Sharded, draws, filled, identity
from support.depth import examples
from support.processes import eventually, pids_of, run, script

PERSISTENT = {"num_workers": 2, "persistent_workers": True}
EARLY = {**PERSISTENT, "prefetch_next_epoch": True}
NOT_PERSISTENT = {"num_workers": 2, "prefetch_next_epoch": True}
MODULES_GENERATOR = np.random.default_rng()
MODULES_ORDER = []


class Scaled:
    def __init__(self):
        self.scale, self.offset = 1, torch.zeros(()).share_memory_()
        self.level, self.order = multiprocessing.Value("i", 0), list(range(14))

    def __len__(self):
        return 14

    def __getitem__(self, index):
        info = get_batch_info()
        shared = float(self.offset) + self.level.value
        return *draws(index), self.scale, shared, info.epoch, info.batch_index, info.param or 0

    def shuffle(self):
        random.shuffle(self.order)


class AdvancesItself(Sampler):
    def __init__(self):
        self.epoch, self.rng = 0, np.random.default_rng(0)

    def __iter__(self):
        self.epoch += 1
        return iter(np.roll(self.rng.permutation(14), self.epoch).tolist())


class UsesGlobals:
    def __iter__(self):
        return iter(MODULES_GENERATOR.permutation(np.random.permutation(14)).tolist())


class ShufflesTheDataset:
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        self.dataset.shuffle()
        yield from self.dataset.order


ORDERS = {
    "sequential": lambda data: {},
    "own generator": lambda data: {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
    "weighted": lambda data: {
        "sampler": WeightedRandomSampler([1.0] * 14, 14, generator=torch.Generator())
    },
    "a list": lambda data: {"sampler": list(range(14))},
    "distributed": lambda data: {"sampler": DistributedSampler(data, 2, 1)},
    "advances itself": lambda data: {"sampler": AdvancesItself()},
    "uses globals": lambda data: {"sampler": UsesGlobals()},
    "shuffles the dataset": lambda data: {"sampler": ShufflesTheDataset(data)},
}
# With the option, these draw from a generator of the loader's own.
FROM_THE_GLOBAL_GENERATOR = {
    "shuffled": lambda data: {"shuffle": True},
    "a subset": lambda data: {"sampler": SubsetRandomSampler(range(14))},
}
STEPS = {
    "nothing": lambda loader, epoch: None,
    "set_epoch": lambda loader, epoch: loader.set_epoch(epoch),
    "jump": lambda loader, epoch: loader.set_epoch(7 * epoch),
    "draw": lambda loader, epoch: torch.rand(epoch + 1),
    "seed": lambda loader, epoch: seed_everything(epoch),
    "attribute": lambda loader, epoch: setattr(loader.dataset, "scale", epoch),
    "shared tensor": lambda loader, epoch: loader.dataset.offset.add_(1),
    "shared value": lambda loader, epoch: setattr(loader.dataset.level, "value", epoch),
    "reverse": lambda loader, epoch: getattr(loader.sampler, "reverse", int)(),
    "close": lambda loader, epoch: loader.close(),
    "load": lambda loader, epoch: (
        hasattr(loader, "state_dict") and loader.load_state_dict(loader.state_dict())
    ),
}


def play(cls, order, program, has_param=False, **options):
    seed_everything(0)
    MODULES_GENERATOR.bit_generator.state = np.random.default_rng(0).bit_generator.state
    data, calls, got = Scaled(), itertools.count(), []
    if not any(step.startswith("shared") for step, _ in program):  # Or there is no head start.
        data.offset, data.level = 0, types.SimpleNamespace(value=0)
    if has_param:
        options["batch_param_fn"] = lambda rng: next(calls) + rng.random()
    with cls(data, 2, **ORDERS[order](data), num_workers=2, **options) as loader:
        for epoch, (step, limit) in enumerate(program):
            STEPS[step](loader, epoch)
            got.append(list(itertools.islice(loader, limit)))
            got.append(random_streams() if limit is None else None)
    return got


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=examples(40))
@given(
    st.sampled_from([DataLoader, StatefulDataLoader]),
    st.sampled_from(list(ORDERS)),
    st.lists(
        st.tuples(st.sampled_from(list(STEPS)), st.sampled_from([None, None, 2, 5, 7])),
        min_size=3,
        max_size=4,
    ),
    st.booleans(),
    st.booleans(),
)
def test_with_a_batch_seed_nothing_differs(cls, order, program, has_param, persistent):
    options = {"batch_seed": 1, "persistent_workers": persistent, "has_param": has_param}
    want = play(cls, order, program, **options)
    assert_same(play(cls, order, program, **options, prefetch_next_epoch=True), want)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("step", ["nothing", "draw", "seed"])
def test_without_one_the_streams_are_those_of_stocks_persistent_workers(step):
    def epochs(cls, **options):
        seed_everything(0)
        options.update(num_workers=2, persistent_workers=True, generator=torch.Generator())
        loader = cls(Computed(14, draws), 2, True, **options)
        return [(STEPS[step](loader, epoch), list(loader))[1] for epoch in range(4)]

    assert_same(epochs(DataLoader, prefetch_next_epoch=True), epochs(torch.utils.data.DataLoader))


@pytest.mark.parametrize("cls", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("order", [*list(ORDERS)[:5], *FROM_THE_GLOBAL_GENERATOR])
def test_torchs_samplers_get_a_head_start_whatever_the_loop_draws(cls, order):
    data, begun = Computed(14, draws), []
    validation = DataLoader(range(4), **EARLY)
    options = (ORDERS | FROM_THE_GLOBAL_GENERATOR)[order](data)
    with cls(data, 2, **options, **EARLY) as loader, validation:
        for epoch in range(4):
            loader.set_epoch(epoch)
            for _ in loader:
                torch.nn.functional.dropout(torch.ones(epoch + 1))
            assert [int(batch) for batch in validation] == [0, 1, 2, 3]
            begun.append(
                (loader.stats().batches_begun_early, validation.stats().batches_begun_early)
            )
    assert begun == [(0, 0), (4, 4), (4, 4), (4, 4)]


@pytest.mark.parametrize("order", FROM_THE_GLOBAL_GENERATOR.values(), ids=FROM_THE_GLOBAL_GENERATOR)
def test_the_loaders_own_generator_follows_the_seed_and_gives_each_epoch_its_order(order):
    def epochs(seed):
        torch.manual_seed(seed)
        with DataLoader(range(14), None, **order(None), **EARLY) as loader:
            orders = [tuple(loader) for _ in range(3)]
            assert loader.sampler.generator is None
        return orders

    assert epochs(0) == epochs(0)
    assert len({*epochs(0), *epochs(1)}) == 6


class Logged(Sampler):
    def __init__(self, path):
        self.path = path

    def __iter__(self):
        with open(self.path, "a") as file:
            file.write("x")
        return iter(range(8))


@pytest.mark.parametrize("cls", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("name", ["sampler", "batch_param_fn"])
def test_the_users_code_runs_once_an_epoch_on_the_same_workers(tmp_path, cls, name):
    logged, pids = Logged(tmp_path / "log"), set()
    code = logged if name == "sampler" else lambda rng: next(iter(logged))
    with cls(range(8), 8, **{name: code}, **EARLY) as loader:
        for _ in range(3):
            pids.update(pids_of(batches := iter(loader)))
            assert len(list(batches)) == 1
        assert name in loader.stats().no_head_start in str(loader.stats())
    assert (logged.path.read_text(), len(pids)) == ("xxx", 2)


class SetsTheScale:
    epoch = 0

    def __init__(self, data):
        self.data = data

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.data.scale = self.epoch
        return iter([[0, 1], [2, 3]])


class SetsTheLevel(SetsTheScale):
    def __iter__(self):
        self.data.level.value = self.epoch
        yield from [[0, 1], [2, 3]]


@pytest.mark.filterwarnings("ignore:prefetch_next_epoch needs")
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("cls", [SetsTheScale, SetsTheLevel])
def test_a_sampler_that_changes_the_dataset_has_its_usual_effect(cls, persistent):
    def program(**options):
        data, got = Scaled(), []
        options.update(num_workers=2, persistent_workers=persistent, batch_seed=0)
        with DataLoader(data, batch_sampler=cls(data), **options) as loader:
            for epoch in range(4):
                loader.set_epoch(epoch)
                got.append(list(loader))
                time.sleep(0.05)  # The guessed batches are loaded.
        return got

    assert_same(program(prefetch_next_epoch=True), program())


@pytest.mark.filterwarnings("ignore:prefetch_next_epoch needs")
def test_without_persistent_workers_settings_that_change_between_epochs_take_effect():
    dataset = Computed(6, lambda index: time.sleep(0.1 * (index == 0)) or index)
    with DataLoader(dataset, None, in_order=False, **NOT_PERSISTENT) as loader:
        list(loader)
        loader.in_order = True
        assert list(loader) == list(range(6))
        loader.num_workers = 1
        assert len(pids_of(iter(loader))) == 1


def test_the_same_workers_load_ahead_no_more_than_the_usual_prefetch_and_nothing_twice(tmp_path):
    def load(index):
        with open(tmp_path / "loads", "a") as file:
            file.write("x")
        return filled(index)

    def loads():
        return (tmp_path / "loads").stat().st_size

    pids = set()
    with DataLoader(Computed(20, load), 2, True, **EARLY) as loader:
        for epoch in range(3):
            batches = iter(loader)
            pids.update(pids_of(batches))
            for number, _ in enumerate(batches, 1):
                assert loads() <= 20 * epoch + 2 * (number + 4)
            assert eventually(lambda epoch=epoch: loads() == 20 * (epoch + 1) + 8)
    assert len(pids) == 2


@pytest.mark.parametrize("options", [{}, {"fetch_concurrency": 2}, {"in_order": False}])
@pytest.mark.parametrize("fault", ["raises", "crashes"])
def test_a_fault_in_work_that_is_thrown_away_is_never_raised(fault, options):
    def load(index):
        if get_batch_info().epoch == 1:
            os.kill(os.getpid(), signal.SIGKILL) if fault == "crashes" else 1 / 0
        return index

    with (
        warnings.catch_warnings(),
        DataLoader(Computed(9, load), None, **EARLY, **options) as loader,
    ):
        warnings.simplefilter("error", RuntimeWarning)
        for epoch in (0, 5, 0):
            loader.set_epoch(epoch)
            assert sorted(loader) == list(range(9))
        loader.set_epoch(1)
        with pytest.raises(WorkerDiedError if fault == "crashes" else ZeroDivisionError):
            list(loader)


def test_an_error_in_work_that_is_used_comes_at_its_place():
    dataset = Computed(6, lambda index: 1 // (get_batch_info().epoch * index != 1))
    with DataLoader(dataset, None, **EARLY) as loader:
        assert len(list(loader)) == 6
        batches = iter(loader)
        next(batches)
        with pytest.raises(ZeroDivisionError):
            next(batches)
        assert (len(list(batches)), loader.stats().batches_begun_early) == (4, 4)


@pytest.mark.parametrize("held", ["an open file", "a huge tensor"])
def test_what_a_dataset_holds_need_not_be_readable(held):
    dataset, pids = Computed(8, identity), set()
    with open(__file__) as file:
        dataset.held = file if held == "an open file" else torch.zeros(1).expand(1 << 40)
        with DataLoader(dataset, 2, **EARLY) as loader:
            for _ in range(3):
                pids.update(pids_of(batches := iter(loader)))
                assert torch.cat(list(batches)).tolist() == list(range(8))
            stats = loader.stats()
    assert (len(pids), stats.batches_begun_early, stats.no_head_start) == (2, 4, None)


@pytest.mark.parametrize("shuffle", [False, True])
def test_without_persistent_workers_each_epoch_is_stocks_and_one_warning_says_so(shuffle):
    def epochs(cls, **options):
        seed_everything(0)
        loader = cls(Computed(14, draws), 2, shuffle, **options)
        got = [(list(loader), random_streams()) for _ in range(3)]
        return [*got, list(zip(loader, loader, strict=True))], loader

    with pytest.warns(UserWarning, match="needs persistent_workers=True") as caught:
        got, loader = epochs(DataLoader, **NOT_PERSISTENT)
    assert [each.filename for each in caught if "persistent" in str(each.message)] == [__file__]
    assert_same(got, epochs(torch.utils.data.DataLoader, num_workers=2)[0])
    assert (loader.persistent_workers, loader.prefetch_next_epoch) == (False, True)
    assert loader.stats().batches_begun_early == 0
    assert "persistent_workers=True" in loader.stats().no_head_start


@pytest.mark.parametrize("workers", [2, "auto"])
@pytest.mark.parametrize("cls", [DataLoader, StatefulDataLoader])
def test_without_persistent_workers_the_option_changes_nothing(cls, workers):
    def epochs(**options):
        seed_everything(0)
        loader = cls(Computed(14, draws), 2, True, num_workers=workers, batch_seed=0, **options)
        return [(list(loader), random_streams()) for _ in range(3)]

    with pytest.warns(UserWarning, match="needs persistent_workers=True") as caught:
        got = epochs(prefetch_next_epoch=True)
    assert sum("persistent" in str(each.message) for each in caught) == 1
    assert_same(got, epochs())


class AddsItsEpoch:
    """As Hugging Face's datasets do, it keeps its epoch in a tensor that workers may share."""

    def __init__(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index + 10 * int(self.epoch[0])


@pytest.mark.parametrize(
    ("method", "make"),
    [
        pytest.param("fork", lambda: torch.zeros(1), id="copied by fork"),
        pytest.param("fork", lambda: torch.zeros(1).share_memory_(), id="shared, fork"),
        pytest.param("spawn", lambda: torch.zeros(1).share_memory_(), id="shared, spawn"),
        pytest.param("spawn", lambda: torch.zeros(1 << 20), id="shared by spawn"),
    ],
)
def test_an_epoch_in_a_tensor_reaches_the_workers_as_it_reaches_stocks(method, make):
    def epochs(cls, **options):
        data, got = AddsItsEpoch(make()), []
        options.update(num_workers=1, persistent_workers=True, multiprocessing_context=method)
        loader = cls(data, 2, **options)
        for epoch in range(3):
            data.epoch.fill_(epoch)
            got.append(list(loader))
            time.sleep(0.05)  # A head start would load its batches now.
        return got

    assert_same(epochs(DataLoader, prefetch_next_epoch=True), epochs(torch.utils.data.DataLoader))


def test_shared_memory_is_never_read_before_its_epoch():
    data = Scaled()
    with DataLoader(data, 2, **EARLY) as loader:
        for _ in range(3):
            assert {level for batch in loader for level in batch[5].tolist()} == {0}
            data.level.value = 1  # As for validation.
            time.sleep(0.05)
            data.level.value = 0
        assert "shared memory" in loader.stats().no_head_start


def test_guessing_a_shuffle_rewinds_no_generator_under_another_thread():
    drawn, done = [], threading.Event()

    def draw():
        while not done.is_set():
            drawn.append(int(torch.randint(2**62, ())))

    with DataLoader(range(50_000), 12_500, True, **EARLY) as loader, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        list(loader)
        (thread := threading.Thread(target=draw)).start()
        for _ in range(5):
            list(loader)
        done.set()
        thread.join()
    assert len(set(drawn)) == len(drawn) > 0


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_start_methods(method):
    dataset = torch.utils.data.TensorDataset(torch.arange(12))
    with DataLoader(dataset, 2, True, **EARLY, multiprocessing_context=method) as loader:
        for _ in range(3):
            assert sorted(torch.cat([batch for (batch,) in loader]).tolist()) == list(range(12))
        assert loader.stats().batches_begun_early == 4


def test_a_state_saved_while_it_works_ahead_resumes_exactly():
    def make(**options):
        torch.manual_seed(0)
        return StatefulDataLoader(Computed(12, draws), 2, True, batch_seed=0, **options)

    plain = make()
    want = [list(plain) for _ in range(3)]
    with make(**EARLY) as first, make(**EARLY) as second:
        list(first)
        assert_same(list(itertools.islice(first, 5)), want[1][:5])
        second.load_state_dict(first.state_dict())
        assert_same([list(second), list(second)], [want[1][5:], want[2]])


def test_exit_does_not_wait_for_the_next_epoch(tmp_path):
    source = """
        def load(index):
            time.sleep(1000 * shmloader.get_batch_info().epoch)
            return index
        loader = DataLoader(
            Computed(8, load), num_workers=2, persistent_workers=True, prefetch_next_epoch=True
        )
        print(len(list(loader)))
    """
    result = run(script(tmp_path, source))
    assert (result.stdout, result.stderr) == ("8\n", "")


def test_check_is_not_disturbed():
    assert check(DataLoader(range(8), 2, **EARLY)).ok


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DataLoader(range(4), prefetch_next_epoch=True), "needs num_workers > 0"),
        (lambda: DataLoader(Sharded(4, identity), **EARLY), "cannot be put back"),
        (lambda: DataLoader(range(4), num_workers=1, prefetch_next_epoch="yes"), "must be a bool"),
        (lambda: StatefulDataLoader(Remembers(4, identity), **EARLY), "would be inexact"),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


class Remembers(Computed):
    place = 0
    state_dict, load_state_dict = Counting.state_dict, Counting.load_state_dict


SHARD = {"scale": 0}


class Reloaded:
    shard = None

    def __len__(self):
        return 4

    @property
    def offset(self):
        from epoch_settings import OFFSET

        return sum([SHARD[key] for key in ["scale"]]) + int(os.environ.get("OFFSET", 0)) + OFFSET

    def __getitem__(self, index):
        return int(self.shard[index]) + self.offset


@pytest.mark.filterwarnings("ignore:prefetch_next_epoch needs")
@pytest.mark.parametrize(
    "change", ["a tensor at the old one's address", "a global", "a view", "environ", "a module"]
)
def test_without_persistent_workers_every_change_reaches_the_next_epoch(change, monkeypatch):
    module = types.ModuleType("epoch_settings")
    module.OFFSET = 0
    monkeypatch.setitem(sys.modules, module.__name__, module)
    dataset, seen = Reloaded(), []
    dataset.shard, SHARD["scale"] = torch.zeros(1000), 0
    with DataLoader(dataset, 4, **NOT_PERSISTENT) as loader:
        for epoch in range(6):
            if change == "a global":
                SHARD["scale"] = epoch
            elif change == "a module":
                module.OFFSET = epoch
            elif change == "environ":
                monkeypatch.setenv("OFFSET", str(epoch))
            elif change == "a view":
                dataset.shard.numpy()[:4] = epoch
            else:
                dataset.shard = None
                dataset.shard = torch.full((1000,), epoch)
            seen += [batch.tolist() for batch in loader]
    assert seen == [[epoch] * 4 for epoch in range(6)]


def test_a_wrong_guess_that_never_ends_is_no_timeout(tmp_path):
    def load(index):
        if get_batch_info().epoch == 1:
            (tmp_path / "started").touch()
            time.sleep(1000)
        return index

    with DataLoader(Computed(2, load), 2, timeout=2, **EARLY) as loader:
        loader.set_epoch(0)
        list(loader)
        assert eventually((tmp_path / "started").exists)
        loader.set_epoch(5)
        assert [batch.tolist() for batch in loader] == [[0, 1]]
