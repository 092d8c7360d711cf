"""Every private torch name that shmloader touches. tests/base covers each."""

from __future__ import annotations

import contextlib
import functools
import inspect
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch.multiprocessing import reductions
from torch.multiprocessing.spawn import _wrap as _spawn_target
from torch.utils import _python_dispatch, _pytree
from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe, dataloader, graph_settings
from torch.utils.data._utils import collate, fetch, pin_memory, worker

_T = TypeVar("_T")

_transforms_are_active = torch._C._are_functorch_transforms_active
_is_tracing = torch._C._is_tracing
_dispatch_mode_count = torch._C._len_torch_dispatch_stack
_function_modes_are_active = torch._C._is_torch_function_mode_enabled

WorkerInfo = worker.WorkerInfo
MapFetcher = fetch._MapDatasetFetcher
# In torch's `dataloader` module: how a loader makes its iterator, and how every iterator starts.
GET_ITERATOR, INIT_ITERATOR = "DataLoader._get_iterator", "_BaseDataLoaderIter.__init__"
collate_with = collate.collate
collate_fn_map = collate.default_collate_fn_map
collate_tensors = collate.collate_tensor_fn
collate_arrays = collate.collate_numpy_array_fn
reduce_tensor: Callable[[Any], Any] = reductions.reduce_tensor
reduce_storage: Callable[[Any], Any] = reductions.reduce_storage
from_dlpack = torch._C._from_dlpack
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
# The path of a loaded library that links to LibTorch.
LIBRARY = os.fsencode(torch._C.__file__)


class BaseIterator(dataloader._BaseDataLoaderIter):
    """Stock's base class, which reads the options, draws the seeds and warns about pinning.

    Subclasses use its `_dataset`, `_index_sampler`, `_sampler_iter`, `_base_seed`, `_shared_seed`,
    `_auto_collation`, `_collate_fn`, `_drop_last`, `_num_workers`, `_persistent_workers`,
    `_timeout`, `_pin_memory`, `_rank`, `_num_yielded` and `_profile_name`, and override `_reset`
    and `_next_data`.
    """

    def __init__(self, loader: DataLoader[Any], seed: int | None = None) -> None:
        super().__init__(_seeded(loader, seed))
        # Profiler tools know these names.
        kind = "MultiProcessing" if loader.num_workers else "SingleProcess"
        self._profile_name = f"enumerate(DataLoader)#_{kind}DataLoaderIter.__next__"
        self._is_iterable = self._dataset_kind == dataloader._DatasetKind.Iterable

    def _draw_again(self, loader: DataLoader[Any], seed: int | None) -> None:
        """Stock's part of `_reset`."""
        super()._reset(_seeded(loader, seed))

    def __next__(self) -> Any:
        # Stock's version opens a profiler range and warns about lengths. The range costs as much
        # as the rest of a small batch, so go through it only where either can be seen.
        if self._IterableDataset_len_called is not None or is_profiling():
            return super().__next__()
        batch = self._next_data()
        self._num_yielded += 1
        return batch

    def _next_data(self) -> Any:
        raise NotImplementedError

    def _shard_in_place(self) -> None:
        if isinstance(self._dataset, (IterDataPipe, MapDataPipe)):
            graph_settings.apply_sharding(self._dataset, self._world_size, self._rank)

    def _after_sharding(
        self, init_fn: Callable[[int], None] | None
    ) -> Callable[[int], None] | None:
        if not isinstance(self._dataset, (IterDataPipe, MapDataPipe)):
            return init_fn
        shard = dataloader._sharding_worker_init_fn
        return functools.partial(shard, init_fn, self._world_size, self._rank)


