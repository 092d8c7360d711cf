"""torch's thread-local modes around one `next()` reach that batch, and no other."""

import contextlib
import os
import signal
import time

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from shmloader import DataLoader
from support.datasets import Computed, filled, is_filled
from support.processes import run, script

BOTH = (DataLoader, torch.utils.data.DataLoader)


def first_is_slow(index):
    time.sleep(0.2 * (index == 0))
    return filled(index)


@pytest.mark.parametrize("options", [{}, {"batch_seed": 1}])
def test_inference_mode_marks_only_its_own_batch(options):
    batches = iter(DataLoader(Computed(9, first_is_slow), num_workers=2, **options))
    with torch.inference_mode():
        assert next(batches).is_inference()
    assert not any(batch.is_inference() for batch in batches)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_worker_that_is_replaced_inside_a_mode_does_not_inherit_it():
    dataset = Computed(40, lambda _: (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")))
    loader = DataLoader(dataset, None, num_workers=1, max_worker_restarts=1)
    batches = iter(loader)
    os.kill(batches._workers[0].pid, signal.SIGKILL)
    with torch.no_grad(), torch.autocast("cpu"):
        while not loader.stats().restarts:
            next(batches)
    assert {tuple(batch) for batch in batches} == {(True, False)}
    assert batches._workers[0].exitcode == 0


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacrev, torch.func.vmap])
def test_next_inside_a_function_transform(transform, workers):
    def result(cls):
        dataset = Computed(0, lambda index: filled(len(index)))
        tasks = list(torch.arange(20).split(2))
        batches = iter(cls(dataset, None, sampler=tasks, num_workers=workers))
        step = transform(lambda weight: (weight * next(batches)).sum())
        return step(torch.ones(1)).tolist(), [batch.sum().item() for batch in batches]

    assert result(BOTH[0]) == result(BOTH[1])


@pytest.mark.parametrize(
    "mode", [lambda: torch.device("meta"), lambda: FlopCounterMode(display=False), torch.no_grad]
)
def test_other_modes_change_no_batch(mode):
    batches, got = iter(DataLoader(Computed(20, first_is_slow), 2, num_workers=2)), []
    for number in range(10):
        with contextlib.nullcontext() if number % 3 else mode():
            got.append(next(batches))
    assert all(is_filled(batch, n) for n, batch in enumerate(got))


@pytest.mark.long
def test_workers_that_start_under_a_profiler_are_as_quiet_as_stocks(tmp_path):
    source = """
        cls = DataLoader if sys.argv[1] == "ours" else torch.utils.data.DataLoader
        with torch.profiler.profile(record_shapes=True, profile_memory=True, with_stack=True):
            for _ in range(2):
                loader = cls(Computed(20, filled), 2, num_workers=2)
                print(sum(is_filled(batch, n) for n, batch in enumerate(loader)))
    """
    ours, stock = (run([*script(tmp_path, source), name]) for name in ("ours", "stock"))
    assert ours.stdout == stock.stdout == "10\n10\n"
    assert len(ours.stderr.splitlines()) <= len(stock.stderr.splitlines()), ours.stderr
