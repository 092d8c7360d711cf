import random
import sys
import types

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data._utils.collate import default_collate_fn_map

import shmloader
from support.compare import assert_same, random_streams, seed_everything
from support.datasets import Computed, Counting, Sharded, draws, identity

MASK = torch.ones(4)


@pytest.fixture(params=[shmloader.DataLoader, data.DataLoader], ids=["ours", "stock"])
def kinds(request):
    def find(dataset, batches=32, **options):
        options = {
            "num_workers": 2,
            **({} if "batch_sampler" in options else {"batch_size": 4}),
            **options,
        }
        report = shmloader.check(request.param(dataset, **options), batches)
        assert report.ok == (not report.findings)
        assert all(finding.cause and finding.cure for finding in report.findings)
        return [finding.kind for finding in report.findings]

    return find


class Unsharded(data.IterableDataset):
    def __init__(self, function):
        self.function = function

    def __iter__(self):
        return map(self.function, range(20))


class OwnsGenerator(data.Dataset):
    def __init__(self, rng, draw):
        self.transform, self.draw = {"rng": rng}, draw

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.draw(self.transform, index)


def seed_own_generator(_):
    info = data.get_worker_info()
    info.dataset.transform["rng"].seed(info.seed)


def reseeds_for_each_sample(transform, index):
    transform["rng"].seed(index)
    return transform["rng"].random()


class Halves(data.IterableDataset):
    """Each shard has the same labels."""

    def __iter__(self):
        return ((data.get_worker_info().id * 100 + n, n % 2) for n in range(20))


HEALTHY = {
    "augmented": (Computed(30, draws), {"shuffle": True}),
    "constant mask": (Computed(30, lambda i: {"x": torch.rand(3), "mask": MASK, "y": 0}), {}),
    "no workers": (Computed(30, lambda i: (np.full(2, np.nan), i / 3, "a")), {"num_workers": 0}),
    "cached by class": (
        Computed(32, [t for t in torch.rand(8, 3) for _ in range(4)].__getitem__),
        {},
    ),
    "sharded": (Sharded(40, draws), {}),
    "equal labels": (Halves(), {}),
    "endless noise": (Unsharded(lambda _: torch.rand(2)), {}),
    "no boxes": (
        Computed(9, lambda i: (torch.ones(i + 1), torch.ones(0, 4))),
        {"collate_fn": identity},
    ),
    "empty text": (Computed(9, lambda _: ""), {}),
    "unbatched": (Computed(9, draws), {"batch_size": None}),
    "numpy": (Computed(9, draws), {"collate_fn": shmloader.numpy_collate}),
    "seeded generator": (
        OwnsGenerator(random.Random(0), lambda t, _: t["rng"].random()),
        {"worker_init_fn": seed_own_generator},
    ),
    "reseeded generator": (OwnsGenerator(random.Random(0), reseeds_for_each_sample), {}),
    "unused generator": (OwnsGenerator(random.Random(0), lambda _, index: index), {}),
    "spawned": (Computed(9, draws), {"multiprocessing_context": "forkserver"}),
}


@pytest.mark.parametrize(("dataset", "options"), HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_dataset_gives_no_finding(kinds, dataset, options):
    assert kinds(dataset, **options) == []


def test_a_batch_that_repeats_its_first_label(kinds, monkeypatch):
    def first_repeated(batch, **_):
        return batch[0].repeat(len(batch))

    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, first_repeated)
    assert kinds(Computed(16, torch.tensor)) == ["wrong_batch"]


def test_a_dataset_on_a_device(kinds):
    assert "accelerator" in kinds(data.TensorDataset(torch.empty(8, device="meta")), num_workers=0)


@pytest.mark.parametrize("batches", [1, 32])
@pytest.mark.parametrize("buffer", [np.zeros(3), torch.zeros(3), {}])
def test_a_reused_buffer(kinds, buffer, batches):
    def load(index):
        buffer[0] = index
        return buffer, index

    assert kinds(Computed(16, load), batches) == ["reused_buffer"]


def test_a_stream_that_reuses_its_buffer(kinds):
    buffer = torch.zeros(3)
    assert kinds(Sharded(40, buffer.fill_)) == ["reused_buffer"]


def test_an_empty_batch(kinds):
    assert kinds(range(4), batch_sampler=[[0], []], collate_fn=torch.tensor) == ["empty_batch"]


@pytest.mark.parametrize(("promised", "batches"), [(8, 32), (40, 32), (40, 1), (8, 1)])
def test_a_wrong_length(kinds, promised, batches):
    class Lying:
        def __iter__(self):
            return iter(range(20))

        def __len__(self):
            return promised

    assert kinds(range(20), batches, sampler=Lying()) == ["wrong_length"]


@pytest.mark.parametrize("odd", [torch.zeros(2, 1), torch.zeros(2).double()])
def test_a_field_whose_rank_or_dtype_changes(kinds, odd):
    assert kinds(Computed(8, lambda i: odd if i > 3 else torch.zeros(2))) == ["changing_field"]