class _Seeded:
    """Lets stock's code draw from a given seed, and keeps it from the generator and samplers."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        self._loader = loader
        self._seed = seed
        self._index_sampler = _OnlyLength(index_sampler(loader))

    @property
    def generator(self) -> torch.Generator:
        return torch.Generator(torch.get_default_device()).manual_seed(self._seed)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def _seeded(loader: DataLoader[Any], seed: int | None) -> Any:
    return loader if seed is None else _Seeded(loader, seed)


class _OnlyLength:
    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __len__(self) -> int:
        return len(self._sampler)


def default_store() -> Any:
    """The key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled or torch._C._autograd._profiler_enabled()


def outside_modes(function: Callable[..., _T], *arguments: Any) -> _T:
    """Calls a function that uses our operators, out of sight of torch.func and of torch's modes."""
    if not (_transforms_are_active() or _dispatch_mode_count() or _function_modes_are_active()):
        return function(*arguments)
    with (
        torch._C._DisableFuncTorch(),
        _python_dispatch._disable_current_modes(),
        torch._C.DisableTorchFunction(),
    ):
        return function(*arguments)


@contextlib.contextmanager
def modes_set_aside() -> Iterator[None]:
    """As `outside_modes`, but tensor subclasses work, and the block may enter a mode of its own."""
    modes = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    try:
        with torch._C._DisableFuncTorch(), _python_dispatch._disable_current_modes():
            yield
    finally:
        for mode in reversed(modes):
            torch.overrides._push_mode(mode)


def hooks_in(state: dict[str, Any]) -> list[Any]:
    """Of the module with this `__dict__`. If all are empty, calling it only calls `forward`."""
    hooks = [state[name] for name in ("_forward_hooks", "_forward_pre_hooks") if name in state]
    compiled = state.get("_compiled_call_impl")
    return hooks if compiled is None else [*hooks, [compiled]]


def sees_every_call() -> bool:
    """Whether a mode or a global module hook is active, and would miss the calls that we skip."""
    module = torch.nn.modules.module
    hooks = module._global_forward_hooks or module._global_forward_pre_hooks
    return bool(hooks) or modes_can_change_operators()


def modes_can_change_operators() -> bool:
    """Whether torch.stack could now do more than copy bytes, or be recorded."""
    return bool(
        _function_modes_are_active()
        or _dispatch_mode_count()
        or _transforms_are_active()
        or _is_tracing()
        or torch.is_autocast_enabled("cpu")
        or torch.autograd.forward_ad._current_level >= 0
    )


def stock_collate_functions() -> dict[Any, Any]:
    """The entries with which torch's map starts."""
    return {
        torch.Tensor: collate.collate_tensor_fn,
        np.ndarray: collate.collate_numpy_array_fn,
        (np.bool_, np.number, np.object_): collate.collate_numpy_scalar_fn,
        float: collate.collate_float_fn,
        int: collate.collate_int_fn,
        str: collate.collate_str_fn,
        bytes: collate.collate_str_fn,
    }


