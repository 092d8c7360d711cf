"""A child of the consumer sees inherited batches as private memory."""

import gc
import itertools
import multiprocessing
import os

import pytest
from torch.utils.data import default_collate

from shmloader import DataLoader
from support.datasets import Computed, filled, is_filled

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


def test_parent_and_child_both_iterate_a_used_loader(loader):
    kept = list(loader)

    def iterate():
        assert all(epoch_is_right(batches) for batches in (loader, loader, kept))

    children = [fork(iterate), fork(iterate)]
    iterate()
    assert all(map(succeeds, children))


def test_a_dataset_may_fork_while_it_holds_a_collated_batch():
    def collate(samples):
        batch = default_collate(samples)
        if (pid := os.fork()) == 0:
            batch.fill_(-1)
            os._exit(0)
        os.waitpid(pid, 0)
        return batch

    assert epoch_is_right(DataLoader(Computed(80, filled), 2, num_workers=2, collate_fn=collate))
