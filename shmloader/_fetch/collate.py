"""Makes default collation in a worker write straight into the ring."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from shmloader._base import native, torch_private


def redirect_into_ring() -> None:
    """For worker processes only. Entries that the user put into torch's map stay."""
    torch_private.redirect_shared_storage(lambda size: native.empty_bytes(size).untyped_storage())
    functions = torch_private.collate_fn_map
    if functions.get(torch.Tensor) is torch_private.collate_tensors:
        functions[torch.Tensor] = _stack_tensors
    if functions.get(np.ndarray) is torch_private.collate_arrays:
        functions[np.ndarray] = _stack_arrays


def _stack_tensors(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    stacked = native.stack(batch, False)
    if stacked is None:
        return torch_private.collate_tensors(batch, collate_fn_map=collate_fn_map)
    return stacked


def _stack_arrays(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    # Stock turns arrays into tensors and collates those, perhaps with the user's function.
    if collate_fn_map and collate_fn_map.get(torch.Tensor) is _stack_tensors:
        stacked = native.stack(batch, False)
        if stacked is not None:
            return stacked
    return torch_private.collate_arrays(batch, collate_fn_map=collate_fn_map)
