import itertools

import pytest
from torchdata import stateful_dataloader as torchdata

import shmloader
from support.compare import assert_same
from support.datasets import Computed
from support.proof import in_our_worker


@pytest.mark.parametrize("workers", [0, 1])
def test_its_state_is_refused(workers):
    next(iter(theirs := torchdata.StatefulDataLoader(range(4), num_workers=workers)))
    with pytest.raises(ValueError, match="torchdata"):
        shmloader.StatefulDataLoader(range(4)).load_state_dict(theirs.state_dict())


@pytest.mark.parametrize("after", [0, 2, 5, 6])
@pytest.mark.parametrize(
    "make_sampler",
    [
        lambda: torchdata.sampler.StatefulDistributedSampler(range(20), 2, 0),
        lambda: torchdata.sampler.RandomSampler(range(10)),
    ],
)
def test_its_samplers_resume(make_sampler, after):
    loader, twin = (
        shmloader.StatefulDataLoader(range(20), 2, sampler=make_sampler(), num_workers=1)
        for _ in range(2)
    )
    list(loader)
    batches = iter(loader)
    finished = len(list(itertools.islice(batches, after))) < after
    twin.load_state_dict(loader.state_dict())
    assert_same([*([] if finished else twin), *twin], [*batches, *loader])


def test_install_leaves_its_loader_alone_with_a_warning(installed):
    installed()
    loader = torchdata.StatefulDataLoader(Computed(1, in_our_worker), None, num_workers=1)
    with pytest.warns(UserWarning, match="brings its own iterator"):
        assert list(loader) == [False]
