"""One cache for several processes and runs, in a directory."""

import asyncio
import base64
import fcntl
import json
import multiprocessing
import os
import pickle
import random
import signal
import sqlite3
import sys
import time
import warnings
import zlib
from multiprocessing import forkserver, resource_tracker
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import Subset, get_worker_info

from shmloader import CachedDataset, DataLoader
from shmloader._base import native
from shmloader._datasets import entries, file_store
from support.compare import assert_same
from support.datasets import LARGE, Computed, ComputedInBulk, Later, filled, identity
from support.namespaces import after_mounting, with_shm
from support.processes import baseline, descriptors, run, script, torchrun

SAMPLE_BYTES = LARGE * 4


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def epoch(cached, **options):
    """Checks every sample against the dataset's own, and gives the statistics."""
    loader = DataLoader(cached, 4, collate_fn=list, **options)
    got = [sample for batch in loader for sample in batch]
    assert_same(got, [cached.dataset[index] for index in range(len(cached))])
    return loader.stats().cache


def kept(dataset, folder, max_bytes=1 << 30):
    return CachedDataset(dataset, max_bytes, directory=folder, version="1")


def start(function, *arguments):
    (process := multiprocessing.Process(target=function, args=arguments)).start()
    return process


def test_equal_datasets_share_a_cache_that_ends_with_its_last_user(folder, any_workers):
    # multiprocessing keeps a descriptor for each of its servers, once it has started them.
    resource_tracker.ensure_running()
    if any_workers.get("multiprocessing_context") == "forkserver":
        forkserver.ensure_running()
    before = baseline(descriptors)
    first, second = (CachedDataset(Computed(8, filled), 1e9, directory=folder) for _ in range(2))
    assert epoch(first, **any_workers).hits == 0
    del first
    cache = epoch(second)
    assert (cache.hits, cache.samples, cache.directory) == (8, 8, str(folder))
    assert 8 * SAMPLE_BYTES < cache.bytes < 1.01 * 8 * SAMPLE_BYTES
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())} == {0}
    assert epoch(pickle.loads(pickle.dumps(second))).hits == 8
    del second
    assert baseline(descriptors) == before
    assert not list(folder.iterdir())


@pytest.mark.long
def test_ranks_hit_what_the_others_loaded(tmp_path, folder):
    source = f"""
        torch.distributed.init_process_group("gloo")
        cached = shmloader.CachedDataset(Computed(40, filled), 1e9, directory={str(folder)!r})
        sampler = torch.utils.data.DistributedSampler(cached)
        loader = DataLoader(cached, 4, sampler=sampler, num_workers=1, persistent_workers=True)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            assert torch.cat(list(loader))[:, -1].tolist() == list(sampler)
            torch.distributed.barrier()
        cache = loader.stats().cache
        assert (cache.hits, cache.misses, cache.samples) == (20, 0, 40), cache
        assert "shared through" in str(loader.stats())
        leave_process_group()
    """
    run(torchrun(2, script(tmp_path, source)[1]))
    assert not list(folder.iterdir())


class Scaled:
    def __init__(self, length, scale=1, **others):
        self.length, self.scale = length, scale
        vars(self).update(others)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index * self.scale if index % 3 == 1 else 0  # Most of them are the same in all.


@pytest.mark.parametrize("version", [None, "1"])
@pytest.mark.filterwarnings("error")
def test_different_datasets_never_meet(folder, version):
    whole = Computed(24, float)
    datasets = [Subset(whole, range(12)), Subset(whole, range(12, 24)), Scaled(13), Scaled(12)]
    datasets += [Scaled(12, 2), Computed(12, lambda i: i), Computed(12, lambda i: i % 7)]
    caches = [CachedDataset(each, 1e6, directory=folder, version=version) for each in datasets]
    assert [epoch(each).hits for each in caches] == [0] * len(caches)
    assert [epoch(each).misses for each in caches] == [0] * len(caches)


@pytest.mark.parametrize("freeze", [False, True])
def test_datasets_that_differ_only_in_their_surroundings_never_meet(folder, monkeypatch, freeze):
    dataset, caches = Computed(8, lambda index: f"{os.environ['SPLIT']}{index}"), {}
    with pytest.warns(RuntimeWarning, match="starts afresh|taken the file over"):
        for split in "abab":
            monkeypatch.setenv("SPLIT", split)
            cached = CachedDataset(dataset, 1e6, freeze=freeze, directory=folder)
            epoch(caches.setdefault(split, cached))


