"""device=. tests/accelerator/test_loader.py has what needs streams."""

import collections
import dataclasses
import pickle
import types

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from shmloader import DataLoader, StatefulDataLoader
from support.compare import assert_same
from support.datasets import Computed, filled, identity, is_filled
from support.processes import run, script

Pair = collections.namedtuple("Pair", "image label")


@dataclasses.dataclass(frozen=True)
class Frozen:
    tensor: torch.Tensor
    name: str


class MovesItself:
    def __init__(self, tensor):
        self.tensor, self.stays = tensor, tensor.clone()

    def to(self, device):
        self.tensor = self.tensor.to(device)

    def __eq__(self, other):
        return (self.tensor.device, self.stays.device) == (other.tensor.device, other.stays.device)


def everything(device):
    def tensor():
        return torch.ones(2, 3, device=device)

    own = MovesItself(torch.ones(2))
    own.to(device)
    return {
        "plain": [tensor(), (tensor(), 1), Pair(tensor(), "a")],
        "mappings": [collections.OrderedDict(a=tensor()), collections.UserDict(a=tensor())],
        "others": [Frozen(tensor(), "b"), own],
        "untouched": [np.arange(3), None, b"x", types.SimpleNamespace(a=1)],
    }


def on_cpu(_):
    return everything("cpu")


@pytest.mark.parametrize("device", ["cpu", torch.device("meta")])
def test_each_tensor_moves_and_the_structure_stays(any_workers, device):
    loader = StatefulDataLoader(range(3), collate_fn=on_cpu, device=device, **any_workers)
    assert_same(list(loader), [everything(device)] * 3)
    assert pickle.loads(pickle.dumps(loader)).device == device


def test_the_datasets_own_objects_are_left_as_they_are():
    sample = everything("cpu")
    sample["twice"] = [sample["plain"][0]] * 2
    sample["packed"] = pack_sequence([torch.ones(2)])
    (batch,) = DataLoader([sample], None, collate_fn=identity, device="meta")
    assert batch["twice"][0] is batch["twice"][1]
    assert batch["untouched"] is sample["untouched"]
    assert (batch["packed"].data.is_meta, batch["packed"].batch_sizes.is_cpu) == (True, True)
    assert_same({key: sample[key] for key in everything("cpu")}, everything("cpu"))


class CannotMove:
    def to(self, device):
        raise MemoryError("the device is full")


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_takes_its_batchs_place(workers):
    batches = iter(DataLoader([0, CannotMove(), 2], None, num_workers=workers, device="meta"))
    assert next(batches) == 0
    with pytest.raises(MemoryError, match="is full"):
        next(batches)
    assert list(batches) == [2]


@pytest.mark.parametrize("device", ["cuda:99", "xpu:99", "nonsense", 99])
def test_a_missing_device_is_refused_at_once(device):
    with pytest.raises(ValueError, match=f"device={device!r} is not available here"):
        DataLoader(range(3), device=device)


def test_a_subclasss_own_attribute_is_not_the_option():
    class Before(DataLoader):
        def __init__(self, dataset):
            self.device = "meta"
            super().__init__(dataset)

    class ReadOnly(DataLoader):
        device = property(lambda _: "meta")

    after = DataLoader(range(2))
    assert vars(after)["device"] is None
    after.device = "meta"
    for loader in (Before(range(2)), ReadOnly(range(2)), after):
        assert (loader.device, [int(batch) for batch in loader]) == ("meta", [0, 1])


@pytest.mark.cuda
@pytest.mark.parametrize("workers", [0, 2])
def test_on_a_gpu_that_lags_behind_the_loop(workers):
    sums = []
    for batch in DataLoader(Computed(200, filled), 2, num_workers=workers, device="cuda"):
        torch.cuda._sleep(10_000_000)
        sums.append(batch.clone())
    assert all(is_filled(batch.cpu(), number) for number, batch in enumerate(sums))


@pytest.mark.cuda
def test_workers_are_forked_before_cuda_starts(tmp_path):
    source = """
        dataset = Computed(2, lambda index: torch.ones(1, device="cuda").cpu() * index)
        print([batch.item() for batch in DataLoader(dataset, num_workers=1, device="cuda")])
    """
    assert run(script(tmp_path, source)).stdout == "[0.0, 1.0]\n"


class Marked(torch.Tensor):
    pass


class PinsItself(MovesItself):
    def pin_memory(self):
        self.stays = self.stays.pin_memory()
        return self

    def to(self, device):
        self.tensor = self.tensor.to(device, copy=False)


@pytest.mark.cuda
def test_subclasses_and_objects_that_pin_themselves_reach_a_gpu():
    def collate(rows):
        return torch.stack(rows).as_subclass(Marked), PinsItself(torch.stack(rows))

    loader = DataLoader(Computed(8, filled), 2, num_workers=1, collate_fn=collate, device="cuda")
    for number, (marked, own) in enumerate(loader):
        assert (type(marked), marked.is_cuda, own.stays.is_pinned()) == (Marked, True, True)
        assert is_filled(marked.cpu(), number) and is_filled(own.tensor.cpu(), number)
