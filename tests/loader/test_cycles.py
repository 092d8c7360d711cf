"""An abandoned iterator that is part of a cycle is collected, with its threads and workers."""

import gc
import multiprocessing
import threading
import weakref

import pytest
import torch

from shmloader import DataLoader
from support.datasets import Computed, Later
from support.processes import eventually

OPTIONS = {
    "plain": (Computed, {}),
    "threads": (Computed, {"fetch_concurrency": 4}),
    "async": (Later, {"fetch_concurrency": 4}),
    "device": (Computed, {"device": "cpu"}),
}
WAYS = {
    f"{name}-{workers}": (DataLoader, kind, {**options, "num_workers": workers})
    for name, (kind, options) in OPTIONS.items()
    for workers in (0, 1)
}
STOCK = {"stock": (torch.utils.data.DataLoader, Computed, {})}


class Trainer:
    def __getstate__(self):
        return {}


def each_of(ways):
    return pytest.mark.parametrize(("cls", "kind", "options"), ways.values(), ids=ways)


def leaves_nothing(abandon):
    """`abandon` returns a weak reference to the dataset."""
    before, dataset = set(threading.enumerate()), abandon()

    def is_gone():
        gc.collect()
        new = set(threading.enumerate()) - before
        new = [thread for thread in new if thread.name != "shmloader-async"]  # One for the process.
        return not (dataset() or multiprocessing.active_children() or new)

    return eventually(is_gone)


@each_of(STOCK | WAYS)
def test_a_dataset_that_leads_to_its_iterator(cls, kind, options):
    def abandon():
        dataset = kind(99, int)
        dataset.batches = iter(cls(dataset, 3, **options))
        assert next(dataset.batches).tolist() == [0, 1, 2]
        return weakref.ref(dataset)

    assert leaves_nothing(abandon)


@each_of(STOCK | WAYS)
def test_a_dataset_that_keeps_its_error_and_so_the_traceback(cls, kind, options):
    def abandon():
        error = OSError("The store is down.")

        def fail(_):
            raise error

        with pytest.raises(OSError, match="store is down"):
            list(cls(dataset := kind(99, fail), 3, **options))
        return weakref.ref(dataset)

    assert leaves_nothing(abandon)


@each_of(WAYS)
def test_a_batch_param_that_leads_to_the_iterator(cls, kind, options):
    def abandon():
        dataset, trainer = kind(99, int), Trainer()
        trainer.batches = iter(cls(dataset, 3, batch_param_fn=lambda *_: trainer, **options))
        assert next(trainer.batches).tolist() == [0, 1, 2]
        return weakref.ref(dataset)

    assert leaves_nothing(abandon)