def test_where_equality_cannot_be_told_it_asks_for_a_version(folder):
    def make(scale):
        return Scaled(12, scale, database=sqlite3.connect(":memory:"))

    with pytest.raises(ValueError, match="version="):
        CachedDataset(make(1), 1e6, directory=folder)
    assert [epoch(kept(make(scale), folder)).hits for scale in (1, 2, 1, 2)] == [0, 0, 12, 12]


@pytest.mark.parametrize("kind", [Computed, ComputedInBulk])
def test_a_version_keeps_it(folder, kind):
    assert [epoch(kept(kind(9, filled), folder)).hits for _ in range(2)] == [0, 9]
    assert epoch(CachedDataset(kind(9, filled), 1e9, directory=folder, version="../2")).hits == 0
    assert len(list(folder.iterdir())) == 2


def test_a_kept_cache_of_an_async_dataset(folder):
    for hits in (0, 40):
        loader = DataLoader(kept(Later(40, identity), folder), 8, fetch_concurrency=4)
        assert torch.cat(list(loader)).tolist() == list(range(40))
        assert loader.stats().cache.hits == hits
    assert asyncio.run(kept(Later(40, identity), folder)[3]) == 3


def test_frozen_values_are_kept_too(folder):
    noise = Computed(4, lambda _: os.urandom(4))
    runs = [
        list(
            map(
                CachedDataset(noise, 1e6, freeze=True, directory=folder, version="1").__getitem__,
                range(4),
            )
        )
        for _ in range(2)
    ]
    assert runs[0] == runs[1]


@pytest.mark.long
def test_a_later_run_hits_and_an_edit_to_the_code_starts_afresh(tmp_path, folder):
    source = f"""
        class Data:
            def __init__(self):
                self.names, self.rng = set("abcdefg"), np.random.default_rng()
            def __len__(self): return 20
            def __getitem__(self, index): return (SEVENTH if index == 7 else index), self.names

        subset = torch.utils.data.Subset(Data(), range(20))
        cached = shmloader.CachedDataset(subset, 1e6, directory={str(folder)!r}, version="1")
        loader = DataLoader(cached, None)
        print(list(loader)[7][0], loader.stats().cache.hits)
    """
    runs = [
        run(script(tmp_path, source.replace("SEVENTH", value)), PYTHONHASHSEED=str(seed))
        for seed, value in enumerate(["7", "7", "70"])
    ]
    assert [each.stdout for each in runs] == ["7 0\n", "7 20\n", "70 0\n"]
    assert ["starts afresh" in each.stderr for each in runs] == [False, False, True]
    assert len(list(folder.iterdir())) == 1


def test_a_changed_dataset_leaves_nothing_wrong_for_others(folder):
    cached, other = kept(dataset := Scaled(12), folder), kept(Scaled(12), folder)
    list(DataLoader(cached, sampler=[1]))
    dataset.scale = 2
    with pytest.raises(ValueError, match="now gives another sample"):
        list(DataLoader(cached, sampler=[4]))
    epoch(other)


@pytest.mark.parametrize("version", [None, "1"])
@pytest.mark.parametrize("workers", [0, 2])
def test_what_a_changed_dataset_adds_is_read_only_after_the_same_change(folder, version, workers):
    caches = [CachedDataset(Scaled(12), 1e6, directory=folder, version=version) for _ in range(4)]
    for cached, scale in zip(caches, [2, 2, 3, 1], strict=True):
        cached.dataset.scale = scale  # The first, last and middle samples stay as they are.
    assert [epoch(each, num_workers=workers).hits for each in caches] == [0, 12, 0, 0]


def test_a_change_that_does_not_matter_keeps_the_file_filling(folder):
    cached = kept(dataset := Scaled(12), folder)
    cached[1]
    dataset.name = "renamed"
    epoch(cached)
    dataset.name = "renamed again"
    assert epoch(cached).hits == 12