def thread_modes() -> tuple[Any, ...]:
    """The thread-local settings of torch that can change what dataset code gives."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        _transforms_are_active(),
        _dispatch_mode_count(),
        torch._C._len_torch_function_stack(),
    )


def stocks_refusal(loader: DataLoader[Any]) -> str:
    """The words with which stock would refuse to iterate a loader that has a bad option."""
    rows: Any = ()
    twin = DataLoader(rows, timeout=loader.timeout, generator=torch.Generator())
    twin.num_workers, twin.prefetch_factor = loader.num_workers, loader.prefetch_factor
    names = "_SingleProcessDataLoaderIter", "_MultiProcessingDataLoaderIter"
    stock = getattr(dataloader, names[bool(loader.num_workers)])
    try:
        type("Refusing", (stock,), {"__del__": lambda _: None})(twin)  # It has nothing to stop.
    except AssertionError as error:
        return str(error)
    return ""


def pin(batch: Any) -> Any:
    """As stock pins a batch, for the current accelerator."""
    helper: Callable[..., Any] = pin_memory.pin_memory
    if not _takes_device(helper):
        return helper(batch)
    accelerator = (
        torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    )
    return helper(batch, device=accelerator and accelerator.type)


@functools.cache
def _takes_device(function: Callable[..., Any]) -> bool:
    """Builds of one version differ in this."""
    return "device" in inspect.signature(function).parameters


def is_spawned_rank() -> bool:
    """Whether `torch.multiprocessing.spawn` or `start_processes` started this process."""
    return getattr(multiprocessing.current_process(), "_target", None) is _spawn_target


def index_sampler(loader: DataLoader[Any]) -> Any:
    """What a loader iterates for its tasks, whatever a subclass does to the property."""
    return DataLoader._index_sampler.fget(loader)  # type: ignore[attr-defined]


def stock_iterator(loader: DataLoader[Any]) -> Iterator[Any]:
    return dataloader._MultiProcessingDataLoaderIter(loader)


def numpy_seed(base_seed: int, worker_id: int) -> list[int]:
    state: list[int] = worker._generate_state(base_seed, worker_id)
    return state


def swap_worker_info(info: Any) -> Any:
    """Sets what `get_worker_info()` returns, and returns what it did before."""
    before, worker._worker_info = worker._worker_info, info
    return before


def name_thread(name: str) -> None:
    torch.multiprocessing._set_thread_name(name)


def redirect_shared_storage(allocate: Callable[[int], torch.UntypedStorage]) -> None:
    """Reroutes the call by which torch, PyG and MONAI get shared memory to collate into."""

    def new_shared(cls: Any, size: int, *, device: Any = "cpu") -> Any:
        return allocate(size) if torch.device(device).type == "cpu" else cls(size, device=device)

    torch.UntypedStorage._new_shared = classmethod(new_shared)  # type: ignore[assignment,method-assign]


def native_callable(operator: Any) -> Any:
    """An operator overload without its Python frame."""
    return operator._op


def dtype_number(dtype: torch.dtype) -> int:
    """What LibTorch calls it. An operator takes a dtype for an integer."""
    return int(outside_modes(torch.ops.aten.add.int, dtype, 0))


def replace_tensor_data(reduced: Any, rebuild: Callable[..., Any], arguments: Any) -> Any:
    """Changes how a subclass's default `__reduce_ex__` result rebuilds its dense data."""
    dense = (torch._utils._rebuild_tensor_v2, torch._utils._rebuild_tensor_v3)
    if reduced[0] is torch._tensor._rebuild_from_type_v2 and reduced[1][0] in dense:
        _, cls, _, state = reduced[1]
        return reduced[0], (rebuild, cls, arguments, state), *reduced[2:]
    return reduced


def without_subclass(tensor: torch.Tensor) -> torch.Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach().as_subclass(torch.Tensor)


def tensors_in(arguments: Any) -> list[torch.Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]


def holders(storage: torch.UntypedStorage) -> tuple[int, int]:
    """Counts that rise with each tensor over it, and with each reference to the Python object."""
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


def weak_storage(storage: torch.UntypedStorage) -> Callable[[], torch.UntypedStorage | None]:
    """Python's own weak references are not safe for a storage in every torch."""
    weak = reductions.StorageWeakRef(storage)
    return lambda: torch.UntypedStorage._new_with_weak_ptr(weak.cdata)


def can_move_storage() -> bool:
    """False up to torch 2.11."""
    return hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def move_storage(storage: torch.UntypedStorage, target: torch.UntypedStorage) -> None:
    """Makes `storage`, and so every tensor over it, use the memory of `target`."""
    target.copy_(storage)
    # .numpy() freezes a storage's size and adds a tensor. Such an array still reads the old memory.
    has_array = not storage.resizable() and torch._C._storage_Use_Count(storage._cdata) > 2
    storage._swap_data_ptr_(target)  # type: ignore[attr-defined]
    if has_array:
        storage._shmloader_old_memory = target  # type: ignore[attr-defined]
    else:
        vars(storage).pop("_shmloader_memory", None)  # The lease, if this was a batch.
