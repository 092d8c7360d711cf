"""With the same arguments and seed, everything that can be observed is as in stock."""

import copy
import itertools
import pickle
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils import data
from torch.utils.data._utils.collate import default_collate_fn_map
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.map import SequenceWrapper

import shmloader
from support.compare import assert_same, random_streams, seed_everything
from support.datasets import LARGE, Computed, ComputedInBulk, Sharded, draws, identity
from support.depth import examples

BOTH = (shmloader.DataLoader, data.DataLoader)


def sample(index):
    info = data.get_worker_info()
    return {
        "draws": draws(index),
        "worker": (info.id, info.num_workers, info.seed) if info else (-1, 0, 0),
        "tensor": torch.rand(LARGE),
        "array": np.random.rand(3, LARGE // 8),
        "name": f"sample {index}",
    }


def custom_collate(samples):
    return np.stack([each["array"] for each in samples]), samples, torch.rand(1)


def reseed(worker):
    np.random.seed(worker)
    random.random()


class DrawsAsItGoes(data.Sampler):
    """Shows how far ahead, and when, a loader pulls."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        random.random()
        return (int(torch.randint(self.length, ())) for _ in range(self.length))


DATASETS = {
    "map": lambda length: Computed(length, sample),
    "bulk": lambda length: ComputedInBulk(length, sample),
    "map pipe": lambda length: SequenceWrapper(range(length)).map(sample),
    "stream": lambda length: Sharded(length, sample),
    "pipe": lambda length: IterableWrapper(range(length)).shuffle().sharding_filter().map(sample),
}


@st.composite
def cases(draw):
    kind, length = draw(st.sampled_from(list(DATASETS))), draw(st.integers(1, 23))
    options = {"num_workers": draw(st.sampled_from([2, 0, 1, 3]))}
    orders = ["plain"] if kind == "stream" else ["plain", "shuffle"]
    order = draw(st.sampled_from(orders + ["sampler", "batches"] * (kind in ("map", "bulk"))))
    if order == "batches":
        options["batch_sampler"] = data.BatchSampler(DrawsAsItGoes(length), 3, False)
    else:
        options["batch_size"] = draw(st.sampled_from([2, None, 1, 5]))
        options["drop_last"] = bool(options["batch_size"]) and draw(st.booleans())
        options["shuffle"] = order == "shuffle" or None
        options["sampler"] = DrawsAsItGoes(length) if order == "sampler" else None
    if draw(st.booleans()):
        options["collate_fn"] = custom_collate if options.get("batch_size", 1) else identity
    if options["num_workers"]:
        options["prefetch_factor"] = draw(st.sampled_from([None, 1, 3]))
        options["persistent_workers"] = draw(st.booleans())
        options["worker_init_fn"] = draw(st.sampled_from([None, reseed]))
        options["timeout"] = draw(st.sampled_from([0, 60]))
        options["multiprocessing_context"] = draw(st.sampled_from(["fork"] * 5 + ["forkserver"]))
        options["in_order"] = options["num_workers"] > 1 or draw(st.booleans())
    options["pin_memory"] = draw(st.booleans())
    return kind, length, options, draw(st.booleans()), draw(st.sampled_from([None, 0, 1, 3]))


def observe(cls, kind, length, options, has_generator, stop_after):
    seed_everything(7)
    generator = torch.Generator().manual_seed(3) if has_generator else None
    loader = cls(DATASETS[kind](length), generator=generator, **options)
    seen = []
    for limit in (stop_after, None, None):
        for batch in itertools.islice(loader, limit):
            seen.append((batch, torch.rand(1)))
        seen.append((random_streams(), generator and generator.get_state()))
    return seen


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.timeout(400)
@settings(max_examples=examples(120))
@given(cases())
def test_batches_and_streams_match_over_epochs_and_breaks(case):
    assert_same(*(observe(cls, *case) for cls in BOTH))


def test_every_start_method_and_transport_matches(any_workers, transport):
    options = {"batch_size": 3, "shuffle": True, **any_workers}
    options["persistent_workers"] = bool(any_workers)
    assert_same(*(observe(cls, "map", 14, options, False, 2) for cls in BOTH))


def test_a_small_cnn_has_the_same_loss_at_every_step(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(48, 40, 40, 3), dtype=np.uint8)
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(tmp_path / f"{number}.png")

    def load(index):
        image = torch.tensor(np.array(Image.open(tmp_path / f"{index}.png"))).permute(2, 0, 1)
        return (image.flip(2) if random.random() < 0.5 else image) / 255, index % 3

    def train(cls):
        seed_everything(0)
        nn = torch.nn
        model = nn.Sequential(nn.Conv2d(3, 4, 5, 5), nn.Dropout(), nn.Flatten(), nn.Linear(256, 3))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        loader = cls(Computed(48, load), batch_size=8, shuffle=True, num_workers=2)
        for images, labels in itertools.chain(loader, loader, loader):
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    ours, stock = (list(train(cls)) for cls in BOTH)
    assert ours == stock
    assert len(set(ours)) == 18


def test_out_of_order_delivers_what_is_ready(tmp_path):
    def load(index):
        while index == 0 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return index

    batches = iter(shmloader.DataLoader(Computed(20, load), None, num_workers=2, in_order=False))
    early = list(itertools.islice(batches, 18))
    (tmp_path / "go").touch()
    assert list(batches) == [0, 2]
    assert sorted(early) == [1, *range(3, 20)]


def test_options_are_read_when_the_iterator_is_built():
    def first(cls):
        loader = cls(Computed(4, lambda index: np.random.rand()), num_workers=1)
        loader.worker_init_fn = reseed
        return next(iter(loader))

    assert_same(*map(first, BOTH))


def test_indices_may_be_any_object_of_any_size():
    indices = [
        ("key", 1),
        b"x" * 5_000_000,
        torch.arange(100_000),
        np.arange(3),
        list(range(99_999)),
    ]
    options = {"sampler": indices, "batch_size": None, "collate_fn": identity, "num_workers": 2}
    assert_same(list(shmloader.DataLoader(Computed(0, identity), **options)), indices)


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda i: torch.full((LARGE,), i, dtype=torch.int32 if i % 2 else torch.float32),
        lambda i: torch.full((128, 256), i).t(),
        lambda i: torch.full((LARGE,), i).as_subclass(Tagged),
        lambda i: torch.full((2, 8, 8, 8), i).contiguous(memory_format=torch.channels_last),
        lambda i: np.full(LARGE, i, np.uint64),
        lambda i: np.full((64, 256), i, order="F"),
        lambda i: (np.float32(i), np.array(i), True, torch.tensor(i), torch.empty(0, 3)),
    ],
)
def test_default_collation_matches(make):
    ours, stock = (list(cls(Computed(6, make), batch_size=2, num_workers=1)) for cls in BOTH)
    assert_same(ours, stock)
    if isinstance(stock[0], torch.Tensor):
        assert ours[0].stride() == stock[0].stride()


def test_the_users_collate_entries_are_kept(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, lambda batch, **_: torch.cat(batch))
    dataset = Computed(4, lambda i: (torch.full((i + 1,), i), np.full(2, i)))
    assert_same(*(list(cls(dataset, batch_size=2, num_workers=1)) for cls in BOTH))


def test_a_stream_that_is_longer_than_it_said_is_warned_of():
    class Lying(Sharded):
        def __len__(self):
            return 2

    for cls in BOTH:
        loader = cls(Lying(5, identity), num_workers=1)
        assert len(loader) == 2
        with pytest.warns(UserWarning, match="was reported to be 2"):
            assert len(list(loader)) == 5


@pytest.mark.parametrize("workers", [0, 1])
def test_the_profiler_sees_each_next(workers):
    def ranges(cls):
        with torch.profiler.profile() as profile:
            list(cls(range(3), num_workers=workers))
        return [event.name for event in profile.events() if "DataLoader" in event.name]

    ours, stock = map(ranges, BOTH)
    assert ours == stock
    assert ours


def test_a_persistent_loader_returns_one_iterator_with_daemonic_workers():
    with shmloader.DataLoader(range(4), num_workers=2, persistent_workers=True) as loader:
        first = iter(loader)
        assert iter(loader) is first is loader._iterator
        assert [worker.daemon for worker in first._workers] == [True, True]
        assert len(first) == 4


def test_the_sampler_is_pulled_on_the_calling_thread():
    threads = set()
    sampler = (threads.add(threading.get_ident()) or index for index in range(20))
    assert len(list(shmloader.DataLoader(range(20), sampler=sampler, num_workers=2))) == 20
    assert threads == {threading.get_ident()}


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_used_loader_can_be_copied(clone, persistent):
    loader = shmloader.DataLoader(range(9), 2, num_workers=2, persistent_workers=persistent)
    want = list(loader)
    for ours, twins, wanted in zip(loader, clone(loader), want, strict=True):
        assert_same([ours, twins], [wanted, wanted])


def test_the_sharing_strategy_is_left_alone():
    before = torch.multiprocessing.get_sharing_strategy()
    dataset = Computed(2, lambda _: torch.multiprocessing.get_sharing_strategy())
    assert list(shmloader.DataLoader(dataset, None, num_workers=1)) == [before, before]
    assert torch.multiprocessing.get_sharing_strategy() == before


@pytest.mark.parametrize("options", [{}, {"max_worker_restarts": 1}])
def test_threads_may_share_an_iterator_that_has_no_workers(options):
    dataset = Computed(4000, lambda index: time.sleep(0.0005) or index)
    batches = iter(shmloader.DataLoader(dataset, None, sampler=range(4000), **options))
    with ThreadPoolExecutor(8) as threads:
        shares = list(threads.map(list, [batches] * 8))
    assert sorted(itertools.chain(*shares)) == list(range(4000))


def test_without_workers_a_reset_or_a_refused_iterator_draws_what_stocks_draws():
    def draws_of(cls):
        seed_everything(0)
        first = list(batches := iter(loader := cls(range(8), 4, shuffle=True)))
        batches._reset(loader)
        second, loader.timeout = list(batches), 1
        with pytest.raises(AssertionError, match="timeout"):
            iter(loader)
        return first, second, random_streams()

    assert_same(*map(draws_of, BOTH))


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("cls", BOTH)
@pytest.mark.parametrize("pins", [False, True])
def test_without_workers_an_error_keeps_its_context_inside_an_except_block(cls, pins):
    def load(index):
        try:
            raise KeyError(index)
        except KeyError:
            raise OSError from None

    try:
        raise ValueError
    except ValueError:
        with pytest.raises(OSError) as caught:
            next(iter(cls(Computed(1, load), pin_memory=pins)))
    assert type(caught.value.__context__) is KeyError
