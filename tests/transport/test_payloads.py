"""Any payload arrives as it left."""

import collections
import dataclasses
import functools
import itertools
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from shmloader import DataLoader
from shmloader._base import machine
from shmloader._transport import codec, reducers
from support.compare import assert_same
from support.datasets import LARGE, Computed, identity
from support.depth import examples
from support.processes import eventually

Point = collections.namedtuple("Point", "x y")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@dataclasses.dataclass
class Record:
    tensor: torch.Tensor
    array: np.ndarray


class Labelled(torch.Tensor):
    pass


def send(make):
    (batch,) = DataLoader(Computed(1, lambda _: make()), None, num_workers=1, collate_fn=identity)
    return batch


def grid(side):
    return torch.arange(side * side, dtype=torch.float32).view(side, side)


def array(side, dtype=np.float64):
    return np.arange(side * side).reshape(side, side).astype(dtype)


PAYLOADS = {
    "empty": lambda n: [torch.empty(0), torch.empty(n, 0, 2), np.empty((0, n)), b""],
    "0-d": lambda n: [torch.tensor(n), np.array(1.5), np.float16(2), grid(n)[1, 1]],
    "strided": lambda n: [grid(n)[::2, 1::3], grid(n).t(), grid(n).diagonal(), grid(n)[1:]],
    "expanded": lambda n: [grid(n)[0].expand(5, n), grid(n)[:, 0].expand(2, n)],
    "windows": lambda n: grid(n).view(-1).unfold(0, 4, 2),
    "conjugate": lambda n: [(grid(n) * 1j).conj(), (grid(n) * 1j).conj().imag],
    "quantized": lambda n: [
        torch.quantize_per_tensor(grid(n), 0.5, 3, torch.qint8),
        torch.quantize_per_tensor(grid(n), 0.5, 3, torch.qint32)[1:, ::2],
        torch.quantize_per_channel(grid(n), torch.ones(n), torch.zeros(n).long(), 0, torch.quint8),
    ],
    "sparse": lambda n: [grid(n).to_sparse(), grid(n).to_sparse_csr(), grid(n).to_sparse_bsc(2)],
    "nested": lambda n: [
        torch.nested.nested_tensor([grid(n), grid(n)[1:]]),
        torch.nested.nested_tensor([grid(n), grid(n)[1:]], layout=torch.jagged),
    ],
    "grad": lambda n: [grid(n).requires_grad_(), torch.nn.Parameter(grid(n), requires_grad=False)],
    "meta": lambda n: torch.empty(n, 3, device="meta"),
    "shared": lambda n: grid(n).share_memory_(),
    "array orders": lambda n: [array(n).T, array(n)[::-1], array(n)[::2, ::-3], array(n)[:, :1]],
    "broadcast": lambda n: np.broadcast_to(array(n)[0], (n, n)),
    "array dtypes": lambda n: [
        array(n, dtype)
        for dtype in (">i4", "M8[s]", "m8[ms]", "U7", "S3", object, "f4", "?", "c16")
    ],
    "structured": lambda n: [array(n, "i2,>f8"), array(n, "i2,f8")["f1"], array(n, "i2,O")],
    "array classes": lambda n: [
        array(n, "i2,f8").view(np.recarray),
        np.ma.masked_less(array(n), 5),
    ],
    "containers": lambda n: [
        Record(grid(n), array(n)),
        Point(grid(n), {1: (array(n),)}),
        collections.OrderedDict(a=grid(n)),
        collections.UserDict(a=array(n)),
    ],
    "bytes": lambda n: [bytes(range(256)) * n * n, bytearray(n * n), "é" * n * n],
}


@pytest.mark.parametrize("side", [4, 256])
@pytest.mark.parametrize("make", PAYLOADS.values(), ids=PAYLOADS)
def test_it_arrives_as_it_left(make, side, transport):
    assert_same(send(lambda: make(side)), make(side))


def test_every_torch_dtype():
    raw = torch.arange(LARGE * 4).to(torch.uint8) % 2
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    plain = sorted((d for d in dtypes if not str(d).startswith("torch.q")), key=str)
    for size in (64, len(raw)):
        got = send(lambda size=size: [raw[:size].clone().view(dtype) for dtype in plain])
        assert [tensor.dtype for tensor in got] == plain
        assert all(torch.equal(tensor.view(torch.uint8), raw[:size]) for tensor in got)


