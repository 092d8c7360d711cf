"""Batches are made in the ring, or in memory that is reused, and stay ordinary all the same."""

import itertools
import multiprocessing
import resource
import sys
import weakref

import numpy as np
import pytest
import torch
from numpy._core.multiarray import get_handler_name
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

from shmloader import DataLoader, numpy_collate
from shmloader._fetch import spare_storages
from support.compare import assert_same
from support.datasets import Computed, filled, is_filled
from support.processes import is_in_ring, region_of, run, script

OWN_COLLATES = {
    "stack": torch.stack,
    "cat": torch.cat,
    "pad_sequence": lambda rows: pad_sequence(rows, batch_first=True),
    "tensor of np.stack": lambda rows: torch.tensor(np.stack(rows), dtype=torch.float64),
    "arithmetic": lambda rows: (torch.stack(rows) + 1) / 255,
}


@pytest.mark.patches
@pytest.mark.parametrize("collate", OWN_COLLATES.values(), ids=OWN_COLLATES)
def test_a_users_collate_writes_its_result_once(collate):
    def collate_and_locate(rows):
        batch = collate(rows)
        return batch, region_of(batch.data_ptr())

    got = list(DataLoader(Computed(20, filled), 2, num_workers=1, collate_fn=collate_and_locate))
    want = torch.utils.data.DataLoader(Computed(20, filled), 2, collate_fn=collate)
    assert_same([batch for batch, _ in got], list(want))
    assert all(is_in_ring(place) and place == region_of(b.data_ptr()) for b, place in got)


def test_a_collate_may_resize_and_keep_what_it_made():
    kept = []

    def collate(rows):
        kept.append(torch.stack(rows))
        grown = torch.stack(rows).resize_(4, len(rows[0]))
        assert all(is_filled(batch, n) for n, batch in enumerate(kept))
        return grown[:2], kept[-1]

    loader = DataLoader(Computed(40, filled), 2, num_workers=1, collate_fn=collate)
    for number, pair in enumerate(loader):
        assert all(is_filled(batch, number) for batch in pair)
        pair[1].fill_(-1)


SIZE = 32  # Of a batch of 2 MiB.
TABLE = torch.stack([filled(index) for index in range(SIZE * 12)])
IN_PROCESS = {
    "gathered": lambda: DataLoader(TABLE, SIZE),
    "collated": lambda: DataLoader(list(TABLE), SIZE),
    "the user's collate": lambda: DataLoader(list(TABLE), SIZE, collate_fn=torch.stack),
    "arrays": lambda: DataLoader(TABLE.numpy(), SIZE, collate_fn=numpy_collate),
    "the user's arrays": lambda: DataLoader(TABLE.numpy(), SIZE, collate_fn=np.stack),
}
ALIASES = [
    lambda x: x,
    lambda x: x[:],
    np.asarray,
    np.from_dlpack,
    lambda x: memoryview(np.asarray(x)),
    lambda x: torch.as_tensor(x).untyped_storage(),
]


@pytest.mark.parametrize("make", IN_PROCESS.values(), ids=IN_PROCESS)
def test_without_workers_no_alias_of_a_batch_ever_changes(make):
    loader, aliases = make(), itertools.cycle(ALIASES)
    kept = [(n, next(aliases)(b)) for _ in range(3) for n, b in enumerate(loader) if n % 3 == 0]
    for number, alias in kept:
        is_storage = isinstance(alias, torch.UntypedStorage)
        assert is_filled(
            torch.empty(0).set_(alias) if is_storage else np.asarray(alias), number, SIZE
        )


def test_without_workers_reused_memory_shows_no_trace_of_its_last_batch():
    other = iter(DataLoader(TABLE, SIZE))
    changes = [torch.Tensor.share_memory_, lambda x: x.resize_(99, x.shape[1]), torch.Tensor.neg_]
    changes += [lambda x: setattr(x.untyped_storage(), "note", 1), lambda x: x.requires_grad_()]
    for _ in map(np.asarray, itertools.islice(other, 4)):
        pass
    for number, batch in enumerate(DataLoader(TABLE, SIZE)):
        assert (batch._version, batch._base, batch.is_shared()) == (0, None, False)
        assert batch.untyped_storage().nbytes() == batch.nbytes
        assert batch.untyped_storage().resizable() and not vars(batch.untyped_storage())
        assert is_filled(batch, number, SIZE)
        changes[number % len(changes)](batch)


@pytest.mark.parametrize("name", ["gathered", "collated"])
def test_without_workers_numpy_of_one_batch_leaves_later_batches_resizable(name):
    loader = IN_PROCESS[name]()
    for _ in range(2):
        for number, batch in enumerate(loader):
            if number % 3:
                assert is_filled(batch.resize_(2 * SIZE, batch.shape[1])[:SIZE], number, SIZE)
            else:
                batch.numpy()


def test_without_workers_a_weak_reference_never_leads_to_another_batch():
    references = []
    for batch in DataLoader(TABLE, SIZE):
        assert all(each() is not batch.untyped_storage() for each in references)
        references.append(weakref.ref(batch.untyped_storage()))


def test_without_workers_numpy_keeps_its_allocator():
    for batch in IN_PROCESS["the user's arrays"]():
        assert get_handler_name(batch) == "default_allocator"


