import multiprocessing.context
import sys
import threading
import warnings

import pytest
from torch.utils.data import DataLoader, dataloader

import shmloader
from support.compare import assert_same, seed_everything
from support.datasets import Computed, draws, filled
from support.processes import run
from support.proof import carried_by_our_pool, in_our_worker

pytestmark = pytest.mark.patches


@pytest.fixture(autouse=True)
def uninstalled_afterwards():
    yield
    shmloader.uninstall()


def uses_our_pool(cls=DataLoader):
    return next(iter(cls(Computed(1, in_our_worker), None, num_workers=1)))


def test_install_is_idempotent_reaches_subclasses_and_can_be_undone():
    class Subclass(DataLoader):
        batch_seed = _skipped = _pass_count = "an attribute of its own"

    earlier = DataLoader(Computed(1, in_our_worker), None, num_workers=1)
    assert not uses_our_pool()
    shmloader.install()
    shmloader.install()
    assert [uses_our_pool(), uses_our_pool(Subclass), *earlier] == [True] * 3
    shmloader.uninstall()
    assert not uses_our_pool()


@pytest.mark.parametrize("workers", [0, 2])
def test_the_batches_stay_the_same(workers):
    def epochs():
        seed_everything(0)
        loader = DataLoader(Computed(9, draws), 2, shuffle=True, num_workers=workers)
        return [*loader, *loader]

    want = epochs()
    shmloader.install()
    assert_same(epochs(), want)


def test_the_proof_of_our_pool_fails_for_stock():
    with pytest.raises(AssertionError), carried_by_our_pool():
        list(shmloader.DataLoader(Computed(2, filled), num_workers=1))
        list(DataLoader(Computed(2, filled), num_workers=1))
    with carried_by_our_pool():
        list(shmloader.DataLoader(Computed(2, filled), num_workers=1))


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
        action()
    return [str(warning.message) for warning in caught if "torch's" in str(warning.message)]


def test_a_subclass_with_its_own_iterator_is_left_to_stock_with_one_warning():
    class Own(DataLoader):
        def __iter__(self):
            return dataloader._MultiProcessingDataLoaderIter(self)

    shmloader.install()
    used = []
    (message,) = warnings_of(lambda: used.append(uses_our_pool(Own)))
    assert "Own brings its own iterator" in message
    assert used == [False, False]


def test_a_context_of_threads_is_left_to_stock_with_one_warning():
    class Threads(multiprocessing.context.ForkContext):
        Process = threading.Thread

    shmloader.install()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            dataloader, "_MultiProcessingDataLoaderIter", lambda loader: iter(["stock's"])
        )
        loader = DataLoader(range(1), num_workers=1, multiprocessing_context=Threads())
        (message,) = warnings_of(lambda: assert_same(list(loader), ["stock's"]))
    assert "does not start processes" in message
    with pytest.raises(RuntimeError, match="batch_seed cannot work"):
        iter(
            shmloader.DataLoader(
                range(1), num_workers=1, multiprocessing_context=Threads(), batch_seed=0
            )
        )


@pytest.mark.long
def test_without_accelerate_importing_patches_and_loads_nothing():
    source = """if True:
        import sys, torch
        sys.modules["accelerate"] = None
        from multiprocessing.reduction import ForkingPickler
        from torch.utils.data import dataloader, _utils
        def look():
            classes = dataloader.DataLoader, dataloader._BaseDataLoaderIter, torch.UntypedStorage
            tables = *map(vars, classes), _utils.collate.default_collate_fn_map
            return [dict(table) for table in tables], list(sys.meta_path)
        before = look()
        import shmloader
        assert look() == before
        assert not {"tensorflow", "jax", "lightning"} & set(sys.modules)
    """
    run([sys.executable, "-c", source])
