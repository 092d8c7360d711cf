"""The envelope of a StatefulDataLoader's state. docs/resume.md describes what is inside."""

from __future__ import annotations

import base64
import copy
import json
import zlib
from collections.abc import Mapping
from typing import Any

from shmloader._base import rng

FORMAT = "shmloader"
VERSION = 2  # It only adds keys to version 1.

# The values under these keys are the user's own states, of any type.
_USERS_KEYS = ("dataset", "iterator", "sampler")
_TORCHDATA_KEYS = ("_snapshot", "_num_yielded", "_index_sampler_state", "_sampler_iter_yielded")


def seal(content: dict[str, Any]) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": VERSION,
        "loader": copy.deepcopy(content),
        "checksum": _checksum(content),
    }


def unseal(state: Any) -> dict[str, Any]:
    """Other keys beside ours are ignored, because accelerate adds one."""
    if not isinstance(state, Mapping):
        raise TypeError(f"The state must be a dict from state_dict(), not {type(state).__name__}.")
    if state.get("format") != FORMAT:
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
    try:
        is_whole = version in (1, VERSION) and _checksum(state["loader"]) == state["checksum"]
    except (KeyError, TypeError, ValueError):
        is_whole = False
    if not is_whole:
        raise ValueError(
            "This state is damaged: a part is missing, or has changed since it was saved."
        )
    content: dict[str, Any] = copy.deepcopy(state["loader"])
    return content


def _checksum(content: Any) -> int:
    return zlib.crc32(json.dumps(_without_users_parts(content), sort_keys=True).encode())


def _without_users_parts(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {k: None if k in _USERS_KEYS else _without_users_parts(v) for k, v in value.items()}
    return list(map(_without_users_parts, value)) if isinstance(value, (list, tuple)) else value


def dump_generator(generator: Any) -> str:
    """Text, because loading a checkpoint may move a tensor to another device."""
    return base64.b64encode(rng.get_state(generator)).decode()


def load_generator(generator: Any, text: str) -> None:
    rng.set_state(generator, base64.b64decode(text))
