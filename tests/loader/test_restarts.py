import os
import signal
import warnings

import pytest

from shmloader import DataLoader, WorkerDiedError
from support.compare import assert_same
from support.datasets import Computed, draws, filled, is_filled


def dies_once_at(indices, folder, load):
    def fragile(index):
        if index in indices and not (mark := folder / str(index)).exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return load(index)

    return fragile


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_seeded_epoch_is_as_if_undisturbed(tmp_path, method):
    dataset = Computed(40, dies_once_at({7, 30}, tmp_path, draws))
    options = {"num_workers": 2, "multiprocessing_context": method, "max_worker_restarts": 2}
    loader = DataLoader(dataset, 2, batch_seed=1, **options)
    with pytest.warns(RuntimeWarning, match="replaced it") as caught:
        got = list(loader)
    assert_same(got, list(DataLoader(Computed(40, draws), 2, batch_seed=1)))
    assert loader.stats().restarts == sum("replaced" in str(w.message) for w in caught) == 2


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("in_order", [True, False])
def test_each_batch_comes_once_and_kept_ones_stay(tmp_path, in_order, transport):
    dataset = Computed(80, dies_once_at({21}, tmp_path, filled))
    options = {"num_workers": 3, "in_order": in_order, "persistent_workers": True}
    loader = DataLoader(dataset, 2, max_worker_restarts=1, **options)
    for _ in range(2):  # The budget is for an epoch.
        batches = sorted(loader, key=lambda batch: batch[0, 0])
        assert [is_filled(batch, n) for n, batch in enumerate(batches)] == [True] * 40
        (tmp_path / "21").unlink()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_persistent_worker_may_die_between_epochs():
    loader = DataLoader(
        range(9), None, num_workers=2, persistent_workers=True, max_worker_restarts=1
    )
    list(loader)
    loader._iterator._workers[1].kill()
    assert list(loader) == list(range(9))


def test_a_sample_that_kills_every_worker_uses_up_the_budget():
    dataset = Computed(20, lambda index: os.abort() if index == 9 else index)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        with pytest.raises(WorkerDiedError, match=r"(?s)indices \[8, 9\].*All 3 restarts"):
            list(DataLoader(dataset, 2, num_workers=2, max_worker_restarts=3))
    assert sum(warning.category is RuntimeWarning for warning in caught) == 3
