"""Makes a StatefulDataLoader resume rightly from a Lightning checkpoint at an epoch's end.

Lightning saves a loader's state there, but does not load it. And it stops an epoch by counting
batches, so the state shows an unfinished epoch, whose rest it would train on as the next one.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from shmloader._fetch import dataset_state
from shmloader._resume import Samplers, StatefulDataLoader, count_delivered

from .patching import Hook, register


def _load_states(original: Callable[[Any], None], loop: Any) -> None:
    states, combined = loop._combined_loader_states_to_load, loop._combined_loader
    original(loop)
    if not states or combined is None:
        return
    pairs = zip(combined.flattened, combined.limits, strict=True)
    stateful = [(loader, limit) for loader, limit in pairs if dataset_state.is_stateful(loader)]
    for (loader, limit), state in zip(stateful, states, strict=False):
        if isinstance(loader, StatefulDataLoader):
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
        loader._skip_saved_epoch()
        # Lightning opens the next epoch before it tells the samplers.
        samplers = Samplers(loader)
        samplers.set_epochs([epoch if epoch is None else epoch + 1 for epoch in samplers.epochs()])


for _package in ("lightning.pytorch", "pytorch_lightning"):
    _NEEDS = ("_combined_loader_states_to_load", "_combined_loader", "restarting")
    register(
        f"{_package}.loops.fit_loop",
        StatefulDataLoader,
        [Hook("_FitLoop._load_combined_loader_states", _load_states, _NEEDS)],
        "This version of Lightning may not restore a StatefulDataLoader from a checkpoint at an "
        "epoch's end. Upgrade Lightning.",
    )
