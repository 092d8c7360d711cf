"""The verdict on real loops, each of which has one plain fault."""

import itertools
import random
import re
import time

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate, get_worker_info

import shmloader
from shmloader import CachedDataset, DataLoader
from shmloader._base import machine
from support.datasets import Computed, Sharded, filled, identity


def spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def waits(index):
    return time.sleep(0.02) or index


def computes(index):
    return spin(0.004) or filled(index)


def reseeds(index):
    random.seed(index)
    return waits(index)


def verdict_of(loader, step_s=0.0, epochs=1):
    for _ in itertools.chain.from_iterable([loader] * epochs):
        time.sleep(step_s)
    return shmloader.stats(loader).verdict


def setting_in(verdict):
    found = re.search(r"Use `(.*?)`", verdict)
    return found and found[1]


def on_a_slow_disk(index):
    return time.sleep(0.06 if get_worker_info().id == 1 else 0.002) or index


def stalls(index):
    if index % 5 < 2:
        time.sleep(0.4 if index in (30, 71) else 0.005)
    return index


class SlowToPickle:
    def __reduce__(self):
        return int, (waits(0),)


# The dataset, the loader's options, the step, words of the verdict, and how its setting starts.
JOBS = {
    "the model": (range(9), {}, 0.05, "The loop is the bottleneck", None),
    "too few": (range(1), {}, 0, "Too few batches", None),
    "cheap": (range(3000), {"num_workers": 2}, 0, "costs less to make", "num_workers=0"),
    "slow start": (
        Computed(8, waits),
        {"num_workers": 2, "worker_init_fn": lambda _: time.sleep(0.5)},
        0.02,
        "Workers start slowly",
        "persistent_workers=True",
    ),
    "pause": (
        Computed(40, waits),
        {"num_workers": 4, "batch_size": 10, "persistent_workers": True},
        0.05,
        "The loop pauses between epochs",
        "prefetch_next_epoch=True",
    ),
    "pause, with new workers": (
        Computed(40, waits),
        {"num_workers": 4, "batch_size": 10},
        0.05,
        "The loop pauses between epochs",
        "persistent_workers=True, prefetch_next_epoch=True",
    ),
    "storage": (Computed(30, waits), {}, 0.004, "waits for storage", "fetch_concurrency="),
    "storage, in a short epoch": (
        Computed(80, waits),
        {"num_workers": 2, "batch_size": 20, "persistent_workers": True},
        0,
        "waits for storage",
        "fetch_concurrency=",
    ),
    "straggler": (
        Computed(60, on_a_slow_disk),
        {"num_workers": 3},
        0.001,
        "Worker 1 is a straggler",
        "in_order=False",
    ),
    "a few slow samples, among short stalls": (
        Computed(100, stalls),
        {"num_workers": 2},
        0.01,
        "A few samples are slow",
        "prefetch_factor=",
    ),
    "the sampler": (
        range(20),
        {"sampler": Computed(20, lambda i: range(20)[waits(i)])},
        0,
        "The sampler",
        None,
    ),
    "the hand-off": (
        Computed(20, lambda _: spin(0.001) or SlowToPickle()),
        {"num_workers": 1, "collate_fn": identity},
        0,
        "The hand-off",
        None,
    ),
}


@pytest.mark.parametrize(("dataset", "options", "step_s", "words", "cure"), JOBS.values(), ids=JOBS)
def test_each_cause_gets_a_cure_that_the_loader_takes(dataset, options, step_s, words, cure):
    with DataLoader(dataset, **options) as loader:
        verdict = verdict_of(loader, step_s)
    assert words in verdict
    if cure is None:
        assert setting_in(verdict) is None
    else:
        assert setting_in(verdict).startswith(cure)
        DataLoader(dataset, **options | eval(f"dict({setting_in(verdict)})"))


def test_the_shares_add_up_and_the_bound_follows_from_the_loops_own():
    verdict = verdict_of(DataLoader(Computed(20, waits)), step_s=0.02)
    shares = re.search(r"Of an epoch's time: (.*?)\.", verdict)[1]
    assert sum(map(int, re.findall(r"(\d+)%", shares))) == pytest.approx(100, abs=3)
    own = int(re.search(r"own work (\d+)%", shares)[1]) / 100
    assert float(re.search(r"at most ([\d.]+)x", verdict)[1]) == pytest.approx(1 / own, abs=0.2)


def test_a_loose_bound_is_left_out():
    verdict = verdict_of(DataLoader(Computed(20, waits)), step_s=0.001)
    assert setting_in(verdict).startswith("fetch_concurrency=")
    assert "at most" not in verdict


def test_the_start_is_not_blamed_before_the_length_of_an_epoch_is_known():
    options = {"num_workers": 1, "worker_init_fn": lambda _: time.sleep(0.5)}
    loader = DataLoader(range(100_000), **options)
    for _ in itertools.islice(loader, 5):
        time.sleep(0.05)
    verdict = loader.stats().verdict
    assert "The loop is the bottleneck" in verdict
    assert "Of the time since the first batch" in verdict


def test_threads_are_never_advised_for_an_iterable_dataset():
    verdict = verdict_of(DataLoader(Sharded(30, waits)), 0.004)
    assert "waits for storage" in verdict
    assert "fetch_concurrency" not in verdict


