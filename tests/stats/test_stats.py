import dataclasses
import gc
import itertools
import json
import os
import pickle
import sys
import time
import weakref

import pytest
import torch
from torch.utils.data import default_collate

import shmloader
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


def spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


@pytest.mark.parametrize(
    ("slow", "workers"),
    [(slow, n) for slow in ("step_s", "fetch_s", "collate_s", "own_s") for n in (0, 2)],
)
def test_time_is_counted_where_it_is_spent(slow, workers):
    def pause(part):
        time.sleep(0.02 * (part == slow))

    def collate(samples):
        pause("collate_s")
        return default_collate(samples)

    sampler = (pause("own_s") or index for index in range(24))
    dataset = Computed(24, lambda index: pause("fetch_s") or index)
    loader = DataLoader(dataset, sampler=sampler, num_workers=workers, collate_fn=collate)
    for _ in loader:
        pause("step_s")
    facts = loader.stats()._facts
    assert getattr(facts, slow) >= 0.015
    assert (facts.batches, facts.setup.workers) == (24, workers)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("spend", "clock"), [(spin, "cpu_s"), (time.sleep, "blocked_s")])
def test_computing_is_told_from_waiting(spend, clock, workers):
    loader = DataLoader(Computed(8, lambda index: spend(0.03) or index), num_workers=workers)
    list(loader)
    facts = loader.stats()._facts
    assert getattr(facts, clock) > max(0.02, (facts.cpu_s + facts.blocked_s) / 2)


@pytest.mark.parametrize("ended", [True, False], ids=["ran to its end", "was left"])
def test_an_unfinished_epoch_is_judged_at_the_length_of_an_earlier_one(ended):
    loader = DataLoader(range(500), num_workers=1)
    list(itertools.islice(loader, None if ended else 500))
    batches = iter(loader)
    next(batches), next(batches)
    assert loader.stats()._facts.batches == 500
    assert "Of an epoch's time" in loader.stats().verdict


class Order:
    def __len__(self):
        return 64

    def __iter__(self):
        return iter(range(64))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("taken", [6, None], ids=["within an epoch", "after it"])
@pytest.mark.parametrize("spend", [spin, time.sleep])
def test_reading_the_statistics_runs_no_user_code_and_forks_nothing(spend, taken, workers):
    def note(frame, event, function):
        if event == "call" and frame.f_globals["__name__"] in (__name__, Computed.__module__):
            calls.append(frame.f_code.co_name)
        elif event == "c_call" and function is os.fork:
            calls.append("fork")

    dataset, calls = Computed(64, lambda index: spend(0.005) or index), []
    batches = iter(loader := DataLoader(dataset, 4, sampler=Order(), num_workers=workers))
    list(itertools.islice(batches, taken))
    sys.setprofile(note)
    try:
        text = str(pickle.loads(pickle.dumps(loader.stats()))) + repr(loader.stats())
    finally:
        sys.setprofile(None)
    assert calls == []
    assert "__getitem__ is the bottleneck" in text


def test_a_snapshot_does_not_keep_the_dataset():
    loader = DataLoader(Computed(8, filled))
    list(loader)
    stats, dataset = loader.stats(), weakref.ref(loader.dataset)
    del loader
    gc.collect()
    assert dataset() is None
    assert "Of an epoch's time" in stats.verdict


def test_a_snapshot_is_plain_data_and_keeps_its_verdict():
    loader = DataLoader(range(8))
    list(loader)
    stats = loader.stats()
    assert pickle.loads(pickle.dumps(stats)).verdict == stats.verdict
    assert json.loads(json.dumps(dataclasses.asdict(stats)))["batches"] == 8


def spans_of(loader, path):
    loader.stats().save_trace(path)
    events = json.loads(path.read_text())["traceEvents"]
    rows = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    return [{**event, "row": rows[event["tid"]]} for event in events if event["ph"] == "X"]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_trace_shows_each_batch_from_its_load_to_the_loop(workers, tmp_path):
    dataset = Computed(12, lambda index: time.sleep(0.05 * (index == 7)) or index)
    loader = DataLoader(dataset, 2, num_workers=workers)
    list(loader), list(loader)
    spans = spans_of(loader, tmp_path / "trace.json")
    assert {span["row"] for span in spans} == {"loop", *(f"worker {n}" for n in range(workers))}
    for epoch, batch in itertools.product(range(2), range(6)):
        steps = {s["name"]: s for s in spans if s["args"] == {"epoch": epoch, "batch": batch}}
        assert steps.keys() - {"step"} == {"load", "collate", "wait", *["hand-off"] * workers}
        assert steps["load"]["row"] == (f"worker {batch % 2}" if workers else "loop")
        made_at = steps["collate"]["ts"] + steps["collate"]["dur"]
        assert steps["load"]["ts"] <= made_at <= steps["wait"]["ts"] + steps["wait"]["dur"]
        assert batch != 3 or steps["load"]["dur"] >= 50_000


def test_a_trace_keeps_only_recent_batches(tmp_path):
    loader = DataLoader(range(3000))
    assert spans_of(loader, tmp_path / "empty.json") == []
    list(loader)
    spans = spans_of(loader, tmp_path / "trace.json")
    assert {span["args"]["batch"] for span in spans} == set(range(2000, 3000))


@pytest.mark.patches
def test_the_function_serves_a_stock_loader_only_after_install():
    ours, stock = DataLoader(range(6), 2), torch.utils.data.DataLoader(range(6), 2, num_workers=1)
    list(ours), list(stock)
    assert shmloader.stats(ours) == ours.stats()
    with pytest.raises(ValueError, match=r"Call shmloader.install\(\) before"):
        shmloader.stats(stock)
    shmloader.install()
    try:
        with pytest.raises(ValueError, match="Iterate it first"):
            shmloader.stats(stock)
        list(stock)
    finally:
        shmloader.uninstall()
    assert shmloader.stats(stock).batches == 3
    with pytest.raises(TypeError, match=r"not a dict\. If this one holds DataLoaders"):
        shmloader.stats({"train": ours})
