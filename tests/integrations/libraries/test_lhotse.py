"""Lhotse's samplers are their own iterators, have a state, and give batches of cuts as indices."""

import io

import pytest
import torch

from shmloader import DataLoader, StatefulDataLoader
from support.compare import seed_everything

lhotse = pytest.importorskip("lhotse")
sampling = pytest.importorskip("lhotse.dataset.sampling")
dummies = pytest.importorskip("lhotse.testing.dummies")

SAMPLERS = {
    "SimpleCutSampler": {},
    "DynamicCutSampler": {},
    "DynamicBucketingSampler": {"num_buckets": 2},
    "BucketingSampler": {"num_buckets": 2},
}
pytestmark = [
    pytest.mark.filterwarnings("ignore:.*eagerly read CutSet"),
    pytest.mark.parametrize("workers", [0, 1]),
    pytest.mark.parametrize("name", SAMPLERS),
]


class Names(torch.utils.data.Dataset):
    def __getitem__(self, cuts):
        return [cut.id for cut in cuts]


def make(cls, name, workers, seed=0):
    seed_everything(seed)
    cuts = lhotse.CutSet.from_cuts(dummies.dummy_cut(n, duration=1 + n / 10) for n in range(12))
    sampler = getattr(sampling, name)(cuts, max_duration=5, shuffle=True, **SAMPLERS[name])
    return cls(Names(), batch_size=None, sampler=sampler, num_workers=workers)


def steps(loader, first, end):
    """The epoch and each batch, and the next epoch with None after each loop."""
    for epoch in range(first, end):
        loader.sampler.set_epoch(epoch)
        for number, batch in enumerate(loader):
            assert number < 12, "The epoch does not end."
            yield epoch, batch
        yield epoch + 1, None


@pytest.mark.parametrize("cls", [DataLoader, StatefulDataLoader])
def test_the_order_is_stocks(name, workers, cls):
    stock = list(steps(make(torch.utils.data.DataLoader, name, workers), 0, 3))
    assert list(steps(make(cls, name, workers), 0, 3)) == stock


def test_a_resume_from_every_point_is_exact(name, workers):
    def save():
        torch.save(loader.state_dict(), file := io.BytesIO())
        return file.getvalue()

    whole = list(steps(make(torch.utils.data.DataLoader, name, 0), 0, 5))
    loader = make(StatefulDataLoader, name, workers)
    saved = [(0, save()), *((epoch, save()) for epoch, _ in steps(loader, 0, 2))]
    assert len(saved) > 10
    for done, (epoch, data) in enumerate(saved):
        resumed = make(StatefulDataLoader, name, workers, seed=1)
        resumed.load_state_dict(torch.load(io.BytesIO(data), weights_only=False))
        want = whole[done : whole.index((epoch + 3, None)) + 1]
        assert list(steps(resumed, epoch, epoch + 3)) == want, done
