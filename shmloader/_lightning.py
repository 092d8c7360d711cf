"""Makes a StatefulDataLoader resume rightly from a Lightning checkpoint at an epoch's end.

Lightning saves a loader's state there, but does not load it. And it stops an epoch by counting
batches, so the state shows an unfinished epoch, whose rest it would train on as the next one.
"""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

from . import _patching, _snapshots
from ._resumable import count_delivered
from ._samplers import Samplers


@functools.cache
def hook() -> None:
    """Lightning treats every other loader as before."""
    for package in ("lightning.pytorch", "pytorch_lightning"):
        _patching.when_imported(f"{package}.loops.fit_loop", _patch)


def _patch(module: Any) -> None:
    if method := getattr(getattr(module, "_FitLoop", None), "_load_combined_loader_states", None):
        _patching.wrap_in_place(inspect.unwrap(method), _load_states)


def _load_states(original: Callable[[Any], None], loop: Any) -> None:
    states, combined = loop._combined_loader_states_to_load, loop._combined_loader
    original(loop)
    if not states or combined is None:
        return
    pairs = zip(combined.flattened, combined.limits, strict=True)
    stateful = [(loader, limit) for loader, limit in pairs if _snapshots.is_stateful(loader)]
    for (loader, limit), state in zip(stateful, states, strict=False):
        if hasattr(loader, "_shmloader_upcoming"):
            loop._combined_loader_states_to_load = []
            _resume(loader, state, limit, loop.restarting)


def _resume(loader: Any, state: Any, limit: float, was_loaded: bool) -> None:
    if not was_loaded:
        try:
            loader.load_state_dict(state)
        except ValueError as error:  # Between epochs, changing the batch size is legitimate.
            warnings.warn(f"{error} The loader starts anew.", stacklevel=2)
            return
    record = loader._loaded["pass"]
    if not was_loaded or record is None or count_delivered(record) >= limit:
        loader._skip_saved_pass()
        # Lightning opens the next epoch before it tells the samplers.
        samplers = Samplers(loader)
        samplers.set_epochs([epoch if epoch is None else epoch + 1 for epoch in samplers.epochs()])