def test_a_handle_from_worker_init_fn_does_not_stop_the_sharing(folder):
    def connect(_):
        get_worker_info().dataset.dataset.database = sqlite3.connect(":memory:")

    caches = [CachedDataset(Scaled(12, database=None), 1e6, directory=folder) for _ in range(2)]
    assert [epoch(each, num_workers=2, worker_init_fn=connect).hits for each in caches] == [0, 12]


class Drawn(Scaled):
    def __getitem__(self, index):
        return self.rng.random()


def test_frozen_datasets_with_other_seeds_never_meet(folder):
    datasets = [Drawn(3, rng=np.random.default_rng(seed)) for seed in (0, 1)]
    caches = [CachedDataset(each, 1e6, freeze=True, directory=folder) for each in datasets]
    for seed, cached in enumerate(caches):
        assert [cached[at] for at in range(3)] == np.random.default_rng(seed).random(3).tolist()


@pytest.mark.parametrize(
    "helper",
    [
        "class L:\n def of(self, i): return NEW if i == 3 else i\nlabel = lambda i: L().of(i)",
        "class L:\n of = staticmethod(lambda i: NEW if i == 3 else i)\nlabel = lambda i: L.of(i)",
        "def label(i, third=NEW): return third if i == 3 else i",
    ],
    ids=["method", "static method", "default"],
)
def test_an_edit_to_a_helper_starts_afresh(folder, helper):
    def dataset(new):
        names = {"__name__": __name__}
        exec(helper.replace("NEW", new), names)
        exec("class Data:\n __len__ = lambda _: 12\n __getitem__ = lambda _, i: label(i)", names)
        return names["Data"]()

    assert [epoch(kept(dataset("30"), folder)).hits for _ in range(2)] == [0, 12]
    with pytest.warns(RuntimeWarning, match="starts afresh"):
        epoch(kept(dataset("40"), folder))


class Texts:
    def __init__(self, paths, label=0):
        self.samples = [(str(path), label) for path in paths]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return Path(self.samples[index][0]).read_text()


def test_edited_files_are_loaded_again(tmp_path, folder):
    for path in (paths := [tmp_path / f"{number}.txt" for number in range(20)]):
        path.write_text(path.name)
    epoch(kept(Texts(paths), folder))
    paths[7].write_text("edited")
    assert [epoch(kept(Texts(paths), folder)).misses for _ in range(2)] == [1, 0]
    paths[-1].write_text("one of those that a new run loads")
    with pytest.warns(RuntimeWarning, match="starts afresh"):
        assert epoch(kept(Texts(paths), folder)).hits == 0


@pytest.mark.parametrize("version", [None, "1"])
@pytest.mark.parametrize("label", ["A dog.", "v1.2", "dog"])
@pytest.mark.parametrize("ending", [".txt", ""])
def test_an_edit_is_seen_whatever_the_label_and_the_version(
    tmp_path, folder, version, label, ending
):
    for path in (paths := [tmp_path / f"{number}{ending}" for number in range(20)]):
        path.write_text("old")
    epoch(first := CachedDataset(Texts(paths, label), 1e6, directory=folder, version=version))
    paths[7].write_text("edited")
    second = CachedDataset(Texts(paths, label), 1e6, directory=folder, version=version)
    assert (epoch(second).misses, epoch(first).misses) == (1, 0)


def test_a_sample_whose_file_is_gone_is_still_served(tmp_path, folder):
    for path in (paths := [tmp_path / f"{number}.txt" for number in range(4)]):
        path.write_text(path.name)
    epoch(kept(Texts(paths), folder))
    paths[1].unlink()
    assert kept(Texts(paths), folder)[1] == "1.txt"


def test_max_bytes_bounds_all_writers_together(folder):
    caches = [
        CachedDataset(Computed(60, filled), 21 * SAMPLE_BYTES, directory=folder) for _ in "ab"
    ]
    writers = [start(epoch, each) for each in caches]
    assert [writer.join() or writer.exitcode for writer in writers] == [0, 0]
    cache = epoch(caches[0])
    assert cache.is_full and 10 <= cache.hits <= 20
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 21 * SAMPLE_BYTES + 8192