def test_dense_strides_are_kept():
    def make():
        images = torch.rand(4, 3, 64, 64)
        return images.to(memory_format=torch.channels_last), grid(200).t(), array(200).T

    images, transposed, fortran = send(make)
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert transposed.stride() == (1, 200)
    assert fortran.flags.f_contiguous


@pytest.mark.parametrize("protocol", [pickle.DEFAULT_PROTOCOL, 5])
def test_permuted_arrays_have_the_strides_that_pickling_gives(protocol, monkeypatch):
    """Stock's default protocol is 5 from Python 3.14 on."""
    monkeypatch.setattr(pickle, "dumps", functools.partial(pickle.dumps, protocol=protocol))
    kept = reducers.pickling_keeps_axis_order()
    monkeypatch.setattr(codec, "_REDUCE_PERMUTED", reducers.reduce_permuted if kept else None)
    for dtype in ("f4", "U2", "M8[s]"):
        block = np.arange(48).astype(dtype).reshape(2, 1, 4, 6)
        for axes in itertools.permutations(range(4)):
            for view in (block.transpose(axes), block[..., ::2].transpose(axes)):
                got, want = codec.loads(codec.dumps(view)), pickle.loads(pickle.dumps(view))
                assert_same([got, got.strides], [want, want.strides])


def test_arrays_are_ordinary_writable_and_aligned():
    for got in send(lambda: [array(3), array(200), array(200)[1:], array(200, ">i4")]):
        assert type(got) is np.ndarray
        assert got.flags.writeable
        assert got.ctypes.data % 64 == 0


def test_a_subclass_keeps_its_attributes():
    def make():
        tensor = grid(512)[:2].as_subclass(Labelled)
        tensor.affine = grid(4)
        return tensor

    got = send(make)
    assert_same([got, got.affine], [make(), grid(4)])
    assert got.untyped_storage().nbytes() == got.nbytes


@pytest.mark.parametrize("side", [4, 256])
def test_identity_and_overlap_are_as_in_stock(side):
    def make():
        tensor, numbers = grid(side), array(side)
        cycle = [tensor, tensor, tensor[1:], tensor.view(torch.uint8)[0], numbers, numbers[1:]]
        cycle.append(cycle)
        return cycle

    for cls in (DataLoader, torch.utils.data.DataLoader):
        (got,) = cls(Computed(1, lambda _: make()), None, num_workers=1, collate_fn=identity)
        assert got[0] is got[1]
        assert got[-1] is got
        got[0].zero_()
        got[4][:] = 0
        assert not got[2].any()
        assert not got[3].any()
        assert got[5].all()


@pytest.mark.parametrize("side", [4, 256])
def test_tensors_made_from_one_array_are_independent_as_in_stock(side):
    dataset = Computed(1, lambda _: (np.stack([array(side)]),) * 2)
    for cls in (DataLoader, torch.utils.data.DataLoader):
        ((inputs, targets),) = cls(dataset, None, num_workers=1)
        inputs.zero_()
        assert targets.any()


def test_thin_overlapping_slices_of_a_huge_table_cost_the_slices():
    table = grid(2048)
    got = send(lambda: [table[:, 5:9], table[:, 6:10]])
    assert_same(got, [table[:, 5:9], table[:, 6:10]])
    assert [view.untyped_storage().nbytes() for view in got] == [2048 * 16] * 2


def test_a_small_view_of_a_huge_storage_costs_the_view():
    huge = torch.empty(1 << 28)
    loader = DataLoader(Computed(1, lambda _: [huge[:5], huge[7 :: 1 << 24]]), None, num_workers=1)
    ((head, spread),) = loader
    assert (head.untyped_storage().nbytes(), spread.untyped_storage().nbytes()) == (20, 64)
    assert loader.stats().ring_bytes < 1 << 20


@pytest.mark.long
def test_a_leaf_over_two_gibibytes():
    if machine.spare_memory() < 8 << 30:
        pytest.skip("needs 8 GiB of free memory")
    size = (1 << 31) + 4097

    def make():
        leaf = np.zeros(size, np.uint8)
        leaf[[0, 1 << 31, -1]] = 1, 2, 3
        return torch.from_numpy(leaf)

    got = send(make)
    assert (len(got), got[[0, 1 << 31, -1]].tolist()) == (size, [1, 2, 3])


