"""Mistakes that show between workers or epochs, each beside its correct twin."""

import functools
import http.client
import multiprocessing
import os
import socket
import sqlite3
import time
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils import data

import shmloader
from shmloader._base import machine


@pytest.fixture(params=[shmloader.DataLoader, data.DataLoader], ids=["ours", "stock"])
def cls(request):
    return request.param


def found(loader):
    return {finding.kind: finding.cause for finding in shmloader.check(loader).findings}


class Plain(data.Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        self.touch(index)
        return index

    def touch(self, index):
        pass


class DictCache(Plain):
    def __init__(self):
        self.kept = {}

    def touch(self, index):
        self.kept.setdefault(index, torch.ones(2))


class ListCache(Plain):
    def __init__(self):
        self.kept = [None] * 48

    def touch(self, index):
        self.kept[index] = np.ones(2)


class ArrayCache(Plain):
    def __init__(self):
        self.kept = np.zeros((48, 100))

    def touch(self, index):
        self.kept[index] = 1


class SharedCache(ArrayCache):
    def __init__(self):
        self.kept = torch.zeros(48, 100).share_memory_()


class Memoised(Plain):
    @functools.cache  # noqa: B019
    def __getitem__(self, index):
        return index


class Counts(Plain):
    kept = 0

    def touch(self, index):
        self.kept += 1


class CountsLabels(Plain):
    def __init__(self):
        self.kept = Counter()

    def touch(self, index):
        self.kept[index % 2] += 1


class CountsInFull(Counts):
    def touch(self, index):
        self.kept = self.kept + 1


class CountsWithGet(DictCache):
    def touch(self, index):
        self.kept[index % 2] = self.kept.get(index % 2, 0) + 1


class Picture:
    """As PIL's images are."""

    __array_interface__ = None

    def close(self):
        pass


class PictureCache(DictCache):
    def touch(self, index):
        self.kept[index] = Picture()


class OpensOnFirstUse(Plain):
    def __init__(self):
        self.table, self.files, self.pid, self.last = None, {}, 0, 0

    def touch(self, index):
        self.table, self.pid, self.last = self.table or list(range(99)), os.getpid(), index + 1
        self.files[index] = open(os.devnull)  # noqa: SIM115


CACHES = [DictCache, ListCache, ArrayCache, PictureCache, Memoised]


@pytest.mark.parametrize("make", [*CACHES, Counts, CountsInFull, CountsWithGet, CountsLabels])
def test_what_workers_fill_is_lost(cls, make):
    cause = found(cls(data.Subset(make(), range(48)), 4, num_workers=2))["lost_in_workers"]
    assert cause.startswith("dataset.dataset." + ("__getitem__" if make is Memoised else "kept"))
    assert found(cls(make(), 4)) == {}


def test_what_lasts_or_is_set_up_once_is_not(cls):
    cached = shmloader.CachedDataset(Plain(), 1 << 20)
    for dataset in (SharedCache(), OpensOnFirstUse(), cached):
        assert found(cls(dataset, 4, num_workers=2)) == {}
    assert found(cls(DictCache(), 4, num_workers=2, persistent_workers=True)) == {}


class Holds(Plain):
    def __init__(self, open_handle, reopens=False):
        self.handle, self.open_handle, self.reopens = open_handle(), open_handle, reopens

    def touch(self, index):
        if self.reopens:
            self.inherited, self.handle, self.reopens = (
                [self.handle.close],
                self.open_handle(),
                False,
            )


HANDLES = {
    "SQLite": lambda: sqlite3.connect(":memory:"),
    "socket": socket.socket,
    "HTTP": lambda: http.client.HTTPConnection("127.0.0.1", 9),  # It never connects.
}


@pytest.mark.parametrize(
    ("options", "is_closed", "is_unsafe"),
    [({}, False, True), ({}, True, False), ({"readonly": True, "lock": False}, False, False)],
)
def test_lmdb_is_unsafe_while_it_holds_locks(tmp_path, options, is_closed, is_unsafe):
    lmdb = pytest.importorskip("lmdb")
    lmdb.open(str(tmp_path)).close()
    dataset = Holds(lambda: lmdb.open(str(tmp_path), **options))
    if is_closed:
        dataset.handle.close()
    kinds = list(found(shmloader.DataLoader(dataset, 4, num_workers=2)))
    assert kinds == ["unsafe_handle"] * is_unsafe
    dataset.handle.close()


@pytest.mark.parametrize("open_handle", HANDLES.values(), ids=HANDLES)
def test_a_handle_from_before_the_fork(cls, open_handle):
    dataset = Holds(open_handle)
    assert "dataset.handle is a" in found(cls(dataset, 4, num_workers=2))["unsafe_handle"]
    assert found(cls(dataset, 4)) == {}
    dataset.reopens = True
    assert found(cls(dataset, 4, num_workers=2)) == {}
    dataset.handle.close()


def test_a_closed_handle_is_harmless(cls):
    (dataset := Holds(HANDLES["SQLite"])).handle.close()
    assert found(cls(dataset, 4, num_workers=2)) == {}


def test_an_attribute_is_not_judged_by_its_name(cls):
    dataset = Plain()
    dataset.blocks = dataset.database = dataset.session = [1]
    assert found(cls(dataset, 4, num_workers=2)) == {}


def test_a_class_whose_module_is_no_string(cls):
    dataset = Plain()
    dataset.function = type("CythonFunction", (), {"__module__": property()})()
    assert found(cls(dataset, 4, num_workers=2)) == {}


class HasEpoch(Plain):
    def __init__(self):
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch


class SharesEpoch(Plain):
    def __init__(self):
        self.epoch = multiprocessing.Value("i", 0)

    def set_epoch(self, epoch):
        self.epoch.value = epoch


class GetsEpochLater(Plain):
    def set_epoch(self, epoch):
        self.epoch = epoch


class AddsToSharedEpoch(Plain):
    def __init__(self):
        self.epoch = torch.zeros(()).share_memory_()

    def set_epoch(self, epoch):
        self.epoch += epoch - self.epoch


@pytest.mark.parametrize("make", [HasEpoch, GetsEpochLater, SharesEpoch, AddsToSharedEpoch])
@pytest.mark.parametrize("options", [{}, {"fetch_concurrency": 2, "prefetch_next_epoch": True}])
def test_set_epoch_does_not_reach_persistent_workers(make, options):
    dataset = data.Subset(make(), range(48))
    options = {**options, "num_workers": 1, "persistent_workers": True}
    with shmloader.DataLoader(dataset, 4, **options) as loader:
        first = next(batches := iter(loader))
        assert found(loader) == {}
        dataset.dataset.set_epoch(1)
        is_stale = make in (HasEpoch, GetsEpochLater)
        assert list(found(loader)) == (["stale_attribute"] if is_stale else [])
        assert torch.cat([first, *batches]).tolist() == list(range(48))


def test_persistent_workers_need_not_see_the_callers_cache():
    with shmloader.DataLoader(DictCache(), 4, num_workers=1, persistent_workers=True) as loader:
        list(loader)
        loader.dataset[0]
        assert found(loader) == {}


def test_a_change_since_the_persistent_workers_started():
    dataset = SharesEpoch()
    dataset.crop_size = 64
    with shmloader.DataLoader(dataset, 4, num_workers=1, persistent_workers=True) as loader:
        list(loader)
        dataset.set_epoch(1)
        assert found(loader) == {}
        dataset.crop_size = 128
        assert "dataset.crop_size has changed" in found(loader)["stale_attribute"]
        loader.close()
        assert found(loader) == {}


@pytest.mark.parametrize(("shuffle", "sets"), [(True, False), (True, True), (False, False)])
def test_a_sampler_whose_epoch_stays(shuffle, sets):
    sampler = data.DistributedSampler(range(8), 2, 0, shuffle)
    loader = shmloader.DataLoader(range(8), sampler=sampler)
    next(iter(loader))  # A look at one batch is no epoch.
    for epoch in range(2):
        assert found(loader) == {}
        sampler.set_epoch(epoch * sets)
        list(loader)
    assert list(found(loader)) == ["fixed_order"] * (shuffle and not sets)


class Waits(Plain):
    def touch(self, index):
        time.sleep(0.05)


def test_threads_far_above_the_cores(cls, monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 2)
    loader = cls(Plain(), 4, num_workers=2, worker_init_fn=lambda _: torch.set_num_threads(8))
    assert "2 workers with 8 computing threads each" in found(loader)["too_many_threads"]
    assert found(cls(Waits(), 4, num_workers=8)) == {}


def test_a_clean_report_says_what_it_looked_for(cls):
    alone, with_workers = (str(shmloader.check(cls(Plain(), 4, num_workers=n))) for n in (0, 1))
    assert "a batch that differs from its samples" in alone
    assert "before the fork" in with_workers
    assert "before the fork" not in alone
