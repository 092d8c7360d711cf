"""Gathered and natively collated batches are stock's, bit for bit and stride for stride."""

import collections
import contextlib
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data
from torch.utils._pytree import tree_leaves
from torch.utils.data._utils.collate import default_collate_fn_map

import shmloader
from shmloader._base import native
from shmloader._fetch import tables
from shmloader._fetch.spare_storages import SpareStorages
from support.compare import assert_same, iterating, random_streams, seed_everything
from support.datasets import Computed
from support.depth import examples

BOTH = (shmloader.DataLoader, data.DataLoader)
DTYPES = ["?", "u1", "i1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8"]
LENGTH = 6
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def outcomes(cls, dataset, tasks, **options):
    """Each batch with its strides, or the type of its error."""
    seed_everything(0)
    seen = []
    with iterating(cls(dataset, batch_sampler=tasks, **options)) as batches:
        for _ in tasks:
            try:
                batch = next(batches)
            except Exception as error:
                seen.append(type(error))
            else:
                seen.append((batch, [strides_of(leaf) for leaf in tree_leaves(batch)]))
    return seen, random_streams()


def strides_of(leaf):
    return leaf.stride() if isinstance(leaf, torch.Tensor) else getattr(leaf, "strides", None)


def assert_as_in_stock(dataset, tasks, **options):
    assert_same(*(outcomes(cls, dataset, tasks, **options) for cls in BOTH))


def random_table(rng, dtype, row_shape, as_tensor):
    """Perhaps permuted, with gaps, expanded or reversed."""
    shape = (LENGTH, *row_shape)
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.4 else range(len(shape))
    steps = [rng.choice([1, 1, 1, 2]) for _ in shape]
    numbers = np.random.default_rng(rng.getrandbits(9))
    whole = numbers.integers(99, size=[shape[d] * steps[d] for d in order]).astype(dtype)
    table = whole.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    if as_tensor:
        tensor = torch.from_numpy(table)
        return rng.choice([tensor] * 9 + [tensor[:1].expand(shape), tensor.conj()])
    return rng.choice([table] * 9 + [table[::-1], table[..., ::-1]])


def random_form(rng, depth=2):
    """A function that makes datasets of LENGTH samples, which mostly have one structure."""
    kind = rng.choice(["table", "tables"] + ["subset", "concat", "tuple", "dict"] * (depth > 0))
    if kind in ("table", "tables"):
        columns = [
            (
                rng.choice(DTYPES),
                [rng.choice([1, 1, 2, 3, 3, 3, 3, 0]) for _ in range(rng.randrange(6))],
            )
            for _ in range(rng.randint(1, 3))
        ]
        as_tensor = rng.random() < 0.5
        if kind == "table":
            return lambda: random_table(rng, *columns[0], as_tensor)
        return lambda: data.TensorDataset(*(random_table(rng, *each, True) for each in columns))
    inner, other = random_form(rng, depth - 1), random_form(rng, depth - 1)
    as_indices = rng.choice(
        [list, tuple, np.array, torch.tensor, np.int32, lambda _: range(5, -1, -1)]
    )
    return {
        "subset": lambda: data.Subset(inner(), as_indices(rng.choices(range(-6, 6), k=LENGTH))),
        "concat": lambda: data.Subset(
            data.ConcatDataset([inner(), rng.choice([inner] * 5 + [other])(), inner()]),
            rng.sample(range(3 * LENGTH), LENGTH),
        ),
        "tuple": lambda: data.StackDataset(inner(), other()),
        "dict": lambda: data.StackDataset(b=inner(), a=other()),
    }[kind]


def random_tasks(rng):
    odd = [LENGTH, -LENGTH - 1, True, np.int64(2), torch.tensor(1), 2**70, 1.0, slice(0, 1)]
    tasks = [rng.choices(range(-LENGTH, LENGTH), k=rng.randint(1, 7)) for _ in range(3)]
    return [*tasks, [0, rng.choice(odd)], []]


def check_random_nesting(seed, workers):
    rng = random.Random(seed)
    collate = rng.choice([None, shmloader.numpy_collate])
    assert_as_in_stock(
        random_form(rng)(), random_tasks(rng), collate_fn=collate, num_workers=workers
    )


@pytest.mark.hypothesis
def test_random_nestings_without_workers():
    for seed in range(examples(1500)):
        check_random_nesting(seed, workers=0)


