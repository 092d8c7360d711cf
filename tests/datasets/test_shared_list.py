import copy
import pickle
import threading
from collections.abc import Sequence

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shmloader import DataLoader, SharedList
from support.datasets import Computed
from support.processes import baseline, descriptors, region_of, run, script

items = st.recursive(st.none() | st.text() | st.integers() | st.binary(), st.lists, max_leaves=4)


@given(st.lists(items), st.slices(8), st.integers(-9, 9))
def test_it_reads_like_a_list(plain, part, index):
    shared = SharedList(iter(plain))
    assert (list(shared), len(shared), shared[part]) == (plain, len(plain), plain[part])
    if -len(plain) <= index < len(plain):
        assert shared[index] == shared[np.int64(index)] == plain[index]
    else:
        with pytest.raises(IndexError):
            shared[index]


def test_it_is_a_read_only_sequence():
    shared = SharedList([[1], "\udc80", lambda: 3])
    assert isinstance(shared, Sequence)
    shared[0].append(2)
    assert (shared[0], shared[1], shared[2]()) == ([1], "\udc80", 3)
    with pytest.raises(TypeError):
        shared[0] = 1
    with pytest.raises(TypeError):
        shared[0.0]


def test_an_item_that_cannot_be_pickled_is_named():
    with pytest.raises(TypeError, match="item 1"):
        SharedList([0, threading.Lock()])


def test_copies_are_self_contained_and_nothing_is_left():
    before = baseline(descriptors)
    shared = SharedList(["a" * 99_999, 2])
    pickled, copied = pickle.dumps(shared), copy.deepcopy(shared)
    del shared
    assert list(copied) == list(pickle.loads(pickled)) == ["a" * 99_999, 2]
    del copied
    assert descriptors() == before


def test_a_view_costs_the_view_and_a_short_list_no_descriptor():
    before, rows = baseline(descriptors), torch.rand(20, 1000)[:, :10]
    shared = SharedList(rows)
    assert torch.equal(torch.stack(list(shared)), rows)
    assert len(pickle.dumps(shared)) < 20_000
    assert descriptors() == before


@pytest.mark.long
def test_items_of_a_class_that_a_spawned_worker_cannot_import(tmp_path):
    source = """
        if __name__ == "__main__":
            class Row:
                pass
            rows = shmloader.SharedList([Row()])
            (row,) = DataLoader(rows, None, num_workers=1, multiprocessing_context="spawn")
            assert type(row) is type(rows[0]) is Row
    """
    run(script(tmp_path, source))


def located(shared):
    return region_of(np.frombuffer(shared._memory, np.uint8).ctypes.data)


class Locating(Computed):
    def __getitem__(self, index):
        return self.function[index], located(self.function)


@pytest.mark.parametrize("stock", [False, True])
def test_workers_read_the_one_copy(any_workers, stock):
    shared = SharedList(["a", "b", bytes(1 << 20)])
    cls = DataLoader.__mro__[stock]
    batches = cls(Locating(2, shared), collate_fn=tuple, **any_workers)
    assert [row for (row,) in batches] == [(item, located(shared)) for item in "ab"]