@pytest.mark.patches
def test_advice_of_threads_names_the_condition_on_which_they_are_refused():
    verdict = verdict_of(DataLoader(dataset := Computed(30, reseeds)), 0.004)
    assert "seeds no shared generator" in verdict
    with pytest.raises(ValueError, match="a generator that all threads share"):
        list(DataLoader(dataset, **eval(f"dict({setting_in(verdict)})")))


@pytest.fixture
def one_core(monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 1)


def augment(sample):
    return sample + torch.rand(1)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "load", [computes, lambda i: augment(computes(i))], ids=["fixed", "random"]
)
def test_a_costly_load_is_told_to_cache_the_fixed_part(load, workers):
    verdict = verdict_of(DataLoader(Computed(128, load), 8, num_workers=workers))
    assert "cache the fixed part" in verdict
    assert 3 < float(re.search(r"takes ([\d.]+) ms to load", verdict)[1]) < 8


def test_a_cache_is_not_advised_again_and_its_misses_are_named_while_it_fills():
    cached = CachedDataset(Computed(64, computes), 1 << 30, lambda sample: spin(0.002) or sample)
    loader = DataLoader(cached, 8)
    filling, filled_up = verdict_of(loader), verdict_of(loader)
    assert "64 reads missed the cache" in filling
    assert "__getitem__ is the bottleneck" in filled_up
    assert "cache" not in filled_up
    assert "cache the fixed part" not in filling


@pytest.mark.parametrize("own_batches", [False, True], ids=["batch_size", "batch_sampler"])
@pytest.mark.parametrize(("rows", "row_bytes"), [(16_384, 256), (1024, 32 << 10), (64, 1 << 20)])
def test_no_cache_is_advised_for_a_memmap(rows, row_bytes, own_batches, tmp_path):
    np.ones((rows, row_bytes), np.uint8).tofile(tmp_path / "rows")
    data = np.memmap(tmp_path / "rows", np.uint8, "r", shape=(rows, row_bytes))
    options = {"batch_size": rows // 16}
    if own_batches:
        options = {"batch_sampler": np.arange(rows).reshape(16, -1).tolist()}
    dataset = Computed(rows, lambda index: np.array(data[index]))
    verdict = verdict_of(DataLoader(dataset, collate_fn=lambda samples: samples, **options))
    assert "__getitem__ is the bottleneck" in verdict
    assert "cache" not in verdict.lower()


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Sharded(32, computes), {}),
        (Computed(32, lambda key: computes(len(key))), {"sampler": ["a key"] * 32}),
        (
            Computed(32, lambda key: computes(len(key))),
            {"sampler": [[0, 1]] * 32, "batch_size": None},
        ),
    ],
    ids=["iterable", "strings", "lists"],
)
def test_no_cache_is_advised_where_it_would_store_nothing(dataset, options):
    verdict = verdict_of(DataLoader(dataset, **options))
    assert "__getitem__ is the bottleneck" in verdict
    assert "cache" not in verdict.lower()


def test_a_slow_collate_is_named_and_no_reason_is_guessed(one_core):
    loader = DataLoader(range(20), collate_fn=lambda rows: spin(0.01) or default_collate(rows))
    verdict = verdict_of(loader)
    assert re.search("Collate is the bottleneck.*cores are full", verdict)
    assert not re.search("copy|cache|fuse", verdict.lower())


def test_directory_is_named_for_a_full_cache_and_for_several_ranks(monkeypatch, tmp_path):
    def verdict(max_bytes, **options):
        return verdict_of(DataLoader(CachedDataset(Computed(64, filled), max_bytes, **options), 8))

    assert "`directory`" not in verdict(1 << 30)
    assert re.search("is full.*`directory`", verdict(1 << 20))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert re.search("4 ranks.*`directory`", verdict(1 << 30))
    assert "`directory`" not in verdict(1 << 30, directory=tmp_path)


@pytest.mark.patches
def test_a_loader_that_a_library_builds_is_told_how_to_get_the_option():
    shmloader.install()
    try:
        verdict = verdict_of(torch.utils.data.DataLoader(Computed(20, waits)), 0.004)
    finally:
        shmloader.uninstall()
    assert setting_in(verdict).startswith("python -m shmloader run --set fetch_concurrency=")


@pytest.mark.patches
def test_a_librarys_loader_is_told_that_the_head_start_needs_persistent_workers():
    shmloader.install()
    try:
        loader = torch.utils.data.DataLoader(Computed(40, waits), 10, num_workers=4)
        verdict = verdict_of(loader, 0.05)
    finally:
        shmloader.uninstall()
    assert setting_in(verdict) == "python -m shmloader run --set prefetch_next_epoch=True"
    assert "persistent_workers=True" in verdict


def test_reading_it_leaves_the_programs_files_alone(tmp_path):
    def load(index):
        log.write(f"{index} "), log.flush() if index == 2 else None
        return waits(source.read(5000)[0])

    (tmp_path / "data").write_bytes(b"".join(bytes([n]) * 5000 for n in range(30)))
    with open(tmp_path / "data", "rb") as source, open(tmp_path / "log", "w") as log:
        batches = iter(loader := DataLoader(Computed(30, load), None))
        got = list(itertools.islice(batches, 10))
        assert "waits for storage" in loader.stats().verdict
        assert got + list(batches) == list(range(30))
    assert (tmp_path / "log").read_text().split() == [str(n) for n in range(30)]
