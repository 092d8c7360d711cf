"""A child of the consumer sees inherited batches as private memory."""

import ctypes
import gc
import itertools
import multiprocessing
import os

import pytest
import torch
from torch.utils.data import default_collate, get_worker_info

from shmloader import DataLoader
from support.datasets import Computed, Sharded, filled, is_filled
from support.processes import run, script
from support.shims import preloading

FORK = multiprocessing.get_context("fork")


@pytest.fixture(params=[False, True], ids=["fresh", "persistent"])
def loader(request, transport):
    with DataLoader(Computed(80, filled), 2, num_workers=2, persistent_workers=request.param) as it:
        yield it


def epoch_is_right(batches, start=0):
    return [is_filled(b, n) for n, b in enumerate(batches, start)] == [True] * (40 - start)


def fork(function):
    (child := FORK.Process(target=function)).start()
    return child


def succeeds(child):
    child.join(60)
    return child.exitcode == 0


def test_the_childs_batch_stays_when_the_parent_drops_it(loader):
    batches = iter(loader)
    kept, go = [next(batches)], FORK.Event()

    def check():
        go.wait()
        assert is_filled(kept[0], 0)

    child = fork(check)
    kept.clear()
    assert epoch_is_right(batches, 1)
    assert epoch_is_right(loader)
    go.set()
    assert succeeds(child)


def test_writes_do_not_cross_in_either_direction(loader):
    first, second = itertools.islice(loader, 2)
    go = FORK.Event()

    def write():
        go.wait()
        first.fill_(-1)
        assert is_filled(second, 1)

    child = fork(write)
    second.fill_(-2)
    go.set()
    assert succeeds(child)
    assert is_filled(first, 0)
    assert (second == -2).all()


def test_the_child_releases_nothing_of_its_parents(loader):
    inherited = [iter(loader)]
    inherited.append(next(inherited[0]))

    def drop():
        with pytest.raises(RuntimeError, match="belongs to the process"):
            next(inherited[0])
        inherited.clear()
        loader.close()
        gc.collect()

    assert succeeds(fork(drop))
    assert epoch_is_right(inherited[0], 1)
    assert is_filled(inherited[1], 0)


@pytest.mark.parametrize("childs_loader", ["[]", "DataLoader(range(4), num_workers=1)"])
def test_a_child_that_runs_its_exit_handlers_leaves_its_parents_workers(tmp_path, childs_loader):
    source = f"""
        batches = iter(DataLoader(range(99), num_workers=2))
        next(batches), next(batches)
        if (pid := os.fork()) == 0:
            list({childs_loader})
            sys.exit()
        print(os.waitpid(pid, 0)[1], len(list(batches)))
    """
    result = run(script(tmp_path, source))
    assert (result.stdout, result.stderr) == ("0 97\n", "")


def test_parent_and_child_both_iterate_a_used_loader(loader):
    kept = list(loader)

    def iterate():
        assert all(epoch_is_right(batches) for batches in (loader, loader, kept))

    children = [fork(iterate), fork(iterate)]
    iterate()
    assert all(map(succeeds, children))


@pytest.mark.patches
def test_a_dataset_may_fork_while_it_holds_a_collated_batch():
    def collate(samples):
        batch = default_collate(samples)
        if (pid := os.fork()) == 0:
            batch.fill_(-1)
            os._exit(0)
        os.waitpid(pid, 0)
        return batch

    assert epoch_is_right(DataLoader(Computed(80, filled), 2, num_workers=2, collate_fn=collate))


def test_the_childs_batch_stays_when_the_parent_closes_the_loader(loader):
    kept, go = list(loader), FORK.Event()
    child = fork(lambda: go.wait() and os._exit(not epoch_is_right(kept)))
    del kept[::2]
    loader.close()
    go.set()
    assert succeeds(child)
    assert all(is_filled(batch, 2 * n + 1) for n, batch in enumerate(kept))


