"""The private torch names behind shmloader._base.torch_private still do what we rely on."""

import re
from multiprocessing.reduction import ForkingPickler
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, dataloader, default_collate, get_worker_info
from torch.utils.data.datapipes.map import SequenceWrapper

from shmloader._base import torch_private
from support.datasets import Computed, identity


def in_stock_worker(function):
    (result,) = DataLoader(
        Computed(1, lambda _: function()), None, num_workers=1, collate_fn=identity
    )
    return result


def test_no_other_module_reaches_into_torch():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_")
    sources = Path(torch_private.__file__).parents[1].rglob("*.py")
    assert [path.name for path in sources if private.search(path.read_text())] == [
        "torch_private.py"
    ]


def test_the_base_iterator_has_the_attributes_that_its_docstring_names():
    iterator = torch_private.BaseIterator(DataLoader(SequenceWrapper([0])))
    names = re.findall(r"`(_\w+)`", torch_private.BaseIterator.__doc__)
    assert len(names) > 10
    assert [name for name in names if not hasattr(iterator, name)] == []
    assert iterator._after_sharding(None) is not None


@pytest.mark.parametrize("helper", [lambda data: [data], lambda data, device: [data]])
def test_pinning_follows_the_signature_of_torchs_helper(monkeypatch, helper):
    assert torch_private.pin("text") == "text"
    monkeypatch.setattr(torch.utils.data._utils.pin_memory, "pin_memory", helper)
    assert torch_private.pin("text") == ["text"]


def test_collation_and_reduction_names():
    assert torch_private.collate_fn_map[torch.Tensor] is torch_private.collate_tensors
    assert torch_private.collate_fn_map[np.ndarray] is torch_private.collate_arrays
    assert torch_private.collate_with([[1], [2]], collate_fn_map={int: lambda b, **_: sum(b)}) == [
        3
    ]
    assert ForkingPickler._extra_reducers[torch.Tensor] is torch_private.reduce_tensor
    assert ForkingPickler._extra_reducers[torch.UntypedStorage] is torch_private.reduce_storage


def test_samplers_and_iterators():
    loader = DataLoader(range(4), 2, num_workers=1)
    assert torch_private.index_sampler(loader) is loader.batch_sampler
    assert len(list(torch_private.stock_iterator(loader))) == 2
    get_iterator, init = attrgetter(torch_private.GET_ITERATOR, torch_private.INIT_ITERATOR)(
        dataloader
    )
    assert type(get_iterator(loader)) is type(iter(loader))
    assert init is torch_private.BaseIterator.__base__.__init__


def test_numpy_is_seeded_as_in_stocks_worker():
    seed, drawn = in_stock_worker(lambda: (get_worker_info().seed, np.random.rand()))
    assert np.random.RandomState(torch_private.numpy_seed(seed, 0)).rand() == drawn


def test_worker_info_and_thread_name():
    def look():
        info = torch_private.WorkerInfo(id=3, num_workers=4, seed=5, dataset="data")
        before = torch_private.swap_worker_info(info)
        torch_private.name_thread("named")
        return before.id, get_worker_info().id, Path("/proc/self/comm").read_text()

    assert in_stock_worker(look) == (0, 3, "named\n")


def test_default_collation_asks_us_for_its_shared_memory():
    def look():
        storage = torch.UntypedStorage(8)
        torch_private.redirect_shared_storage(lambda size: storage)
        return default_collate([torch.ones(1)] * 2).data_ptr() == storage.data_ptr()

    assert in_stock_worker(look)


def test_profiling_is_noticed():
    assert not torch_private.is_profiling()
    with torch.profiler.profile():
        assert torch_private.is_profiling()


def test_operators_and_subclasses():
    class Subclass(torch.Tensor):
        pass

    tensor = torch.ones(1).as_subclass(Subclass)
    assert torch_private.native_callable(torch.ops.aten.neg.default)(torch.ones(1)) == -1
    assert type(torch_private.without_subclass(tensor)) is torch.Tensor
    rebuild, arguments = torch_private.replace_tensor_data(
        tensor.__reduce_ex__(4), torch.zeros, (2,)
    )
    assert (type(rebuilt := rebuild(*arguments)), rebuilt.tolist()) == (Subclass, [0, 0])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older versions may lack it")
def test_a_storage_can_be_moved():
    tensor, target = torch.arange(4), torch.zeros(4, dtype=torch.int64).untyped_storage()
    array, address = tensor.numpy(), target.data_ptr()
    assert torch_private.can_move_storage()
    torch_private.move_storage(tensor.untyped_storage(), target)
    del target
    assert tensor.data_ptr() == address
    assert tensor.tolist() == array.tolist() == [0, 1, 2, 3]


def test_tensors_are_found_in_arguments():
    tensor = torch.ones(1)
    assert torch_private.tensors_in(((1, [tensor]), {"out": tensor})) == [tensor, tensor]


def test_modes_are_set_aside():
    with torch.device("meta"):
        with torch_private.modes_set_aside():
            assert torch.ones(1).is_cpu
        assert torch.ones(1).is_meta
