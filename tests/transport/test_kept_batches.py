"""A delivered batch is the user's for ever."""

import gc
import io
import itertools
import random
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, TensorDataset, default_collate

from shmloader import DataLoader
from support.datasets import LARGE, Computed, filled, is_filled
from support.namespaces import with_shm
from support.processes import is_in_ring, mappings, region_of, run, script

ALIASES = {
    "itself": lambda batch: batch,
    "slice": lambda batch: batch[:, 5:9],
    "detach": torch.Tensor.detach,
    "numpy": torch.Tensor.numpy,
    "dlpack": np.from_dlpack,
    "memoryview": lambda batch: memoryview(batch.numpy()),
    "storage": torch.Tensor.untyped_storage,
}


def read(alias):
    if isinstance(alias, torch.UntypedStorage):
        return torch.empty(0).set_(alias)
    return torch.tensor(np.asarray(alias))


def make_loader(**options):
    return DataLoader(Computed(80, filled), batch_size=2, num_workers=2, **options)


def turn_over(loader):
    assert all(is_filled(batch, number) for number, batch in enumerate(loader))


@pytest.mark.pairwise
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("alias", ALIASES.values(), ids=ALIASES)
def test_an_alias_outlives_epochs_breaks_and_the_loader(alias, persistent, transport):
    loader = make_loader(persistent_workers=persistent)
    kept = [(n, alias(batch)) for n, batch in enumerate(loader) if n % 3 == 0]
    kept += [(n, alias(batch)) for n, batch in enumerate(itertools.islice(loader, 5))]
    turn_over(loader)
    loader.close()
    kept += [(n, alias(batch)) for n, batch in enumerate(loader) if n % 7 == 0]
    del loader
    turn_over(make_loader())
    assert all(is_filled(read(each), number) for number, each in kept)


def test_release_in_any_order_from_other_threads_and_by_the_collector():
    kept, choose = [], random.Random(0)
    loader = make_loader(persistent_workers=True)
    for _ in range(5):
        for number, batch in enumerate(loader):
            cycle = [number, batch]
            if number % 4 == 0:
                cycle.append(cycle)
            kept.append(cycle)
            if len(kept) > 12:
                threading.Thread(target=[kept.pop(choose.randrange(12))].clear).start()
            assert all(is_filled(each[1], each[0]) for each in kept)
        gc.collect()


def test_each_leaf_is_writable_aligned_and_alone_in_its_storage():
    dataset = Computed(4, lambda i: (filled(i), filled(i)[:3], torch.full((LARGE + 1,), i)))
    for batch in list(DataLoader(dataset, batch_size=2, num_workers=1)):
        others = [leaf.clone() for leaf in batch[1:]]
        batch[0].fill_(-1)
        assert all(map(torch.equal, batch[1:], others))
        for leaf in batch:
            assert leaf.untyped_storage().nbytes() == leaf.nbytes
            assert leaf.data_ptr() % 64 == 0


@pytest.mark.patches
def test_default_collation_is_read_in_place():
    def collate(samples):
        batch = default_collate(samples)
        return batch, region_of(batch.data_ptr())

    for batch, written_at in make_loader(collate_fn=collate):
        assert region_of(batch.data_ptr()) == written_at
        assert is_in_ring(written_at)


@pytest.mark.parametrize("stack", [default_collate, np.stack])
def test_a_worker_may_cache_what_it_collated(stack):
    cache = {}

    def load(index):
        if index % 4 not in cache:
            cache[index % 4] = stack([filled(index % 4 * 2), filled(index % 4 * 2 + 1)])
        return cache[index % 4]

    for number, batch in enumerate(DataLoader(Computed(40, load), None, num_workers=1)):
        assert is_filled(batch, number % 4)
        batch.fill_(-1)


@pytest.mark.parametrize("stack", [default_collate, np.stack])
@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x[1:], np.asarray, torch.from_dlpack])
def test_a_worker_may_overwrite_what_it_sent(stack, keep):
    sent = []

    def collate(samples):
        for old in sent[-3:]:
            old[...] = -1
        batch = stack(samples)
        sent.append(keep(batch))
        return batch

    assert all(is_filled(b, n) for n, b in enumerate(list(make_loader(collate_fn=collate))))