@pytest.mark.parametrize("name", list(IN_PROCESS)[:3])
def test_without_workers_a_batch_is_resizable_and_private_across_a_fork(name):
    batches = iter(IN_PROCESS[name]())
    first, second = itertools.islice(batches, 4, 6)
    child = multiprocessing.get_context("fork").Process(target=lambda: first.fill_(-1))
    child.start(), child.join(60)
    assert child.exitcode == 0
    assert is_filled(second.resize_(3 * SIZE, second.shape[1])[:SIZE], 5, SIZE)
    assert all(is_filled(batch.share_memory_(), n, SIZE) for n, batch in enumerate(batches, 6))
    assert is_filled(first, 4, SIZE) and not first.is_shared()


@pytest.mark.parametrize("collate", [None, numpy_collate])
def test_large_batches_take_no_fresh_pages(collate):
    rows = [torch.ones(1 << 20)] * 120
    batches = iter(DataLoader(rows, 10, collate_fn=collate))
    assert [batch[-1, -1].item() for batch in itertools.islice(batches, 4)] == [1] * 4
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    assert [batch[-1, -1].item() for batch in batches] == [1] * 8
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 2000  # Of 80,000 pages.


def test_the_last_batch_of_an_epoch_is_reused_in_the_next_only_once_it_is_dropped():
    loader, kept = DataLoader(TABLE, SIZE), []
    for epoch in range(4):
        addresses = set()
        for number, batch in enumerate(loader):
            assert is_filled(batch, number, SIZE)
            addresses.add(batch.data_ptr())
        assert len(addresses) == 2 or kept
        kept += [batch[:]] * (epoch >= 2)
    assert all(is_filled(last, 11, SIZE) for last in kept)


def test_ctrl_c_at_any_instruction_leaves_memory_to_be_reused_and_freed():
    """A trace function raises wherever a signal handler could."""

    def trace(frame, event, _):
        code = frame.f_code
        if code.co_filename != spare_storages.__file__ or code.co_name == "<genexpr>":
            return None  # Python would swallow an error that comes as a generator is closed.
        frame.f_trace_opcodes = True
        if next(steps) == 0:
            raise KeyboardInterrupt
        return trace

    for countdown in itertools.count():
        batches, steps = iter(DataLoader(TABLE, SIZE)), itertools.count(countdown, -1)
        next(batches)
        sys.settrace(trace)
        try:
            next(batches)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        storage = StorageWeakRef(next(batches).untyped_storage())
        assert not storage.expired()
        del batches
        assert storage.expired()
    assert countdown > 50


def test_torchs_threads_fill_a_batch_rightly(tmp_path):
    source = """
        torch.set_num_threads(3)
        images = torch.rand(40, 3, 128, 128)
        for dataset in (images, list(images), images.transpose(1, 3)):
            print(torch.equal(torch.cat(list(DataLoader(dataset, 7))), torch.stack(list(dataset))))
    """
    assert run(script(tmp_path, source)).stdout == "True\n" * 3


def test_idle_loaders_and_dropped_batches_keep_no_memory(tmp_path):
    source = """
        table = torch.ones(200, 1 << 20)
        before, iterators = memory_bytes(), []
        for _ in range(4):
            iterators.append(iter(DataLoader(table, 10)))
            assert sum(len(batch) for batch in iterators[-1]) == 200
            next(iter(DataLoader(table, 10)))
        assert memory_bytes() - before < 20 << 20
        for _ in range(5):
            iterators.append(iter(DataLoader(table, 10)))
            list(zip(range(5), iterators[-1]))
        assert memory_bytes() - before < 100 << 20
    """
    run(script(tmp_path, source))


def test_a_gather_in_a_worker_is_written_into_the_ring(any_workers):
    batches = list(DataLoader(TensorDataset(TABLE[:64]), 8, **any_workers))
    assert all(is_filled(batch, n, 8) for n, (batch,) in enumerate(batches))
    assert all(is_in_ring(region_of(batch.data_ptr())) == bool(any_workers) for (batch,) in batches)


@pytest.mark.long
@pytest.mark.parametrize("workers", [0, 1])
def test_a_collates_scratch_memory_is_neither_kept_with_its_result_nor_committed(tmp_path, workers):
    source = f"""
        def collate(rows):
            for _ in rows:
                torch.ones(9 << 20)
            scratch = torch.empty(100 << 20)
            return scratch[:300_000].zero_().clone(), memory_bytes()
        before = memory_bytes()
        kept = list(DataLoader(range(60), 3, num_workers={workers}, collate_fn=collate))
        assert max(memory_bytes(), *(size for _, size in kept)) - before < 150 << 20
    """
    run(script(tmp_path, source))


@pytest.mark.long
def test_memray_can_follow_the_fork(tmp_path):
    pytest.importorskip("memray")
    source = """
        def collate(rows):
            import sqlite3  # memray reroutes malloc again whenever a library is loaded.
            return torch.stack(rows) + 0, np.stack(rows)
        for workers in (0, 2):
            loader = DataLoader(Computed(640, filled), 32, num_workers=workers, collate_fn=collate)
            assert all(is_filled(x, n, 32) for n, pair in enumerate(loader) for x in pair)
    """
    python, path = script(tmp_path, source)
    run([python, "-m", "memray", "run", "--follow-fork", "-o", tmp_path / "out", path])
    assert len(list(tmp_path.glob("out*"))) == 3
