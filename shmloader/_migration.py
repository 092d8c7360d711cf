"""Brings what users stored with an earlier release up to date. tests/fixtures has samples."""

from __future__ import annotations

import sys
from typing import Any

__all__ = [
    "UNKNOWN_ORDER",
    "entry_of_state",
    "keep_first_module_names",
    "state_to_fill",
    "upgrade_cached_dataset",
    "upgrade_content",
    "upgrade_loader",
]

# A state of version 1 does not name its epoch's order. Only its checksum tells which it was.
UNKNOWN_ORDER = "unknown"

# The options that the first release's loaders lack.
_LATER_OPTIONS = {"fetch_concurrency": None, "max_bad_samples": 0, "prefetch_next_epoch": False}
_LATER_CONTENT: dict[str, Any] = {
    "sampler_history": None,
    "sampler_attributes": None,
    "stream_change": None,
    "set_epoch_varies": False,
}
_EPOCH_COUNTS = {"_shmloader_epoch": None, "_shmloader_passes": 0, "_shmloader_skipped": 0}


def keep_first_module_names() -> None:
    """Pickles of the first release name a loader's collate and a SharedList's helper by these."""
    sys.modules["shmloader._numpy_collate"] = sys.modules["shmloader"]
    sys.modules["shmloader._shared_list"] = sys.modules["shmloader._datasets.shared_list"]


def upgrade_cached_dataset(attributes: dict[str, Any]) -> dict[str, Any]:
    """Takes those of a pickled CachedDataset."""
    dropped = ["_is_async", "_has_warned"]
    if attributes.get("transform") is None:  # It would hide the dataset's.
        dropped.append("transform")
    kept = {name: value for name, value in attributes.items() if name not in dropped}
    return {"_freeze": False, "_directory": None, "_version": None, **kept}


def upgrade_loader(attributes: dict[str, Any]) -> dict[str, Any]:
    """Takes those of a pickled loader."""
    attributes = {**_LATER_OPTIONS, **attributes}
    counts = [attributes.pop(name, default) for name, default in _EPOCH_COUNTS.items()]
    attributes.setdefault("_epoch_counts", counts)
    if attributes.get("_loaded"):
        attributes["_loaded"] = upgrade_content(attributes["_loaded"])
    return attributes


def entry_of_state(state: Any) -> tuple[Any, Any]:
    """The content and the checksum of a StatefulDataLoader's state of version 1 or 2."""
    if state["version"] not in (1, 2):
        raise ValueError
    return state["loader"], state["checksum"]


def state_to_fill(paths: dict[tuple[Any, ...], Any]) -> dict[str, Any]:
    """Puts together a state of version 1 or 2 that torch.distributed.checkpoint took apart.

    `paths` has a placeholder for each saved value. Empty dicts are not among those.
    """
    state: dict[str, Any] = {}
    for path, placeholder in paths.items():
        node: Any = state
        for step, following in zip(path, [*path[1:], None], strict=True):
            if type(step) is int:
                node.extend([{} for _ in range(step + 1 - len(node))])
            if following is None:
                node[step] = placeholder
            elif not (node[step] if type(step) is int else node.get(step)):
                node[step] = [] if type(following) is int else {}
            node = node[step]
    state["loader"].setdefault("sampler_generators", {})
    mark = (state["loader"]["pass"] or {}).get("mark") or {}
    for snapshot in filter(None, (mark.get("start"), mark.get("later"))):
        snapshot.setdefault("generators", {})
    return state


def upgrade_content(content: dict[str, Any]) -> dict[str, Any]:
    """Takes that of a state of any version, and may change it."""
    content = _LATER_CONTENT | content
    if (record := content["pass"]) and "sampler_progress" not in content:
        pulls, epochs = record["next"], record["sampler_epochs"]
        content["sampler_progress"] = {"pulls": pulls, "crc": None, "epochs": epochs}
    if "world_size" in content:
        return content
    content |= {"rank": record and record.get("rank"), "world_size": None, "workers": None}
    content |= {"global_seeds": None, "sampler_draws": False, "dataset_generators": {}}
    lanes = len(record["counts"]) if record else len(content["snapshots"])
    covered = record.pop("covered") if record else [0] * lanes
    for snapshot, count in zip(content["snapshots"], covered, strict=False):
        if snapshot:
            snapshot |= {"count": count, "digest": {}, "generators": {}, "previous": None}
    _drop_loaders_generator(content["sampler_generators"], content)
    if record is None:
        return content
    record |= {"global_seeds": None, "generators": [{}] * lanes, "origins": [None] * lanes}
    record.setdefault("order", UNKNOWN_ORDER)
    for key, value in {"bad_samples": 0, "rank": None, "processes": None}.items():
        record.setdefault(key, value)
    record.setdefault("sampler_rank", None)
    # A worker that had ended is not replayed, so it has nothing to compare.
    digests = record.get("digests", [None] * lanes)
    record["digests"] = [None if n else each for each, n in zip(digests, covered, strict=True)]
    if record["mark"]:
        record["mark"]["only_ints"] = True
        _drop_loaders_generator(record["mark"]["start"]["generators"], content)
    return content


def _drop_loaders_generator(generators: dict[str, str], content: dict[str, Any]) -> None:
    """A sampler that shared it had it saved again."""
    for path in [path for path, state in generators.items() if state == content["generator"]]:
        del generators[path]