@pytest.mark.hypothesis
def test_random_nestings_in_a_worker():
    for seed in range(examples(300)):
        check_random_nesting(seed, workers=1)


def is_gathered(dataset, indices=(0, 1)):
    return (
        native.Lender(SpareStorages()).gather(dataset, list(indices), False, tables.describe)
        is not None
    )


def test_many_of_the_random_nestings_are_gathered():
    assert sum(is_gathered(random_form(random.Random(seed))()) for seed in range(200)) > 40


ROWS = torch.arange(24.0).view(LENGTH, 4)


class Named(data.TensorDataset):
    name = "Overrides nothing."


def test_the_usual_datasets_are_gathered(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS.numpy())
    pair = data.TensorDataset(ROWS[:, :3], ROWS[:, 3])
    for dataset in (
        *data.random_split(pair + pair, [8, 4]),
        data.StackDataset(x=ROWS, y=np.arange(LENGTH)),
        np.asfortranarray(ROWS),
        np.load(tmp_path / "rows.npy", mmap_mode="r"),
        Named(ROWS),
    ):
        assert is_gathered(dataset)
        assert_as_in_stock(dataset, [[3, 0, 3]])


class Doubled(data.TensorDataset):
    def __getitem__(self, index):
        return [2 * row for row in super().__getitem__(index)]


class Reversed(data.TensorDataset):
    def __getitems__(self, indices):
        return [self[index] for index in reversed(indices)]


class Noisy(data.TensorDataset):
    __init__ = data.Dataset.__init__
    tensors = property(lambda _: (ROWS + torch.rand(1),))


class Tagged(torch.Tensor):
    pass


def with_own_bulk_method():
    dataset = data.TensorDataset(ROWS)
    dataset.__getitems__ = lambda indices: [(ROWS[0],)] * len(indices)
    return dataset


UNUSUAL = {
    "__getitem__": lambda: Doubled(ROWS),
    "__getitems__": lambda: Reversed(ROWS),
    "a property": Noisy,
    "an instance's method": with_own_bulk_method,
    "a subclass": lambda: data.TensorDataset(ROWS, ROWS.as_subclass(Tagged)),
    "requires_grad": lambda: data.TensorDataset(ROWS, ROWS.clone().requires_grad_()),
    "sparse": lambda: data.TensorDataset(ROWS, ROWS.to_sparse()),
    "meta": lambda: data.TensorDataset(ROWS, ROWS.to("meta")),
    "quantized": lambda: data.TensorDataset(
        ROWS, torch.quantize_per_tensor(ROWS, 1, 0, torch.qint8)
    ),
    "a mask as indices": lambda: data.Subset(ROWS, torch.ones(LENGTH, dtype=torch.uint8)),
    "big-endian": lambda: ROWS.numpy().astype(">f4"),
    "masked": lambda: np.ma.masked_less(ROWS.numpy(), 3),
}


@pytest.mark.parametrize("wrap", [lambda it: it, lambda it: data.Subset(it, range(LENGTH))])
@pytest.mark.parametrize("make", UNUSUAL.values(), ids=UNUSUAL)
def test_anything_else_takes_the_ordinary_path(make, wrap):
    assert not is_gathered(wrap(make()))
    assert_as_in_stock(wrap(make()), [[1, 2], [5]])


def test_a_dataset_may_change_between_batches(monkeypatch):
    def observe(cls):
        inner = data.TensorDataset(ROWS.clone())
        subset = data.Subset(inner, [0, 1, 2])
        changes = [
            lambda: inner.tensors[0].add_(1),
            lambda: subset.indices.reverse(),
            lambda: setattr(inner, "tensors", (ROWS.int(), ROWS[:, 0])),
            lambda: setattr(subset, "dataset", data.TensorDataset(-ROWS)),
            lambda: patch.setitem(
                default_collate_fn_map, torch.Tensor, lambda b, **_: torch.cat(b)
            ),
            lambda: patch.setattr(data.TensorDataset, "__getitem__", lambda _, index: index),
            list,
        ]
        with monkeypatch.context() as patch:
            batches = zip(cls(subset, batch_sampler=[[0, 1]] * 7), changes, strict=True)
            return [(batch, change())[0] for batch, change in batches]

    assert_same(*map(observe, BOTH))


