import inspect
import multiprocessing
import sys

import psutil
import pytest
import torch

import shmloader
from shmloader import DataLoader
from support.datasets import Computed, Sharded, filled, identity, is_filled
from support.processes import baseline, descriptors, is_running, pids_of, run, shared_file_bytes

EXTRAS = {"initial_ring_bytes", "batch_seed", "batch_param_fn", "max_worker_restarts"}
EXTRAS |= {"fetch_concurrency", "max_bad_samples", "prefetch_next_epoch", "device"}


def public(names):
    return {name for name in names if not name.startswith("_")}


def test_the_signature_starts_with_stocks():
    ours = list(inspect.signature(DataLoader.__init__).parameters.values())
    stock = inspect.signature(torch.utils.data.DataLoader.__init__).parameters.values()
    assert [(p.name, p.kind, p.default) for p in ours[: len(stock)]] == [
        (p.name, p.kind, p.default) for p in stock
    ]


def test_only_the_options_are_new_public_attributes():
    loader = DataLoader(range(2), num_workers=1)
    loader.set_epoch(1)
    list(loader)
    assert public(vars(loader)) - public(vars(torch.utils.data.DataLoader(range(2)))) == EXTRAS
    assert public(vars(shmloader)) == set(shmloader.__all__)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("initial_ring_bytes", 0),
        ("initial_ring_bytes", "1G"),
        ("initial_ring_bytes", True),
        ("batch_seed", 1.5),
        ("batch_param_fn", 3),
        ("max_worker_restarts", -1),
        ("max_worker_restarts", None),
        ("fetch_concurrency", 0),
        ("fetch_concurrency", 2.0),
        ("fetch_concurrency", True),
        ("max_bad_samples", -1),
        ("max_bad_samples", None),
        ("num_workers", -1),
        ("num_workers", 1.5),
        ("prefetch_factor", 0),
        ("batch_size", 0),
        ("timeout", -1),
        ("timeout", "1"),
        ("collate_fn", 1),
        ("worker_init_fn", 1),
        ("generator", 1),
        ("sampler", 1),
        ("dataset", None),
        ("multiprocessing_context", "thread"),
        ("no_such_argument", 1),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        DataLoader(**{"dataset": range(2), "num_workers": 1, name: value})


@pytest.mark.parametrize("name", ["max_worker_restarts", "fetch_concurrency", "max_bad_samples"])
def test_options_that_need_indices_are_refused_for_a_stream(name):
    with pytest.raises(ValueError, match=f"{name} needs a map-style dataset: .*IterableDataset"):
        DataLoader(Sharded(2, identity), **{name: 1})


@pytest.mark.parametrize("persistent", [False, True])
def test_close_frees_everything_and_iterating_restarts(persistent, transport):
    before = baseline(descriptors)
    with DataLoader(
        Computed(40, filled), 2, num_workers=2, persistent_workers=persistent
    ) as loader:
        batches = iter(loader)
        first = next(batches)
    assert not any(map(is_running, pids_of(batches)))
    assert descriptors() == before
    assert is_filled(first, 0)
    with pytest.raises(RuntimeError, match="closed"):
        next(batches)
    assert [is_filled(batch, n) for n, batch in enumerate(loader)] == [True] * 20


def test_initial_ring_bytes_are_preallocated_and_are_no_limit(transport):
    before = baseline(shared_file_bytes)
    with DataLoader(range(2), num_workers=2, initial_ring_bytes=32 << 20) as loader:
        list(loader)
        assert shared_file_bytes() - before >= 64 << 20
    loader = DataLoader(Computed(400, filled), 200, num_workers=1, initial_ring_bytes=1)
    assert [is_filled(batch, n, 200) for n, batch in enumerate(list(loader))] == [True] * 2


@pytest.mark.long
def test_a_missing_extension_is_explained():
    source = "import sys; sys.modules['shmloader._C'] = None; import shmloader"
    assert "make build" in run([sys.executable, "-c", source], code=1).stderr


@pytest.mark.long
def test_windows_gets_stocks_workers_and_one_warning():
    source = """if True:
        import sys, warnings, torch, psutil, cloudpickle
        platform, sys.platform = sys.platform, "win32"
        sys.modules["shmloader._C"] = sys.modules["resource"] = None
        import shmloader
        sys.platform = platform
        loader = shmloader.DataLoader(shmloader.SharedList(range(4)), 2, num_workers=1,
                                      collate_fn=shmloader.numpy_collate)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            print([batch.tolist() for _ in range(2) for batch in loader])
        print(sum("Windows" in str(warning.message) for warning in caught), loader.stats().batches)
        loader.close()
    """
    assert run([sys.executable, "-c", source]).stdout == "[[0, 1], [2, 3], [0, 1], [2, 3]]\n1 0\n"


def stock_iterator(loader):
    return torch.utils.data.DataLoader._get_iterator(loader)


def lazily(get_iterator):
    def generate(loader):
        yield from get_iterator(loader)

    return generate


@pytest.mark.parametrize("wrap", [identity, lazily])
@pytest.mark.parametrize(
    ("get_iterator", "options", "warns"),
    [
        (stock_iterator, {"batch_seed": 0}, True),
        (stock_iterator, {}, False),
        (lambda loader: DataLoader._get_iterator(loader), {"batch_seed": 0}, False),
    ],
)
def test_a_subclass_whose_iterator_drops_our_options_is_warned_of(
    recwarn, wrap, get_iterator, options, warns
):
    class Own(DataLoader):
        _get_iterator = wrap(get_iterator)

    assert list(Own(range(3), None, num_workers=1, **options)) == [0, 1, 2]
    assert any("no effect: batch_seed" in str(each.message) for each in recwarn) == warns


@pytest.mark.parametrize("options", [{}, {"prefetch_next_epoch": True}])
def test_batches_that_nobody_gets_let_go_of_what_they_own(options):
    def load(_):
        near, far = multiprocessing.Pipe()
        far.close()
        return near  # The worker keeps a descriptor until this is unpickled.

    options = {**options, "num_workers": 1, "persistent_workers": True, "collate_fn": identity}
    with DataLoader(Computed(3, load), None, **options) as loader:
        counts = []
        for epoch in range(12):
            loader.set_epoch(epoch**2)  # No head start is ever right.
            batches = iter(loader)
            list(batches) if "prefetch_next_epoch" in options else next(batches)
            counts.append(psutil.Process(batches._workers[0].pid).num_fds())
    assert counts[-1] < counts[1] + 8
