"""Rings follow what is being loaded: idle loaders and past spikes do not add up."""

import itertools

import pytest
import torch

from shmloader import DataLoader
from support.datasets import LARGE, Computed, filled, is_filled
from support.processes import baseline, descriptors, eventually, region_of, shared_file_bytes


def make(**options):
    return DataLoader(Computed(32 * 24, filled), 32, num_workers=2, **options)


def use(batches):
    assert all(is_filled(batch, n, 32) for n, batch in enumerate(batches))


@pytest.mark.long
@pytest.mark.parametrize("persistent", [False, True])
def test_idle_loaders_together_hold_about_as_much_as_one(persistent, transport):
    loaders = [make(persistent_workers=persistent) for _ in range(6)]
    most_of_one = 2 * 4 * 32 * LARGE * 4  # Four batches for each worker.
    before, counts = baseline(shared_file_bytes), []
    for loader in loaders * 2:
        use(loader)
        assert eventually(lambda: shared_file_bytes() - before <= 1.25 * most_of_one)
        counts.append(descriptors())
    assert persistent or len(set(counts)) == 1


def test_persistent_loaders_that_were_left_in_mid_epoch_give_up_their_spare_pages():
    loaders = [make(persistent_workers=True) for _ in range(5)]
    iterators = [iter(loader) for loader in loaders]
    for batches in iterators:
        use(itertools.islice(batches, 12))
    for _ in range(2):
        use(make())
    # Batches that came early and wait for their turn are not spare. The rest is under one batch.
    figures = [loader.stats() for loader in loaders]
    assert sum(each.ring_bytes - each.held_bytes for each in figures) < 32 * LARGE * 4
    assert all(is_filled(b, n, 32) for each in iterators for n, b in enumerate(each, 12))


@pytest.mark.parametrize("persistent", [False, True])
def test_the_next_epoch_of_the_last_loader_is_warm(persistent):
    other, loader = make(persistent_workers=persistent), make(persistent_workers=persistent)
    use(other), use(loader)
    batches = iter(loader)
    assert loader.stats().ring_bytes >= 2 * 32 * LARGE * 4
    use(batches)


def test_a_loader_takes_over_the_rings_of_an_idle_one_and_each_counts_its_own_batches():
    train, validate = make(), make()
    kept = list(train)[:2]
    more = list(validate)[:6]
    assert {region_of(b.data_ptr())[1] for b in kept} == {region_of(b.data_ptr())[1] for b in more}
    assert train.stats().held_bytes == 2 * kept[0].nbytes
    assert validate.stats().held_bytes == 6 * kept[0].nbytes
    validate.close()
    use(train), use(kept), use(more)


@pytest.mark.parametrize("later_floats", [4, LARGE])
def test_a_ring_shrinks_after_a_spike(later_floats):
    def load(index):
        return torch.full((8 << 20 if index < 8 else later_floats,), float(index))

    before = baseline(shared_file_bytes)
    with DataLoader(Computed(80, load), None, num_workers=2, persistent_workers=True) as loader:
        assert [batch[-1].item() for batch in loader] == list(range(80))
        assert shared_file_bytes() - before < 16 << 20


def test_large_tasks_count_towards_an_idle_loaders_memory():
    options = {"sampler": [torch.arange(1 << 20)] * 8, "num_workers": 1, "persistent_workers": True}
    loaders = [DataLoader(Computed(0, len), None, **options) for _ in range(4)]
    before = baseline(shared_file_bytes)
    assert [list(loader) for loader in loaders] == [[1 << 20] * 8] * 4
    assert shared_file_bytes() - before < 4 * (8 << 20)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("length", [1, LARGE])
def test_stats_show_the_shared_memory_that_an_epoch_used(length, persistent):
    dataset = Computed(16, lambda _: torch.ones(length))
    first, second = (
        DataLoader(dataset, 4, num_workers=2, persistent_workers=persistent) for _ in range(2)
    )
    assert sum(map(len, first)) == 16
    used = first.stats().ring_bytes
    assert sum(map(len, second)) == 16
    assert first.stats().ring_bytes == used >= 2 * 4 * length * 4