@pytest.mark.parametrize("key", [dict, collections.abc.Sequence, bool, str, np.float32, Tagged])
def test_the_users_entries_in_torchs_map_count(monkeypatch, key):
    monkeypatch.setitem(default_collate_fn_map, key, lambda batch, **_: "theirs")
    assert_as_in_stock([{"a": (1, True, "b", np.float32(1))}] * 2, [[0, 1]])
    assert_as_in_stock(np.ones(2, np.float32), [[0, 1]])


@pytest.mark.parametrize(
    "mode",
    [torch.inference_mode, lambda: torch.device("meta"), lambda: torch.autocast("cpu")],
)
def test_modes_act_as_in_stock(mode):
    for dataset in (data.TensorDataset(ROWS, ROWS.half()), [(1, 2.0, np.ones(2))] * 2):
        seen = []
        for batches in [iter(cls(dataset, 2)) for cls in BOTH]:
            with mode(), contextlib.suppress(RuntimeError):
                seen.append([(leaf, leaf.is_inference()) for leaf in next(batches)])
        assert len(seen) in (0, 2)
        assert_same(seen[:1], seen[1:])


Pair = collections.namedtuple("Pair", "left right")
NUMBERS = [st.integers(-9, 9), st.integers(), st.floats(), st.booleans()]
LEAVES = [*NUMBERS, st.one_of(NUMBERS), st.text(max_size=2), st.binary(max_size=2), st.none()]
LEAVES += [
    st.builds(make, st.integers(0, 9))
    for make in (
        np.float32,
        lambda n: np.full((2, 3), n, np.int16),
        lambda n: np.full((2, 3), n, order="CF"[n % 2]),
        lambda n: np.full(2, n, "fd"[n // 8]),
        lambda n: np.array(n),
        lambda n: torch.full((2, 1 + n // 9), n),
        lambda n: torch.full((3, 400, 400), n).permute(1, 2, 0),
        lambda n: torch.full((2, 3, 200, 200), n).to(memory_format=torch.channels_last),
    )
]
SAMPLES = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        st.builds(st.tuples, inner, inner)
        | st.builds(lambda each: st.lists(each, min_size=1, max_size=2), inner)
        | st.builds(lambda a, b: st.builds(Pair, a, b), inner, inner)
        | st.builds(lambda a, b: st.fixed_dictionaries({"a": a}, optional={1: b}), inner, inner)
        | st.builds(lambda a: st.builds(collections.OrderedDict, a=a), inner)
    ),
    max_leaves=4,
)


@settings(max_examples=examples(400))
@given(SAMPLES.flatmap(lambda each: st.lists(each, min_size=1, max_size=3)), st.booleans())
def test_random_samples_are_collated_as_in_stock(samples, as_arrays):
    dataset, collate = (
        Computed(3, samples.__getitem__),
        shmloader.numpy_collate if as_arrays else None,
    )
    assert_as_in_stock(dataset, [list(range(len(samples)))], collate_fn=collate)


@pytest.mark.parametrize("dtype", ["?", "f2", "f4", "f8", "c8"])
@pytest.mark.parametrize("shape", [(LENGTH,), (LENGTH, 2), (LENGTH, 2, 2)])
@pytest.mark.parametrize("collate", [None, shmloader.numpy_collate])
def test_bytes_that_a_conversion_would_change(dtype, shape, collate):
    patterns = np.array([0x7E01FFFF, 0x7F800001, 0xFF0002FF, 0x7FF00000], np.uint32)
    table = np.resize(patterns.view(dtype), shape[::-1]).T
    if outcomes(data.DataLoader, table, [[0]], collate_fn=collate)[0] == [TypeError]:
        assert table[0].dtype == bool
        pytest.skip("This torch cannot collate this NumPy's bools, so there is nothing to compare.")
    for dataset in (table, np.ascontiguousarray(table), torch.from_numpy(table)):
        assert_as_in_stock(dataset, [[0, 1, 2], [5], [3, 4]], collate_fn=collate)


def test_a_column_whose_storage_was_freed_raises_as_in_stock():
    column = ROWS.clone()
    column.untyped_storage().resize_(0)
    assert_as_in_stock(data.TensorDataset(ROWS, column), [[0, 1]])


def test_a_mode_that_a_workers_collate_enters_sees_the_stack():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return 2 * result if function is torch.stack else result

    def collate(rows):
        with Doubling():
            return data.default_collate(rows)

    assert_as_in_stock(ROWS, [[0, 1]], collate_fn=collate, num_workers=1)
