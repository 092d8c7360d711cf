"""The verdict, on counters that a simple pipeline would give."""

import dataclasses
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shmloader._stats.facts import Facts, Setup
from shmloader._stats.verdict import verdict
from support.depth import examples

SETUP = {field.name for field in dataclasses.fields(Setup)}


def job(step=0.001, cpu=0.0, blocked=0.0, boot=0.03, cores=8, in_collate=False, **given):
    setup = Setup(**{"workers": 2, "batch_size": 32} | {k: given[k] for k in SETUP & given.keys()})
    rest = {"own_s": 1e-4, "device_s": 0.0, "batches": 500}
    rest |= {name: value for name, value in given.items() if name not in SETUP}
    workers, loop = setup.workers, step + rest["own_s"] + rest["device_s"]
    work = cpu * max(workers / cores, 1) + blocked
    slowest = max(rest.get("paces_s", [work]))
    period = max(loop, slowest / workers, rest.get("pin_s", 0)) if workers else loop + work
    usual = {
        "first_batch_s": boot * bool(workers) + work,
        "first_work_s": work,
        "step_s": step,
        "starved_s": period - loop,
        "collate_s" if in_collate else "fetch_s": work,
        "cpu_s": cpu,
        "blocked_s": blocked,
        "paces_s": (work,) * max(workers, 1),
        "recent_s": (work,) * 50,
        "cores": cores,
        "batch_bytes": 1 << 20,
        "dataset_bytes": 1 << 30,
        "spare_bytes": 16 << 30,
    }
    return Facts(setup, **usual | rest)


def advice(facts):
    found = re.search(r"Use `(.*?)`, for epochs about ([\d.]+)x as fast", verdict(facts))
    return found and (found[1], float(found[2]))


FEW_SLOW = {"recent_s": (0.002,) * 48 + (0.3,) * 2, "starved_s": 0.005}
CASES = {
    "model": (job(step=0.1, cpu=0.05), "The loop is the bottleneck", None),
    "model, no workers": (job(step=0.1, cpu=0.001, workers=0), "The loop is the", None),
    "slow start": (
        job(step=0.02, cpu=0.02, boot=2, batches=100),
        "Workers start slowly",
        ("persistent_workers=True", 2.0),
    ),
    "a start that is over": (job(step=0.02, cpu=0.02, boot=9, persists=True), "The loop is", None),
    "pause": (
        job(step=0.15, cpu=0.25, batches=6, persists=True),
        "The loop pauses between epochs",
        ("prefetch_next_epoch=True", 1.3),
    ),
    "storage": (
        job(step=0.02, cpu=0.002, blocked=0.3),
        "waits for storage",
        ("fetch_concurrency=8", 7.1),
    ),
    "storage, still": (
        job(step=0.02, cpu=0.002, blocked=0.15, fetch_concurrency=8),
        "waits for storage",
        ("fetch_concurrency=32", 3.8),
    ),
    "storage, a stream": (
        job(step=0.05, blocked=0.3, cores=2, is_iterable=True, may_load_ahead=False),
        "a share of its own",
        ("num_workers=6", 3.0),
    ),
    "free cores": (job(step=0.02, cpu=0.1), "cores are free", ("num_workers=5", 2.5)),
    "no workers yet": (job(step=0.05, cpu=0.04, workers=0), "are free", ("num_workers=1", 1.8)),
    "full cores": (
        job(cpu=0.1, cores=2),
        "the cores are full",
        ("shmloader.CachedDataset(dataset, max_bytes=1536 << 20)", 3.0),
    ),
    "full cores, too much data": (job(cpu=0.1, cores=2, dataset_bytes=1 << 40), "are full", None),
    "full cores, a stream": (job(cpu=0.1, cores=2, is_iterable=True), "are full", None),
    "full cores, cached": (job(cpu=0.1, cores=2, has_cache=True), "still filling", None),
    "cores that others use": (
        job(cpu=0.02, fetch_s=0.1, starved_s=0.05, has_cache=True),
        "the cores are full",
        None,
    ),
    "straggler": (
        job(blocked=0.04, workers=4, paces_s=(0.02, 0.1, 0.02, 0.02)),
        "Worker 1 is a straggler",
        ("in_order=False", 4.0),
    ),
    "a few slow samples": (
        job(step=0.01, cpu=0.014, **FEW_SLOW),
        "A few samples are slow",
        ("prefetch_factor=16", 1.5),
    ),
    "collate": (
        job(step=0.02, cpu=0.08, in_collate=True),
        "Collate is the bottleneck",
        ("num_workers=4", 2.0),
    ),
    "collate, full cores": (job(cpu=0.1, cores=2, in_collate=True), "Copy less in collate", None),
    "pinning in the loop": (
        job(step=0.02, cpu=0.001, device_s=0.02, workers=0),
        "Pinning or the copy",
        ("num_workers=1", 2.0),
    ),
    "pinning what would have to be copied to a worker": (
        job(step=0.004, cpu=1e-4, device_s=0.005, workers=0, cores=1, batch_bytes=1 << 24),
        "Send less than 16 MiB",
        None,
    ),
    "pinning's thread": (job(step=0.01, cpu=0.001, pin_s=0.03), "Send less than 1 MiB", None),
    "pinning's thread, on busy cores": (
        job(step=0.02, cpu=0.002, in_collate=True, pin_s=0.019, starved_s=0.01),
        "Pinning or the copy",
        None,
    ),
    "idle workers": (job(step=0.02, cpu=0.002, starved_s=0.01), "mostly idle", None),
    "cheap": (
        job(step=0, cpu=2e-5, handoff_s=2e-5),
        "costs less to make",
        ("num_workers=0", 2.3),
    ),
    "sampler": (job(cpu=0.001, own_s=0.02), "The sampler", None),
    "hand-off": (job(cpu=0.1, cores=2, fetch_s=0.01, handoff_s=0.09), "The hand-off", None),
    "too few": (Facts(Setup(), 1), "Too few batches", None),
}


