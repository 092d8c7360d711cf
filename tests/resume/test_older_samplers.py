"""States of format 3 have no journal of `set_epoch` calls, and their samplers still go on."""

import json
from pathlib import Path

import pytest

from shmloader import StatefulDataLoader
from support.compare import seed_everything
from support.samplers import FoldsItsEpoch, InPlace

FIXTURE = Path(__file__).parents[1] / "fixtures" / "state-3-samplers.json"
# Each job was saved in epoch 2. This is the epoch from which its loop goes on.
FIRST_EPOCH = {"mid-epoch": 2, "last step": 2, "between epochs": 3}
JOBS = {
    "in place": (InPlace, lambda loader, epoch: None),
    "folded, told by the loop": (FoldsItsEpoch, lambda loader, n: loader.sampler.set_epoch(n)),
    "folded, told by the loader": (FoldsItsEpoch, StatefulDataLoader.set_epoch),
}


def make(job, seed, workers=0):
    seed_everything(seed)
    return StatefulDataLoader(range(16), 4, sampler=JOBS[job][0](), num_workers=workers)


def train(job, loader, first, end=5):
    for epoch in range(first, end):
        JOBS[job][1](loader, epoch)
        for batch in loader:
            yield [epoch, batch.tolist()]


@pytest.mark.pairwise
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("when", FIRST_EPOCH)
@pytest.mark.parametrize("job", JOBS)
def test_a_sampler_goes_on_from_format_3_and_can_be_saved_again(job, when, workers):
    saved = json.loads(FIXTURE.read_text())[f"{job}, {when}"]
    assert saved["state"]["version"] == 3
    (loader := make(job, 1, workers)).load_state_dict(saved["state"])
    steps = [(step, loader.state_dict()) for step in train(job, loader, FIRST_EPOCH[when])]
    assert [step for step, _ in steps] == saved["rest"]
    for done, ((epoch, _), state) in enumerate(steps, 1):
        (again := make(job, 2)).load_state_dict(state)
        assert list(train(job, again, epoch)) == saved["rest"][done:], done
