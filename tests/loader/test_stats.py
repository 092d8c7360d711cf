import time

import pytest
from torch.utils.data import default_collate, get_worker_info

from shmloader import DataLoader
from support.datasets import LARGE, Computed, filled
from support.processes import pids_of


def test_counts_during_and_after_an_epoch():
    loader = DataLoader(Computed(20, filled), 2, num_workers=2)
    assert loader.stats().batches == 0
    batches = iter(loader)
    kept = [next(batches) for _ in range(3)]
    during = loader.stats()
    assert (during.batches, during.bytes) == (3, 3 * 2 * LARGE * 4)
    assert [worker.pid for worker in during.workers] == pids_of(batches)
    kept += batches
    after = loader.stats()
    assert [worker.batches for worker in after.workers] == [5, 5]
    assert after.ring_bytes >= after.held_bytes == after.bytes == 20 * LARGE * 4
    for worker in (*during.workers, *after.workers):
        assert min(worker.private_bytes, worker.fetch_s, worker.collate_s, worker.handoff_s) > 0
    kept.clear()
    assert loader.stats().held_bytes == 0


@pytest.mark.parametrize("workers", [0, 2])
def test_the_slowest_batch_is_named(workers):
    loader = DataLoader(
        Computed(40, lambda i: time.sleep(0.3 * (i == 25)) or i), 2, num_workers=workers
    )
    list(loader)
    slowest = loader.stats().slowest[0]
    assert (slowest.batch_index, slowest.indices) == (12, [24, 25])
    assert slowest.seconds >= 0.3
    assert "indices [24, 25]" in str(loader.stats())


@pytest.mark.parametrize(
    ("slow", "workers", "verdict"),
    [
        ("loop", 2, "The loop is the bottleneck"),
        ("loop", 0, "The loop is the bottleneck"),
        ("fetch", 2, "__getitem__ is the bottleneck"),
        ("fetch", 0, "__getitem__ is the bottleneck"),
        ("collate", 2, "Collate is the bottleneck"),
        ("collate", 0, "Collate is the bottleneck"),
        ("sampler", 2, "The sampler"),
        ("sampler", 0, "The sampler"),
        ("worker 1", 3, "Worker 1 is a straggler"),
    ],
)
def test_the_verdict_names_the_slow_part(slow, workers, verdict):
    def pause(part):
        time.sleep(0.04 * (part == slow))

    def load(index):
        pause("fetch")
        pause(workers and f"worker {get_worker_info().id}")
        return index

    def collate(samples):
        pause("collate")
        return default_collate(samples)

    sampler = (pause("sampler") or index for index in range(18))
    loader = DataLoader(
        Computed(18, load), sampler=sampler, num_workers=workers, collate_fn=collate
    )
    for _ in loader:
        pause("loop")
    assert str(loader.stats()).splitlines()[-1].startswith(f"Verdict: {verdict}")
