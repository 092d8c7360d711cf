"""get_batch_info, batch_param_fn and batch_seed."""

import itertools
import time

import pytest
import torch
from torch.utils.data import DistributedSampler, IterableDataset, get_worker_info

from shmloader import DataLoader, get_batch_info
from support.compare import assert_same, random_streams, seed_everything
from support.datasets import Computed, Sharded, draws, identity
from support.processes import run, script


def with_info(samples):
    return samples, tuple(get_batch_info())


def infos(loader):
    return [info for _, info in loader]


def test_dataset_and_collate_see_the_batch(any_workers):
    numbers = itertools.count(10)
    loader = DataLoader(
        Computed(5, lambda index: get_batch_info().param),
        batch_size=2,
        collate_fn=with_info,
        batch_param_fn=lambda rng: next(numbers),
        persistent_workers=bool(any_workers),
        **any_workers,
    )
    assert list(loader) == [
        ([10, 10], (0, 0, [0, 1], 10)),
        ([11, 11], (0, 1, [2, 3], 11)),
        ([12], (0, 2, [4], 12)),
    ]
    assert infos(loader)[0] == (1, 0, [0, 1], 13)
    assert get_batch_info() is None


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_has_batch_numbers_and_no_indices(workers):
    found = infos(DataLoader(Sharded(9, identity), 2, collate_fn=with_info, num_workers=workers))
    assert len({number for _, number, _, _ in found}) == len(found)
    assert {(epoch, indices, param) for epoch, _, indices, param in found} == {(0, None, None)}


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_the_epoch_is_the_given_one_else_the_samplers_else_the_count(options):
    def epoch(loader):
        return infos(loader)[0][0]

    plain = DataLoader(range(2), collate_fn=with_info, **options)
    assert [epoch(plain), epoch(plain)] == [0, 1]
    sampler = DistributedSampler(range(2), num_replicas=1, rank=0)
    loader = DataLoader(range(2), sampler=sampler, collate_fn=with_info, **options)
    sampler.set_epoch(7)
    assert [epoch(loader), epoch(loader)] == [7, 7]
    loader.set_epoch(3)
    assert sampler.epoch == 3
    sampler.set_epoch(9)
    assert epoch(loader) == 3


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_parameters_follow_the_seed_and_take_nothing_from_the_streams(options):
    def run(seed, batch_param_fn=lambda rng: rng.random()):
        seed_everything(seed)
        loader = DataLoader(
            range(6), collate_fn=with_info, batch_param_fn=batch_param_fn, **options
        )
        return [info[3] for _ in range(2) for info in infos(loader)], random_streams()

    params, streams = run(0)
    assert len(set(params)) == 12
    assert run(0)[0] == params != run(1)[0]
    assert run(0, None)[1] == streams


def test_an_error_in_the_parameter_function_comes_at_its_batch():
    numbers = iter([1, 0, 1])
    loader = DataLoader(range(3), None, num_workers=2, batch_param_fn=lambda _: 1 / next(numbers))
    batches = iter(loader)
    assert next(batches) == 0
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [2]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_parameter_function_cannot_end_the_epoch(workers):
    with pytest.raises(RuntimeError, match="batch_param_fn"):
        list(DataLoader(range(3), num_workers=workers, batch_param_fn=lambda _: next(iter(()))))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_knows_the_epoch_as_it_starts(workers):
    class Epoch(IterableDataset):
        def __iter__(self):
            return iter([get_batch_info().epoch])

    loader = DataLoader(Epoch(), None, num_workers=workers)
    assert [*loader, *loader] == [0, 1]


def seeded(batch_seed=5, **options):
    order = torch.randperm(30, generator=torch.Generator().manual_seed(0)).tolist()
    loader = DataLoader(
        Computed(30, lambda index: (draws(index), get_batch_info().param)),
        batch_size=3,
        sampler=order,
        batch_seed=batch_seed,
        batch_param_fn=lambda rng: rng.random(),
        **options,
    )
    return list(loader), list(loader)


def test_seeded_batches_do_not_depend_on_the_workers(any_workers):
    assert_same(seeded(**any_workers, persistent_workers=bool(any_workers)), seeded())


@pytest.mark.parametrize("workers", [1, 8])
def test_seeded_batches_do_not_depend_on_the_number_of_workers(workers):
    assert_same(seeded(num_workers=workers), seeded())


def test_every_seed_epoch_and_batch_has_streams_of_its_own():
    batches = [batch for seed in (0, 1, -1) for epoch in seeded(seed) for batch in epoch]
    for stream in (1, 2, 3):
        assert len({drawn[stream].flatten()[0].item() for drawn, _ in batches}) == 60


@pytest.mark.parametrize("workers", [0, 2])
def test_the_callers_streams_advance_as_without_a_batch_seed(workers):
    def streams(batch_seed):
        seed_everything(0)
        loader = DataLoader(range(9), shuffle=True, num_workers=workers, batch_seed=batch_seed)
        return [(batch, random_streams()) for batch in loader]

    assert_same(streams(1), streams(None))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_shuffles_as_it_starts_is_seeded_too(workers):
    class Shuffled(IterableDataset):
        def __iter__(self):
            return iter(torch.randperm(20).tolist())

    first, second = (
        list(DataLoader(Shuffled(), None, num_workers=w, batch_seed=1)) for w in (0, workers)
    )
    assert first == second != sorted(first)


def test_idle_workers_take_over_from_a_slow_one():
    def load(index):
        time.sleep(0.2 if get_worker_info().id == 0 else 0.002)
        return index, get_worker_info().id

    batches = list(DataLoader(Computed(40, load), None, num_workers=4, batch_seed=0))
    assert [index for index, _ in batches] == list(range(40))
    assert sum(worker == 0 for _, worker in batches) < 10


def test_seeding_in_the_callers_process_warns_of_other_threads_only(tmp_path):
    source = """
        import pytest, threading, warnings
        warnings.filterwarnings("error", ".*batch_seed")
        list(DataLoader(range(3), batch_seed=1))
        threading.Thread(target=threading.Event().wait, name="augmenter", daemon=True).start()
        list(DataLoader(range(3))), list(DataLoader(range(3), num_workers=1, batch_seed=1))
        with pytest.warns(RuntimeWarning, match="batch_seed.*'augmenter'") as caught:
            list(DataLoader(range(3), batch_seed=1))
        print(len(caught))
    """
    assert run(script(tmp_path, source)).stdout == "1\n"  # This process has other tests' threads.