@pytest.mark.long
def test_a_temporary_cache_is_gone_after_torchs_spawned_workers(tmp_path, folder):
    (path := tmp_path / "job.py").write_text(f"""
import shmloader, torch
cached = shmloader.CachedDataset(range(8), 1e6, directory={str(folder)!r})
if __name__ == "__main__":
    options = dict(num_workers=1, persistent_workers=True, multiprocessing_context="spawn")
    print(len(list(loader := torch.utils.data.DataLoader(cached, **options))))
""")
    assert run([sys.executable, path]).stdout == "8\n"
    assert not list(folder.iterdir())


def test_what_a_killed_job_left_is_removed_and_never_read(folder):
    def job(length):
        epoch(cached := CachedDataset(Computed(length, filled), 1e9, directory=folder))
        os.kill(os.getpid(), signal.SIGKILL)
        return cached

    for length in (5, 8):
        start(job, length).join()
        assert len(list(folder.iterdir())) == 2
    assert epoch(CachedDataset(Computed(8, filled), 1e9, directory=folder)).hits == 0
    baseline(descriptors)
    assert not list(folder.iterdir())


def test_writers_that_are_killed_leave_nothing_wrong(folder):
    dataset, rng = Computed(400, filled), random.Random(0)

    def fill(seed, has_begun):
        cached = kept(dataset, folder)
        for index in random.Random(seed).sample(range(400), 400):
            cached[index], has_begun.release()

    for attempt in range(10):
        has_begun = multiprocessing.Semaphore(0)
        writers = [start(fill, 2 * attempt + number, has_begun) for number in range(2)]
        assert has_begun.acquire(timeout=30)
        time.sleep(rng.random() / 300)
        for writer in writers:
            writer.kill(), writer.join()
    assert epoch(kept(dataset, folder)).hits > 0
    assert epoch(kept(dataset, folder)).misses == 0


def test_a_holder_of_the_lock_delays_others_only_once_and_not_when_dead(folder, monkeypatch):
    monkeypatch.setattr(file_store, "_PATIENCE_S", 0.05)
    (cached := kept(Computed(200, float), folder))[0]
    has_lock = multiprocessing.Event()

    def hold():
        with open(*folder.iterdir(), "r+b") as file:
            fcntl.lockf(file, fcntl.LOCK_EX), has_lock.set(), time.sleep(100)

    holder = start(hold)
    try:
        assert has_lock.wait(30) and epoch(cached).samples == 1
    finally:
        holder.kill(), holder.join()
    assert epoch(cached).samples == 200


@pytest.mark.parametrize("while_open", [False, True])
def test_damaged_and_cut_off_files_are_loaded_again(folder, while_open):
    dataset, rng = Computed(6, lambda index: (filled(index), index)), random.Random(0)
    epoch(cached := kept(dataset, folder))
    whole = (path := next(folder.iterdir())).read_bytes()
    for place in [0, 25, 50, 4096, 4110, 4200, 8192, 8210, *rng.sample(range(len(whole)), 6)]:
        before, after = whole[:place], whole[place:]
        flipped = bytes([after[0] ^ 1 << rng.randrange(8)]) + after[1:]
        for rest in (b"", flipped, bytes(4096) + after[4096:], after[32:] + bytes(32)):
            path.write_bytes(before + rest)
            cached = cached if while_open else kept(dataset, folder)
            epoch(cached), epoch(cached)
            assert epoch(cached).misses == 0


def test_the_checksum_sees_each_bit_and_not_the_cuts():
    data = random.Random(0).randbytes(100)
    sums = {
        native.checksum((data[:cut], data[cut : cut + 3], data[cut + 3 :])) for cut in range(99)
    }
    assert len(sums) == 1
    flips = ((int.from_bytes(data, "big") ^ 1 << bit).to_bytes(100, "big") for bit in range(800))
    assert len(sums | {native.checksum((each,)) for each in (*flips, data + b"\0")}) == 802


FILL = """
    import warnings
    warnings.simplefilter("always")
    cached = shmloader.CachedDataset(Computed(40, filled), 1e9, directory=sys.argv[1], version="1")
    loader = DataLoader(cached, 2, num_workers=2)
    for _ in range(2):
        assert all(is_filled(batch, number) for number, batch in enumerate(loader))
    print(loader.stats().cache.hits, loader.stats().cache.is_full)
"""


