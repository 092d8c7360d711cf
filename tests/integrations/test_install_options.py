"""`install(**options)` gives our options to loaders that other code builds."""

import os
import threading
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

import shmloader
from support.compare import assert_same, seed_everything
from support.datasets import Computed, Counting, draws
from support.processes import run, script

pytestmark = pytest.mark.patches


@pytest.fixture(autouse=True)
def uninstalled_afterwards():
    yield
    shmloader.uninstall()


def described(index):
    is_on_a_thread = threading.current_thread() is not threading.main_thread()
    return index, shmloader.get_batch_info().param or 0, is_on_a_thread


@pytest.mark.filterwarnings("ignore:A bad sample")
@pytest.mark.parametrize(
    ("options", "sample"),
    [
        ({"batch_seed": 3, "max_worker_restarts": 1, "initial_ring_bytes": 1 << 20}, draws),
        ({"batch_param_fn": lambda rng: rng.random(), "fetch_concurrency": 2}, described),
        ({"max_bad_samples": 1, "device": "cpu"}, lambda index: index or None),
        ({"prefetch_next_epoch": True}, int),
    ],
)
def test_a_stock_loader_gives_what_ours_gives_with_those_options(options, sample):
    def epochs(cls, **own):
        seed_everything(0)
        own["persistent_workers"] = "prefetch_next_epoch" in options
        loader = cls(Computed(12, sample), 2, shuffle=True, num_workers=2, **own)
        return [*loader, *loader, *loader], shmloader.stats(loader).batches_begun_early > 0

    want = epochs(shmloader.DataLoader, **options)
    assert want[1] == ("prefetch_next_epoch" in options)
    shmloader.install(**options)
    assert_same(epochs(DataLoader), want)
    assert_same(epochs(shmloader.DataLoader), want)


@pytest.mark.filterwarnings("ignore:.*needs persistent_workers")
def test_without_persistent_workers_an_installed_head_start_leaves_stocks_epochs():
    def epochs():
        seed_everything(0)
        loader = DataLoader(Computed(12, draws), 2, shuffle=True, num_workers=2)
        return [*loader, *loader, *zip(loader, loader, strict=True)]

    want = epochs()
    shmloader.install(prefetch_next_epoch=True)
    assert_same(epochs(), want)


def test_a_loaders_own_setting_wins_and_later_calls_add_up():
    def first(cls=shmloader.DataLoader, **own):
        return next(iter(cls(Computed(2, draws), 2, **own)))

    one, two = first(batch_seed=1), first(batch_seed=2)
    shmloader.install(batch_seed=1)
    shmloader.install(max_worker_restarts=1)
    assert_same([first(DataLoader), first(batch_seed=2)], [one, two])
    shmloader.install(batch_seed=2)
    assert_same(first(DataLoader), two)


class Counted(Computed):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    ("option", "make", "reason"),
    [
        ("fetch_concurrency", lambda: DataLoader(Counting(2, int)), "needs a map-style dataset"),
        ("prefetch_next_epoch", lambda: DataLoader(Computed(2, int)), "needs num_workers > 0"),
        ("prefetch_next_epoch", lambda: DataLoader(range(2), num_workers=1), "persistent_workers"),
        ("fetch_concurrency", lambda: shmloader.StatefulDataLoader(Counted(2, int)), "state_dict"),
    ],
)
def test_a_loader_that_an_option_does_not_fit_runs_without_it_and_says_so_once(
    option, make, reason
):
    shmloader.install(**{option: True if option == "prefetch_next_epoch" else 2})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # Python 3.12 and later warn at each fork while a thread of an earlier test is alive.
        warnings.filterwarnings("ignore", r".*use of fork\(\) may lead", DeprecationWarning)
        loader = make()
        assert torch.cat([*loader, *loader]).tolist() == [0, 1, 0, 1]
    (warning,) = caught
    assert f"runs without the {option}" in str(warning.message)
    assert reason in str(warning.message)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fetch_concurency": 2}, "not one of shmloader's options, which are.*fetch_concurrency"),
        ({"num_workers": 2}, "where the loader is built"),
        ({"fetch_concurrency": 0}, "fetch_concurrency"),
        ({"prefetch_next_epoch": "yes"}, "must be a bool"),
        ({"device": "nowhere"}, "not available"),
    ],
)
def test_a_bad_option_is_an_error_at_once_and_installs_nothing(options, message):
    before = dict(vars(DataLoader)), dict(os.environ)
    with pytest.raises((TypeError, ValueError), match=message):
        shmloader.install(**options)
    assert (dict(vars(DataLoader)), dict(os.environ)) == before


def test_uninstall_undoes_everything():
    def look():
        iterator = torch.utils.data.dataloader._BaseDataLoaderIter
        return dict(vars(DataLoader)), dict(vars(iterator)), dict(os.environ)

    before = look()
    shmloader.install(max_bad_samples=1)
    shmloader.install(batch_seed=1)
    shmloader.uninstall()
    assert look() == before
    with pytest.raises(ZeroDivisionError):
        list(shmloader.DataLoader(Computed(1, lambda index: 1 // index)))


@pytest.mark.long
def test_the_options_reach_a_new_interpreter(tmp_path):
    source = """
        import subprocess
        shmloader.install(batch_param_fn=lambda rng: 5, fetch_concurrency=2)
        subprocess.run([sys.executable, "child.py"], check=True)
    """
    (tmp_path / "child.py").write_text(
        "import sys, threading, torch\n"
        "class Data:\n"
        "    def __len__(self): return 1\n"
        "    def __getitem__(self, index):\n"
        "        is_main = threading.current_thread() is threading.main_thread()\n"
        "        return sys.modules['shmloader'].get_batch_info().param, is_main\n"
        "print(*torch.utils.data.DataLoader(Data(), None))\n"
    )
    assert run(script(tmp_path, source), cwd=tmp_path).stdout == "[5, False]\n"
