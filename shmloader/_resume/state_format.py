"""The envelope of a StatefulDataLoader's state. docs/resume.md describes what is inside.

torch.distributed.checkpoint takes mappings apart, and keeps one copy of a key that several ranks
save. So a rank's content is inside a tuple, which it leaves whole, under a key that names the rank.
Its cached staging needs the same shape at every save, so that tuple holds only text and a number.
"""

from __future__ import annotations

import copy
import json
import re
import zlib
from collections.abc import Callable, Mapping
from typing import Any, cast

from shmloader import _migration

from . import users_objects
from .content import VERSION, Content

FORMAT = "shmloader"

# The values under these keys are the user's own states, of any type.
_USERS_KEYS = ("dataset", "iterator", "sampler", "indices")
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


def seal(content: Content, rank: int) -> dict[str, Any]:
    objects: list[Any] = []

    def set_apart(value: Any) -> int:
        objects.append(value)
        return len(objects) - 1

    text = json.dumps(_with_users_parts(content, set_apart))
    pickled = users_objects.dumps(objects)
    entry = text, zlib.crc32((text + pickled).encode()), pickled
    return {"format": FORMAT, "version": VERSION, key_of(rank): entry}


def unseal(state: Any, rank: int) -> Content:
    """The content of `rank`, or else of the lowest rank. Keys that are not ours are ignored."""
    version = _version_of(state)
    try:
        if version in (3, VERSION):
            ranks = ranks_in(state)
            entry = state[key_of(rank if rank in ranks else ranks[0])]
        else:
            entry = _migration.entry_of_state(state)
        if version == VERSION:
            text, checksum, pickled = entry
            checked = text + pickled
        else:
            old, checksum = entry
            checked = json.dumps(_with_users_parts(old, lambda _: None), sort_keys=True)
        is_whole = zlib.crc32(checked.encode()) == checksum
    except (LookupError, TypeError, ValueError, AttributeError):
        is_whole = False
    if not is_whole:
        raise ValueError(
            "This state is damaged: a part is missing, or has changed since it was saved."
        )
    if version != VERSION:
        return cast(Content, _migration.upgrade_content(copy.deepcopy(old)))
    objects = users_objects.loads(pickled)
    return cast(Content, _with_users_parts(json.loads(text), objects.__getitem__))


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


def _with_users_parts(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, Mapping):
        return {
            key: change(part) if key in _USERS_KEYS else _with_users_parts(part, change)
            for key, part in value.items()
        }
    if isinstance(value, (list, tuple)):
        return [_with_users_parts(part, change) for part in value]
    return value