@pytest.mark.parametrize(("facts", "cause", "expected"), CASES.values(), ids=CASES)
def test_each_cause_gets_its_cure(facts, cause, expected):
    assert cause in verdict(facts)
    assert advice(facts) == (expected and (expected[0], pytest.approx(expected[1], abs=0.11)))


def test_a_stock_loader_is_told_to_change_the_import():
    assert "from shmloader import DataLoader" in verdict(job(blocked=0.3, is_ours=False))
    assert "import" not in verdict(job(cpu=0.3, is_ours=False))


SECONDS = st.sampled_from([0, 1e-5, 1e-3, 0.02, 0.3, 5])


@settings(max_examples=examples(1000))
@given(
    st.fixed_dictionaries(
        dict.fromkeys(["step", "cpu", "blocked", "boot", "own_s", "device_s"], SECONDS)
        | dict.fromkeys(["is_automatic", "persists", "may_load_ahead", "in_collate"], st.booleans())
        | {
            "workers": st.integers(0, 128),
            "cores": st.integers(1, 128),
            "batches": st.sampled_from([2, 10, 10_000]),
            "fetch_concurrency": st.sampled_from([0, 4, 1024]),
        }
    )
)
def test_advice_is_allowed_new_and_worth_it(given):
    facts = job(**given)
    setting, gain = advice(facts) or ("", 2)
    name, _, value = setting.partition("=")
    assert gain >= 1.1
    if name == "num_workers" and int(value):
        assert int(value) > facts.setup.workers and not facts.setup.is_automatic
        assert facts.cpu_s / facts.period_s < 0.95 * facts.cores
    assert facts.setup.may_load_ahead or name not in ("fetch_concurrency", "prefetch_next_epoch")
    assert not (facts.setup.persists and name == "persistent_workers")


def test_advice_to_do_without_workers_names_the_options_that_need_them():
    advice = verdict(job(step=0, cpu=2e-5, handoff_s=2e-5))
    for option in ("prefetch_factor", "timeout", "multiprocessing_context"):
        assert option in advice
