"""Iterable datasets whose later samples depend on more than their place."""

import itertools
import random

import pytest
from torch.utils import data

from shmloader import StatefulDataLoader


class ByEpoch(data.IterableDataset):
    """Counts its own epochs, and shuffles by that count."""

    place = epoch = 0

    def __iter__(self):
        for index in random.Random(self.epoch).sample(range(9), 9)[self.place :]:
            self.place += 1
            yield index
        self.place, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"place": self.place, "epoch": self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


def steps(loader):
    """Each batch, with None where an epoch ends."""
    while True:
        yield from loader
        yield None


def assert_resumes_from_each_step(kind, **options):
    loader = StatefulDataLoader(kind(), None, **options)
    saved = [(sample, loader.state_dict()) for sample in itertools.islice(steps(loader), 30)]
    for done, (_, state) in enumerate(saved[:20], 1):
        (twin := StatefulDataLoader(kind(), None, **options)).load_state_dict(state)
        want = [sample for sample, _ in saved[done:]]
        assert list(itertools.islice(steps(twin), len(want))) == want


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_without_snapshots_the_state_between_epochs_is_kept(options):
    assert_resumes_from_each_step(ByEpoch, snapshot_every_n_steps=None, **options)
