"""Lets Keras 3 take our loaders with NumPy batches, and keep them when it shards the data.

On the TensorFlow and JAX back ends, Keras calls `cpu()` on each leaf of a torch loader's batch. So
it is shown views that have that method, and treats them exactly as it treats tensors. The torch
back end takes ndarrays as they are.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shmloader._base import MAY_PATCH
from shmloader._loader import DataLoader, warn_once, when_built
from shmloader._resume import StatefulDataLoader

from .patching import Patch
from .rebuilding import would_lose_features


class _TensorLike(np.ndarray[Any, Any]):
    def cpu(self) -> _TensorLike:
        return self


def _tensor_like(leaf: Any) -> Any:
    return leaf.view(_TensorLike) if isinstance(leaf, np.ndarray) else leaf


def _numpy_batches(original: Any, adapter: Any) -> Any:
    loader = adapter._dataloader
    if not isinstance(loader, DataLoader):
        return original(adapter)
    from keras import tree

    # Keras asks for iterators that it never reads, and those must not start an epoch.
    def batches() -> Iterator[Any]:
        for batch in loader:
            yield tree.map_structure(_tensor_like, batch)

    stand_in = copy.copy(adapter)
    stand_in._dataloader = batches()
    return original(stand_in)


def _init_adapter(
    original: Callable[..., None], adapter: Any, dataloader: Any, *args: Any, **kwargs: Any
) -> None:
    """To give each process its shard, Keras builds a stock loader in place of the user's."""
    original(adapter, dataloader, *args, **kwargs)
    sharded = adapter._dataloader
    if sharded is dataloader or not isinstance(dataloader, DataLoader):
        return
    adapter._dataloader = copy.copy(dataloader)
    for name in ("dataset", "sampler", "batch_sampler"):
        vars(adapter._dataloader)[name] = getattr(sharded, name)
    if isinstance(dataloader, StatefulDataLoader):
        warn_once(
            "Keras shards a copy of this StatefulDataLoader, so its state_dict() does not follow "
            "the training. Give it a DistributedSampler, and set auto_shard_dataset=False on the "
            "distribution."
        )


def _refuse_sharding(loader: Any) -> None:
    """Without the patch, a distribution shows only if it is set before the loader is built."""
    library = sys.modules.get("keras.src.distribution.distribution_lib")
    current = library.distribution() if library else None
    shards = getattr(current, "auto_shard_dataset", False) and getattr(
        current, "num_data_shards", 1
    )
    if shards > 1 and isinstance(loader, DataLoader) and would_lose_features(loader):
        raise RuntimeError(
            "Keras would shard this loader by building torch's in its place, without shmloader's "
            "options or state. SHMLOADER_PATCH=0 forbids the hook that keeps them. Unset it, or "
            "use a DistributedSampler and set auto_shard_dataset=False on the distribution."
        )


if not MAY_PATCH:
    when_built.append(_refuse_sharding)

Patch(
    "keras.src.trainers.data_adapters.torch_data_loader_adapter",
    {
        "TorchDataLoaderAdapter.__init__": _init_adapter,
        "TorchDataLoaderAdapter.get_numpy_iterator": _numpy_batches,
    },
).apply_for(DataLoader)