class Handle:
    def __init__(self, storage):
        self.storage = storage

    def __reduce__(self):
        raise TypeError("only the registered reducer can do this")


def test_registered_reducers_are_honoured_and_may_pass_storages(monkeypatch):
    monkeypatch.setitem(ForkingPickler._extra_reducers, Handle, lambda h: (Handle, (h.storage,)))
    got = send(lambda: Handle(grid(256)._typed_storage()))
    assert_same(torch.empty(0).set_(got.storage), grid(256).view(-1))


@pytest.mark.parametrize("make", [torch.zeros, np.zeros])
def test_unequal_shapes_name_the_field_the_shapes_and_the_indices(make):
    dataset = Computed(8, lambda i: {"label": i, "image": make((3, 5 if i == 6 else 4))})
    with pytest.raises(RuntimeError) as caught:
        list(DataLoader(dataset, batch_size=4, num_workers=1))
    text = "sample['image'] is [3, 4] at dataset index 4 and [3, 5] at dataset index 6"
    assert text in str(caught.value)


@st.composite
def leaves(draw):
    dtype = draw(st.sampled_from(["?", "u1", "i2", "f4", "i8", "c16"]))
    shape = draw(arrays.array_shapes(min_dims=0, min_side=0, max_dims=4, max_side=14))
    whole = np.random.default_rng(draw(st.integers(0, 9))).integers(99, size=shape).astype(dtype)
    views = [np.asarray(whole[draw(arrays.basic_indices(shape))]) for _ in range(2)]
    views = [view.transpose(draw(st.permutations(range(view.ndim)))) for view in views]
    as_tensors = draw(st.booleans()) and all(min(v.strides, default=0) >= 0 for v in views)
    return [torch.from_numpy(view) for view in views] if as_tensors else views


@settings(max_examples=examples(300))
@given(
    st.recursive(
        leaves()
        | st.integers()
        | st.text()
        | st.binary()
        | arrays.arrays(arrays.array_dtypes(), 3),
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
        max_leaves=6,
    )
)
def test_the_codec_round_trips(value):
    assert_same(codec.loads(codec.dumps(value)), value)


SPLITS = {
    "first columns": lambda table: (table[:, :3], table[:, 3:]),
    "last column": lambda table: (table[:, -1], table[:, :-1]),
    "beside overlapping parts": lambda table: (table[:, 0], table[:, 1:], table[:, 2:]),
    "one of many": lambda table: table.unbind(1),
}


@pytest.mark.parametrize("split", SPLITS.values(), ids=SPLITS)
def test_labels_that_are_sliced_from_a_table_cost_the_labels(split):
    got = send(lambda: split(grid(300)))
    assert_same(got, split(grid(300)))
    assert got[0].untyped_storage().nbytes() == got[0].nbytes


def test_the_large_parts_of_a_table_keep_their_strides():
    got = send(lambda: grid(300).view(-1, 3).unbind(1))
    assert [column.stride() for column in got] == [(3,)] * 3


@settings(max_examples=examples(300))
@given(st.data())
def test_views_share_memory_on_arrival_exactly_where_they_did(data):
    shape = data.draw(arrays.array_shapes(min_dims=1, max_dims=4, min_side=2, max_side=7))
    whole = torch.arange(np.prod(shape)).view(shape)
    forward = st.builds(slice, st.integers(0, 3), st.integers(1, 7), st.integers(1, 3))
    views = [whole[data.draw(st.tuples(*[forward] * len(shape)))] for _ in range(3)]
    got = codec.loads(codec.dumps(views))
    assert_same(got, views)
    views[0].fill_(-1), got[0].fill_(-1)
    assert_same(got, views)


def test_large_tasks_reach_a_worker_while_the_loop_is_busy(tmp_path, transport):
    def load(indices):
        (tmp_path / str(int(indices[0]))).touch()
        return int(sum(indices[::1000]))

    tasks = [make(n, n + 300_000) for n, make in enumerate([torch.arange, np.arange] * 6)]
    tasks += [list(range(n, n + 300_000)) for n in range(12, 16)]
    batches = iter(DataLoader(Computed(0, load), None, sampler=tasks, num_workers=2))
    assert eventually(lambda: len(list(tmp_path.iterdir())) == 4)
    assert list(batches) == [int(sum(task[::1000])) for task in tasks]