def test_a_grandchild_that_closes_every_descriptor_keeps_its_batches(tmp_path):
    source = """
        loader = DataLoader(Computed(80, filled), 2, num_workers=2)
        kept = list(loader)
        if (pid := os.fork()) == 0:
            if os.fork() == 0:
                os.closerange(3, 1000)
                eventually(lambda: os.path.exists("go"), 60)
                print(sum(is_filled(batch, n) for n, batch in enumerate(kept)), flush=True)
            os._exit(0)
        os.waitpid(pid, 0)
        del kept
        loader.dataset.function = lambda index: filled(-1)
        list(loader), list(loader), open("go", "w")
    """
    assert run(script(tmp_path, source), cwd=tmp_path).stdout == "40\n"


def test_a_fork_copies_no_batch_and_their_memory_returns_once_the_child_is_gone(tmp_path):
    source = """
        loader = DataLoader(Computed(3200, filled), 16, num_workers=2)
        kept = list(loader)
        private = psutil.Process().memory_full_info().rss - psutil.Process().memory_info().shared
        shared = shared_file_bytes()
        other = DataLoader(range(2), num_workers=1, persistent_workers=True)
        list(other)
        after = psutil.Process().memory_full_info().rss - psutil.Process().memory_info().shared
        assert after < private + (20 << 20)
        assert loader.stats().held_bytes == 200 << 20
        del kept
        assert loader.stats().held_bytes == 0
        assert shared_file_bytes() > 190 << 20
        other.close()
        assert shared_file_bytes() < 30 << 20
    """
    run(script(tmp_path, source))


@pytest.mark.parametrize("first_to_go", ["child", "batches"])
def test_a_ring_that_stays_open_gets_back_what_a_child_inherited(tmp_path, first_to_go):
    source = f"""
        loader = DataLoader(Computed(1600, filled), 16, num_workers=2, persistent_workers=True)
        kept = list(loader)
        (child := multiprocessing.Process(target=signal.pause, daemon=True)).start()
        if "{first_to_go}" == "batches":
            kept.clear()
        assert shared_file_bytes() >= 100 << 20
        child.kill(), child.join()
        if "{first_to_go}" == "batches":
            next(iter(loader))
        kept.clear()
        assert shared_file_bytes() < 30 << 20, shared_file_bytes()
    """
    run(script(tmp_path, source))


def test_a_batch_written_after_a_fork_frees_its_copy_while_its_neighbours_are_kept(tmp_path):
    source = """
        loader = DataLoader(Computed(1600, filled), 16, num_workers=2, persistent_workers=True)
        kept = list(loader)
        (child := multiprocessing.Process()).start(), child.join()
        private = lambda: memory_bytes() - shared_file_bytes()
        before = private()
        for batch in kept:
            batch.neg_()
        assert private() - before > 90 << 20
        kept = kept[::9]
        assert private() - before < 30 << 20, private() - before
        assert all(is_filled(-batch, 9 * n, 16) for n, batch in enumerate(kept))
    """
    run(script(tmp_path, source))


@pytest.mark.parametrize("then", ["next epoch", "close"])
def test_pages_that_a_device_holds_are_not_given_to_other_batches(then):
    """A pipe holds on to physical pages after vmsplice, as a driver does after registering them."""
    loader = DataLoader(Computed(16, lambda _: filled(1)), num_workers=1)
    kept = list(loader)
    pipes = [os.pipe() for _ in kept]
    for batch, (_, end) in zip(kept, pipes, strict=True):
        assert ctypes.CDLL(None).vmsplice(end, (ctypes.c_size_t * 2)(batch.data_ptr(), 8192), 1, 0)
    if then == "close":
        loader.close()
    loader.dataset.function = lambda _: filled(2)
    list(loader), list(loader)
    for reading, writing in pipes:
        assert set(
            torch.frombuffer(bytearray(os.read(reading, 8192)), dtype=torch.float32).tolist()
        ) == {1}
        os.close(reading), os.close(writing)