@pytest.mark.parametrize("load", [identity, draws])
def test_a_stream_that_every_worker_repeats(kinds, load):
    assert kinds(Unsharded(load)) == ["repeated_stream"]


@pytest.mark.parametrize(
    ("rng", "draw"),
    [
        (random.Random(0), lambda t, i: sum(t["rng"].random() for _ in range(i + 1))),
        (np.random.default_rng(0), lambda t, i: t["rng"].normal(size=i + 1).sum()),
        (np.random.RandomState(0), lambda t, i: t["rng"].randint(9)),
        (torch.Generator(), lambda t, i: torch.rand(i + 1, generator=t["rng"]).sum()),
    ],
)
def test_a_generator_that_every_worker_copies(kinds, rng, draw):
    assert kinds(OwnsGenerator(rng, draw)) == ["shared_generator"]


def test_a_large_list_is_estimated_and_a_shared_list_is_not(kinds, capsys):
    paths = [f"/data/train/{number:012}.jpg" for number in range(400_000)]
    assert kinds(data.Subset(paths, range(8))) == ["copied_list"]
    mib = sum(map(sys.getsizeof, paths)) / 2**20  # The list itself is only read.
    assert f"about {mib:.0f} MiB" in capsys.readouterr().out
    assert kinds(data.Subset(paths, range(8)), num_workers=0) == []
    assert kinds(data.Subset(shmloader.SharedList(paths), range(8))) == []


def test_the_last_batch_is_looked_at_however_far_it_is(kinds):
    def squeezing(samples):
        return data.default_collate(samples).squeeze()

    assert kinds(range(401), collate_fn=squeezing) == ["changing_field"]


def test_no_batch_at_all(kinds):
    assert kinds(range(3), drop_last=True) == ["empty_batch"]


def test_a_repeated_stream_with_its_own_shuffles_or_an_init_function(kinds):
    class Shuffled(data.IterableDataset):
        def __iter__(self):
            return iter(torch.randperm(200).tolist())

    assert kinds(Shuffled()) == ["repeated_stream"]
    assert kinds(Unsharded(draws), worker_init_fn=random.seed) == ["repeated_stream"]


MODULES_RNG = np.random.default_rng(0)


class Lazy(Computed):
    def __getitem__(self, index):
        return vars(self).setdefault("rng", random.Random(0)).random()


def test_a_generator_in_a_module_a_closure_or_made_on_first_use(kinds):
    rng = random.Random(0)
    for load in (lambda _: MODULES_RNG.random(), lambda _: rng.random()):
        assert kinds(Computed(16, load)) == ["shared_generator"]
    assert kinds(Lazy(16, None)) == ["shared_generator"]


def test_a_reused_buffer_inside_an_object(kinds):
    buffer = torch.zeros(3)
    dataset = Computed(16, lambda index: types.SimpleNamespace(x=buffer.fill_(index)))
    assert kinds(dataset, collate_fn=len) == ["reused_buffer"]


def test_a_stream_keeps_its_place():
    loader = shmloader.DataLoader(Counting(99, identity), None)
    shmloader.check(loader)
    assert next(iter(loader)) == 0


def test_an_error_is_a_finding(kinds):
    assert kinds(Computed(8, lambda index: 1 // (index - 5))) == ["error"]


def test_it_prints_the_first_and_last_shapes(kinds, capsys):
    kinds(Computed(9, lambda index: {"image": torch.zeros(3, 2)}))
    out = capsys.readouterr().out
    assert "batch['image']: Tensor float32 [4, 3, 2]" in out
    assert "batch['image']: Tensor float32 [1, 3, 2]" in out


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize(
    "cls", [shmloader.DataLoader, shmloader.StatefulDataLoader, data.DataLoader]
)
def test_it_leaves_no_trace(cls, options):
    def epochs(checked):
        seed_everything(0)
        dataset = OwnsGenerator(random.Random(0), lambda t, i: (t["rng"].random(), draws(i)))
        loader = cls(dataset, 4, shuffle=True, generator=torch.Generator(), **options)
        seen = []
        for batch in (batch for _ in range(2) for batch in loader):
            seen.append((batch, random_streams()))
            if checked:
                assert shmloader.check(loader, 2).batches == 3
        return seen

    assert_same(epochs(True), epochs(False))


@pytest.mark.filterwarnings("ignore:A bad sample")
@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "fetch_concurrency": 2}])
@pytest.mark.parametrize("batches", [1, 32])
def test_samples_that_are_left_out_are_named_and_not_taken_for_a_wrong_length(options, batches):
    dataset = Computed(12, lambda index: index if index < 8 else None)
    report = shmloader.check(
        shmloader.DataLoader(dataset, 4, max_bad_samples=9, **options), batches
    )
    assert [(each.kind, "index 8" in each.cause) for each in report.findings] == [
        ("bad_samples", True)
    ]
