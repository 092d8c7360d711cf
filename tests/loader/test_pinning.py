"""Pinning, and datasets on a GPU."""

import collections
import threading
import warnings

import pytest
import torch

from shmloader import DataLoader, WorkerDiedError
from support.compare import assert_same
from support.datasets import Computed, filled, is_filled

Pair = collections.namedtuple("Pair", "image label")


class PinsItself:
    def __init__(self, samples):
        self.data, self.thread = torch.stack(samples), None

    def pin_memory(self):
        if self.data[0, 0] == 6:
            raise ValueError("cannot pin this one")
        self.data, self.thread = self.data.clone(), threading.current_thread().name
        return self


@pytest.fixture
def pretend_accelerator(monkeypatch):
    """Lets the pinning thread run on a machine with no device. Only `cuda` tests prove pinning."""
    for name, value in {
        "is_available": True,
        "current_device_index": 0,
        "set_device_index": None,
    }.items():
        monkeypatch.setattr(torch.accelerator, name, lambda *_, value=value: value)
    if torch.__version__ < "2.7":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine with no accelerator")
def test_without_an_accelerator_there_is_stocks_warning():
    def messages(cls):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            assert len(list(cls(range(3), num_workers=1, pin_memory=True))) == 3
        return [str(each.message) for each in caught]

    assert messages(DataLoader) == messages(torch.utils.data.DataLoader)


def test_a_thread_calls_the_batchs_own_method_and_frees_the_span(pretend_accelerator):
    loader = DataLoader(
        Computed(20, filled), 2, num_workers=2, collate_fn=PinsItself, pin_memory=True
    )
    batches = iter(loader)
    kept = [next(batches) for _ in range(3)]
    with pytest.raises(ValueError, match="in pin memory thread"):
        next(batches)
    kept += batches
    numbers = [0, 1, 2, *range(4, 10)]
    assert all(is_filled(batch.data, n) for n, batch in zip(numbers, kept, strict=True))
    assert {batch.thread for batch in kept} == {"shmloader-pin"}
    assert loader.stats().held_bytes == 0
    assert "shmloader-pin" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_thread_follows_restarts_and_deaths(pretend_accelerator):
    options = {"num_workers": 2, "pin_memory": True, "max_worker_restarts": 1}
    batches = iter(DataLoader(range(10**6), None, **options))
    batches._workers[0].kill()
    assert [next(batches) for _ in range(50)] == list(range(50))
    batches._workers[1].kill()
    with pytest.raises(WorkerDiedError):
        list(batches)


@pytest.mark.cuda
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_pinned_as_in_stock(workers):
    dataset = Computed(20, lambda index: {"pair": Pair(filled(index), index)})
    ours, stock = (
        list(cls(dataset, 2, num_workers=workers, pin_memory=True))
        for cls in (DataLoader, torch.utils.data.DataLoader)
    )
    assert_same(ours, stock)
    assert all(leaf.is_pinned() for batch in ours for leaf in batch["pair"])


@pytest.mark.cuda
def test_a_dataset_on_the_gpu_works_under_spawn_and_is_explained_under_fork():
    dataset = torch.utils.data.TensorDataset(torch.arange(8, device="cuda"))
    loader = DataLoader(dataset, 2, num_workers=1, multiprocessing_context="spawn")
    assert [batch.tolist() for (batch,) in loader] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    with pytest.raises(RuntimeError, match="on the CPU"):
        list(DataLoader(dataset, 2, num_workers=1, multiprocessing_context="fork"))


@pytest.mark.cuda
def test_a_batch_seed_leaves_the_gpus_generator_alone():
    before = torch.cuda.get_rng_state()
    list(DataLoader(range(4), batch_seed=1))
    assert torch.equal(torch.cuda.get_rng_state(), before)