KEEP_ACROSS_FORKS = """
    loader = DataLoader(Computed(80, filled), 2, num_workers=2)
    kept, go = list(loader), multiprocessing.Event()
    count = lambda batches: sum(is_filled(batch, n) for n, batch in enumerate(batches))
    child = multiprocessing.Process(target=lambda: go.wait() and print(count(kept), flush=True))
    child.start()
    del kept[20:]
    again = list(loader)
    loader.dataset.function = lambda index: filled(-1)
    list(loader), list(loader), loader.close(), list(loader)
    go.set(), child.join()
    print(count(kept), count(again))
"""


@pytest.mark.parametrize(
    "faults",
    [
        ["advice is ignored"],
        ["a remap fails"],
        ["a remap fails after unmapping"],
        ["there are no file locks", "advice is ignored"],
        ["there are no file locks", "a remap fails"],
        ["file locks do not last"],
    ],
    ids=" and ".join,
)
@pytest.mark.long
def test_no_batch_is_lost_where(tmp_path, faults):
    result = run(script(tmp_path, KEEP_ACROSS_FORKS), **preloading(tmp_path, *faults))
    assert result.stdout == "40\n20 40\n"


@pytest.mark.long
def test_a_data_limit_loses_no_batch_and_leaves_the_program_its_room(tmp_path):
    source = """
        import resource
        torch.set_num_threads(1)
        loader = DataLoader(Computed(6400, filled), 16, num_workers=2)
        kept = list(loader)
        room = psutil.Process().memory_info().data + (300 << 20)
        resource.setrlimit(resource.RLIMIT_DATA, (room, room))
        print(len(list(DataLoader(range(4), num_workers=2))), len(bytearray(200 << 20)) >> 20)
        del kept[200:]
        for batch in loader:
            pass
        loader.close()
        print(sum(is_filled(batch, n, 16) for n, batch in enumerate(kept)))
    """
    assert run(script(tmp_path, source)).stdout == "4 200\n200\n"


def test_a_datasets_child_keeps_its_batch_after_the_worker_is_gone(tmp_path):
    source = """
        def collate(samples):
            batch = torch.utils.data.default_collate(samples)
            if batch[0, 0] == 0 and os.fork() == 0:
                eventually(lambda: os.path.exists("go"), 60)
                print(is_filled(batch, 0), flush=True)
                os._exit(0)
            return batch
        loader = DataLoader(Computed(80, filled), 2, num_workers=1, collate_fn=collate)
        list(loader)
        loader.dataset.function = lambda index: filled(-1)
        list(loader), loader.close(), open("go", "w")
    """
    assert run(script(tmp_path, source), cwd=tmp_path).stdout == "True\n"


@pytest.mark.parametrize("kind", [Computed, Sharded])
def test_a_loader_with_live_persistent_workers_can_be_read_in_another_loaders_worker(kind):
    def start(_):
        get_worker_info().dataset.offset = 100

    dataset = kind(9, lambda index: index + get_worker_info().dataset.offset)
    options = {"persistent_workers": True, "worker_init_fn": start, "timeout": 60}
    with DataLoader(dataset, None, num_workers=2, **options) as inner:
        want = sorted(inner)
        outer = Computed(4, lambda _: (sorted(inner), get_worker_info().num_workers))
        assert list(DataLoader(outer, None, num_workers=2)) == [[want, 2]] * 4
        assert sorted(inner) == want == list(range(100, 109))


@pytest.mark.long
def test_memory_returns_when_the_users_own_child_exits_though_no_loader_runs(tmp_path):
    source = """
        loader = DataLoader(Computed(6400, filled), 16, num_workers=2)
        kept = list(loader)
        count = lambda: sum(is_filled(batch, n, 16) for n, batch in enumerate(kept))
        resident = count() and psutil.Process().memory_info().rss
        with multiprocessing.Pool(1):
            assert count() == 400
            assert eventually(lambda: psutil.Process().memory_info().rss < resident + (50 << 20))
            del kept
        assert eventually(lambda: shared_file_bytes() < 50 << 20)
    """
    run(script(tmp_path, source))