def test_a_worker_may_yield_slices_of_a_stacked_chunk():
    class Chunks(IterableDataset):
        def __iter__(self):
            for start in range(0, 64, 8):
                yield from default_collate([filled(start + i) for i in range(8)]).split(2)

    batches = list(DataLoader(Chunks(), None, num_workers=1))
    assert [is_filled(batch, n) for n, batch in enumerate(batches)] == [True] * 32


def test_overlapping_iterators_do_not_meet():
    loader = make_loader()
    turn_over(loader)
    pairs = list(zip(loader, itertools.islice(loader, 3, None), strict=False))
    assert all(is_filled(a, n) and is_filled(b, n + 3) for n, (a, b) in enumerate(pairs))


def test_saving_a_batch_writes_only_the_batch():
    batch = next(iter(make_loader()))
    torch.save(batch, file := io.BytesIO())
    assert file.tell() < batch.nbytes + 4096
    file.seek(0)
    assert is_filled(torch.load(file), 0)


def test_a_batch_can_be_another_loaders_dataset(any_workers):
    source = make_loader(persistent_workers=True)
    batch = next(itertools.islice(source, 3, None))
    array = batch.numpy()
    rows = iter(DataLoader(TensorDataset(batch), 2, sampler=[0, 1] * 20, **any_workers))
    del batch
    turn_over(source)
    assert [is_filled(again, 3) for (again,) in rows] == [True] * 20
    assert is_filled(array, 3)


@pytest.mark.parametrize("by_queue", [False, True])
def test_an_alias_survives_moving_the_batch_to_torchs_shared_memory(by_queue):
    loader = make_loader(persistent_workers=True)
    queue = torch.multiprocessing.SimpleQueue()
    kept = []
    for batch in itertools.islice(loader, 8):
        array = batch.numpy()
        kept.append((array, queue.put(batch) or queue.get() if by_queue else batch.share_memory_()))
    turn_over(loader)
    assert all(is_filled(a, n) and is_filled(b, n) for n, (a, b) in enumerate(kept))


@pytest.mark.long
def test_twenty_thousand_kept_batches_need_no_more_descriptors(tmp_path, transport):
    source = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        def load(index):
            size = LARGE if index % 100 == 0 else 8
            return [torch.full((size,), index * 12 + k) for k in range(12)]
        kept = []
        for batch in DataLoader(Computed(20_000, load), num_workers=4):
            kept.append(batch)
            if len(kept) == 10:
                early = descriptors(), mappings()
                assert len(psutil.Process().children()) == 4
            if len(kept) == 20_000:
                assert descriptors() == early[0]
                assert mappings() < early[1] + 300
                assert os.listdir("/dev/shm") == []
        for index, batch in enumerate(kept):
            assert torch.equal(torch.cat(batch), torch.stack(load(index)))
        print(len(kept))
    """
    assert run(with_shm(script(tmp_path, source))).stdout == "20000\n"


@pytest.mark.long
def test_keeping_batches_over_many_epochs_takes_a_bounded_number_of_mappings():
    loader, before = DataLoader(Computed(16, filled), 2, num_workers=8), mappings()
    epochs = [list(loader) for _ in range(70)]
    assert mappings() < before + 400
    assert all(is_filled(batch, n) for epoch in epochs for n, batch in enumerate(epoch))


def test_keeping_the_labels_holds_no_images():
    image = torch.zeros(3, 224, 224)
    loader = DataLoader(Computed(64 * 40, lambda i: (image, i)), batch_size=64, num_workers=2)
    labels = [labels for _, labels in loader]
    assert torch.cat(labels).tolist() == list(range(64 * 40))
    assert loader.stats().held_bytes == 0


@pytest.mark.parametrize("floats", [2048, 8193, 300_000])
@pytest.mark.long
def test_kept_batches_cost_their_size_and_go_back_to_the_system(tmp_path, floats):
    source = f"""
        count = (400 << 20) // (4 * {floats})
        loader = DataLoader(Computed(count, lambda i: torch.ones({floats})), None, num_workers=2)
        for batch in loader:
            pass
        before = memory_bytes()
        kept = list(loader)
        assert 380 << 20 < memory_bytes() - before < 500 << 20, memory_bytes() - before
        del kept
        assert memory_bytes() - before < 60 << 20, memory_bytes() - before
    """
    run(script(tmp_path, source))
