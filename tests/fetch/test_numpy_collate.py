import collections

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import default_collate

from shmloader import DataLoader, get_batch_info, numpy_collate
from support.compare import assert_same
from support.datasets import LARGE, Computed, filled, is_filled
from support.processes import is_in_ring, region_of

Pair = collections.namedtuple("Pair", "left right")


def sample(index):
    return {
        "tensors": Pair(filled(index), torch.full((3, 2), index).t()),
        "arrays": (np.full(LARGE, index, np.uint16), np.array(index, np.float16)),
        "scalars": [index, index / 2, index > 1, np.float32(index), np.bool_(index)],
        "text": (str(index), np.str_("a"), b"b"),
    }


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("cls", [DataLoader, torch.utils.data.DataLoader])
def test_it_is_default_collate_with_arrays(cls, workers):
    got = list(cls(Computed(6, sample), 3, num_workers=workers, collate_fn=numpy_collate))
    # torch 2.6 cannot collate the bools of a recent NumPy.
    samples = tree_map_only(np.bool_, bool, [sample(index) for index in range(6)])
    want = [default_collate(samples[:3]), default_collate(samples[3:])]
    assert_same(got, tree_map_only(torch.Tensor, torch.Tensor.numpy, want))


@pytest.mark.parametrize("dtype", [">i4", "M8[s]", "U3", "i2,f4", object, np.uint64])
def test_numpys_own_dtypes_are_kept(dtype):
    rows = np.arange(6).astype(dtype).reshape(2, 3)
    assert_same(numpy_collate(list(rows)), rows)


@pytest.mark.parametrize("numbers", [[1.0, None], [1, "a"], [-1, 2**63]])
def test_numbers_are_not_changed_in_silence(numbers):
    with pytest.raises(ValueError, match="no numeric dtype"):
        numpy_collate(numbers)


def test_a_dtype_that_numpy_lacks_names_its_field():
    samples = [{"ok": 1, "logits": [torch.zeros(2, dtype=torch.bfloat16)]}] * 2
    with pytest.raises(TypeError, match=r"sample\['logits'\]\[0\].*bfloat16"):
        numpy_collate(samples)


@pytest.mark.parametrize(
    "collate", [numpy_collate, pytest.param(np.stack, marks=pytest.mark.patches)]
)
@pytest.mark.parametrize("load", [filled, lambda index: filled(index).numpy()])
def test_the_worker_writes_straight_into_the_ring(collate, load):
    def collate_and_locate(samples):
        batch = collate(samples)
        return batch, region_of(batch.ctypes.data)

    loader = DataLoader(Computed(8, load), 2, num_workers=1, collate_fn=collate_and_locate)
    for batch, written_at in loader:
        assert region_of(batch.ctypes.data) == written_at
        assert is_in_ring(written_at)


@pytest.mark.patches
def test_temporary_arrays_leave_the_ring_and_results_come_back_to_it():
    def collate(samples):
        batch = np.stack(samples)
        place = region_of(batch.ctypes.data)
        is_temporary = get_batch_info().batch_index < 10
        return torch.tensor(batch) if is_temporary else batch, place

    loader = DataLoader(Computed(120, filled), 2, num_workers=1, collate_fn=collate)
    batches, places = zip(*loader, strict=True)
    assert all(is_filled(batch, number) for number, batch in enumerate(batches))
    in_ring = [is_in_ring(place) for place in places]
    assert not any(in_ring[1:10])
    assert all(in_ring[-10:])