@pytest.mark.long
def test_a_full_disk_stops_the_filling_with_one_warning(tmp_path):
    done = run(with_shm([*script(tmp_path, FILL), "/dev/shm/cache"], "size=1m"))
    hits, is_full = done.stdout.split()
    assert 8 < int(hits) < 16 and is_full == "True"
    assert done.stderr.count("stops filling") == 1


def test_a_write_that_fails_stops_the_filling(folder):
    def fill():
        cached = CachedDataset(Computed(40, filled), 1e9, directory=folder)
        psutil.Process().rlimit(psutil.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert [epoch(cached).hits for _ in range(2)] == [0, 15]
        assert ["cannot write" in str(each.message) for each in caught] == [True]

    (process := start(fill)).join()
    assert process.exitcode == 0


@pytest.mark.long
def test_a_read_only_directory_with_a_finished_cache_works(tmp_path, folder):
    epoch(kept(Computed(40, filled), folder))
    source = """
        for length in (40, 41):
            try:
                dataset = Computed(length, filled)
                cached = shmloader.CachedDataset(dataset, 1e9, directory=sys.argv[1], version="1")
                batches = list(loader := DataLoader(cached, 2, num_workers=1))
                print(all(map(is_filled, batches, range(20))), loader.stats().cache.hits)
            except OSError as error:
                print("holds no cache" in str(error))
    """
    mount = 'mount --bind "$2" "$2" && mount -o remount,bind,ro "$2"'
    assert (
        run(after_mounting(mount, [*script(tmp_path, source), folder])).stdout == "True 40\nTrue\n"
    )


def test_what_another_user_can_write_is_refused(folder):
    epoch(kept(range(4), folder))
    (path,) = folder.iterdir()
    for place, mode in ((folder, 0o777), (folder, 0o770), (path, 0o602), (path, 0o620)):
        place.chmod(mode)
        with pytest.raises(PermissionError, match="Another user"):
            kept(range(4), folder)
        place.chmod(0o700)
    folder.chmod(0o1777)
    assert epoch(kept(range(4), folder)).hits == 4
    path.rename(folder / "elsewhere"), path.symlink_to("elsewhere")
    with pytest.raises(OSError, match="symbolic link"):
        kept(range(4), folder)


def test_a_cache_of_another_user_is_refused(folder):
    epoch(kept(range(4), folder))
    try:
        os.chown(*folder.iterdir(), 12345, -1)
    except OSError:
        pytest.skip("needs the right to give a file away")
    with pytest.raises(PermissionError, match="Another user"):
        kept(range(4), folder)


def test_a_file_system_that_machines_share_is_refused(tmp_path, monkeypatch):
    mounts = psutil.disk_partitions(all=True)
    nfs = mounts[0]._replace(mountpoint=str(tmp_path / "home"), fstype="nfs4")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [*mounts, nfs])
    with pytest.raises(ValueError, match="nfs4"):
        kept(range(4), tmp_path / "home" / "cache")
    assert epoch(kept(range(4), tmp_path / "homely")).samples == 4


def stored_samples():
    large = torch.arange(10_000.0).remainder(7).view(100, 100).t()
    return [
        (large, 1),
        {"array": large.numpy().astype(np.int64), "small": torch.ones(2).half()},
        "text",
    ]


def test_a_file_of_format_1_is_read(tmp_path):
    """The name and evidence of a real one depend on the Python version, so these are fixed."""
    fixture = json.loads((Path(__file__).parents[1] / "fixtures/cache-file-1.json").read_text())
    (path := tmp_path / fixture["name"]).write_bytes(
        zlib.decompress(base64.b64decode(fixture["zlib"]))
    )
    path.chmod(0o600)
    store = file_store.FileStore(4, 1 << 20, str(tmp_path), "fixture", is_kept=True)
    for number in range(4):
        store.give_evidence(number, bytes([number + 1]) * 32)
    store.open()
    assert_same([entries.unpack(store.find(slot))[1] for slot in range(3)], stored_samples())
    assert store.find(3) is None


def test_a_file_of_another_format_is_not_read(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(file_store, "FORMAT", 2)
        epoch(kept(range(4), folder))
    (path,) = folder.iterdir()
    path.rename(str(path).replace("shmloader-2_", "shmloader-1_"))
    assert epoch(kept(range(4), folder)).hits == 0
    assert len(list(folder.iterdir())) == 1
