"""Lets torch.distributed.checkpoint load a loader's state that lacks this rank's key.

It loads only the keys that the new loader's own state has. That is enough unless the job has grown,
or the checkpoint is of an earlier format. Without this hook, those fail with a missing key.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from shmloader import _migration
from shmloader._resume import StatefulDataLoader, state_format

from .patching import Patch

Path = tuple[Any, ...]


def _set_up_planner(
    original: Callable[..., None],
    planner: Any,
    state_dict: dict[str, Any],
    metadata: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    # By key, the path at which the saved dict had each value.
    paths = getattr(metadata, "planner_data", None)
    if isinstance(paths, dict):
        for prefix, state in _states_in(state_dict, ()):
            saved = {
                path[len(prefix) :]: _placeholder(metadata.state_dict_metadata.get(key))
                for key, path in paths.items()
                if path[: len(prefix)] == prefix and len(path) > len(prefix)
            }
            _ask_for_saved_keys(state, saved)
    original(planner, state_dict, metadata, *args, **kwargs)


def _states_in(value: Any, path: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    if isinstance(value, dict) and state_format.is_state(value):
        yield path, value
    elif isinstance(value, dict):
        for key, child in value.items():
            yield from _states_in(child, (*path, str(key)))
    elif isinstance(value, list):
        for position, child in enumerate(value):
            yield from _states_in(child, (*path, position))


def _placeholder(stored: Any) -> torch.Tensor | None:
    """A tensor is loaded in place."""
    if hasattr(stored, "properties"):
        return torch.empty(stored.size, dtype=stored.properties.dtype)
    return None


def _ask_for_saved_keys(state: dict[str, Any], saved: dict[Path, Any]) -> None:
    keys = {path[0]: None for path in saved}
    have, want = state_format.ranks_in(keys), state_format.ranks_in(state)
    if have and not set(want) <= set(have):
        for rank in want:
            del state[state_format.key_of(rank)]
        state[state_format.key_of(have[0])] = None
    elif not have and "format" in keys:
        state.clear()
        state.update(_migration.state_to_fill(saved))


Patch(
    "torch.distributed.checkpoint.default_planner",
    {"DefaultLoadPlanner.set_up_planner": _set_up_planner},
).apply_for(StatefulDataLoader)
