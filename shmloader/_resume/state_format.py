"""The envelope of a StatefulDataLoader's state. docs/resume.md describes what is inside.

torch.distributed.checkpoint takes mappings apart, and keeps one copy of a key that several ranks
save. So a rank's content is inside a tuple, which it leaves whole, under a key that names the rank.
"""

from __future__ import annotations

import copy
import json
import re
import zlib
from collections.abc import Mapping
from typing import Any

from shmloader import _migration

FORMAT = "shmloader"
VERSION = 3

# The values under these keys are the user's own states, of any type.
_USERS_KEYS = ("dataset", "iterator", "sampler")
_TORCHDATA_KEYS = ("_snapshot", "_num_yielded", "_index_sampler_state", "_sampler_iter_yielded")


def key_of(rank: int) -> str:
    return f"rank {rank}"


def ranks_in(state: Mapping[Any, Any]) -> list[int]:
    matches = (re.fullmatch(r"rank (\d+)", str(key)) for key in state)
    return sorted(int(match[1]) for match in matches if match)


def is_state(value: Any) -> bool:
    return (
        isinstance(value, Mapping) and type(name := value.get("format")) is str and name == FORMAT
    )


def seal(content: dict[str, Any], rank: int) -> dict[str, Any]:
    entry = copy.deepcopy(content), _checksum(content)
    return {"format": FORMAT, "version": VERSION, key_of(rank): entry}


def unseal(state: Any, rank: int) -> dict[str, Any]:
    """The content of `rank`, or else of the lowest rank. Keys that are not ours are ignored."""
    version = _version_of(state)
    try:
        if version == VERSION:
            ranks = ranks_in(state)
            content, checksum = state[key_of(rank if rank in ranks else ranks[0])]
        else:
            content, checksum = _migration.entry_of_state(state)
        is_whole = _checksum(content) == checksum
    except (LookupError, TypeError, ValueError):
        is_whole = False
    if not is_whole:
        raise ValueError(
            "This state is damaged: a part is missing, or has changed since it was saved."
        )
    return _migration.upgrade_content(copy.deepcopy(content))


def _version_of(state: Any) -> Any:
    if not isinstance(state, Mapping):
        raise TypeError(f"The state must be a dict from state_dict(), not {type(state).__name__}.")
    if not is_state(state):
        if any(key in state for key in _TORCHDATA_KEYS):
            raise ValueError(
                "This state is from torchdata's StatefulDataLoader, and shmloader cannot resume "
                "it. Finish the epoch with torchdata, or start a new epoch without the state."
            )
        raise ValueError("This state is damaged, or is not from shmloader's StatefulDataLoader.")
    version = state.get("version")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"This state has format version {version}, from a newer shmloader. This release reads "
            f"versions up to {VERSION}: upgrade shmloader."
        )
    return version


def _checksum(content: Any) -> int:
    return zlib.crc32(json.dumps(_without_users_parts(content), sort_keys=True).encode())


def _without_users_parts(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {k: None if k in _USERS_KEYS else _without_users_parts(v) for k, v in value.items()}
    return list(map(_without_users_parts, value)) if isinstance(value, (list, tuple)) else value
