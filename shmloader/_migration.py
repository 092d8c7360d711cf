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
    "stream_change": None,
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
    for name in ("_loaded", "_as_saved"):
        if "pass" in (attributes.get(name) or {}):
            attributes[name] = upgrade_content(attributes[name])
    uses_globals = attributes.pop("_sampler_draws", False)
    if (history := attributes.pop("_sampler_history", None)) and not attributes.get("_loaded"):
        attributes["_record"] = _samplers(_journal(history), None, None, uses_globals)
    for name in ("_barren", "_samplers_are_ready", "_opens_late"):
        attributes.pop(name, None)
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


def upgrade_content(content: dict[str, Any]) -> Any:
    """Takes the content of a state of versions 1 to 3, and may change it."""
    old = _as_version_3(content)
    record, states = old["pass"], old["sampler_states"]
    now = _snapshot(
        old["sampler_epochs"], {"generators": old["sampler_generators"], "states": states}
    )
    run = None
    if (
        record
        and record["mark"]
        and (record["mark"]["position"] or old["sampler_progress"]["pulls"])
    ):
        run, is_at_progress = _run_of(old, record)
        # The saved epochs are those of the run's start, and a sampler may have counted on since.
        now = now | {"epochs": old["sampler_progress"]["epochs"]} if is_at_progress else None
    elif record and record["mark"]:
        now = _snapshot(old["sampler_epochs"], record["mark"]["start"])
    if record is not None:
        dropped = ("mark", "sampler_epochs", "sampler_rank")
        record = {"resized": None} | {key: record[key] for key in record if key not in dropped}
    same = ["shape", "num_workers", "rank", "world_size", "last_epoch", "given_epoch", "generator"]
    same += ["global_seeds", "dataset_generators", "workers", "snapshots", "stream_change"]
    return {key: old[key] for key in same} | {
        "epochs_started": old["pass_count"],
        "samplers": _samplers(_journal(old["sampler_history"]), run, now, old["sampler_draws"]),
        "unfinished": record,
    }


def _samplers(journal: list[Any], run: Any, now: Any, uses_globals: bool) -> dict[str, Any]:
    unknown: dict[str, Any] = {"calls": [], "in_flight": [], "outlasts_length": False}
    return {"journal": journal, "run": run, "now": now, "uses_globals": uses_globals, **unknown}


def _snapshot(epochs: list[int | None], old: dict[str, Any]) -> Any:
    iterator = {"iterator": old["iterator"]} if "iterator" in old else None
    states = old["states"] if any(old["states"]) else []
    return {
        "epochs": epochs,
        "generators": old["generators"],
        "states": states,
        "own_iterator": iterator,
    }


def _run(
    epoch: dict[str, Any], start: dict[str, Any], drawn: int, crc: int | None
) -> dict[str, Any]:
    seeds = {"seed": epoch["seed"], "global_seeds": epoch["global_seeds"]}
    unknown: dict[str, Any] = {
        "rank": None,
        "calls": [],
        "has_ended": False,
        "probe": None,
        "state_moves": False,
    }
    start = _snapshot(epoch["sampler_epochs"], start)
    return {**seeds, **unknown, "start": start, "drawn": drawn, "crc": crc, "version": 3}


def _journal(history: dict[str, Any] | None) -> list[Any]:
    """A history has the epochs in which a sampler changed itself, and the last one's checksum."""
    journal: list[Any] = []
    for epoch in history["epochs"] if history else ():
        assert history is not None
        start = {"generators": {} if journal else history["generators"], "states": []}
        crc = history["crc"] if len(journal) + 1 == len(history["epochs"]) else None
        journal.append(_run(epoch, start, 2**62 if epoch["tasks"] is None else epoch["tasks"], crc))
    return journal


def _run_of(content: dict[str, Any], record: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """Also returns whether it reaches as far as the samplers had come, and not just to the mark."""
    mark, progress, later = record["mark"], content["sampler_progress"], record["mark"]["later"]
    first = record["resized"]["first_batch"] if "resized" in record else 0
    has_states = any(mark["start"]["states"])
    is_known = progress["crc"] is not None and (any(content["sampler_states"]) or not has_states)
    is_known = is_known and progress["pulls"] >= mark["position"]
    drawn, crc = (
        (progress["pulls"], progress["crc"]) if is_known else (mark["position"], mark["crc"])
    )
    run = _run(record, mark["start"], drawn - first, crc)
    run |= {"rank": record["sampler_rank"], "version": 1 if mark["only_ints"] else 3}
    if later is not None:
        probe = {"drawn": later["position"], "crc": later["crc"], "next_crc": later["next_crc"]}
        probe |= {"snapshot": _snapshot(record["sampler_epochs"], later), "next_generators": None}
        run |= {"probe": probe, "state_moves": True}
    return run, is_known


def _as_version_3(content: dict[str, Any]) -> dict[str, Any]:
    content = _LATER_CONTENT | content
    if (record := content["pass"]) and "sampler_progress" not in content:
        pulls, epochs = record["next"], record["sampler_epochs"]
        content["sampler_progress"] = {"pulls": pulls, "crc": None, "epochs": epochs}
    if "world_size" in content:
        return content
    content |= {"rank": record and record.get("rank"), "world_size": None, "workers": None}
    content |= {"global_seeds": None, "sampler_draws": False, "dataset_generators": {}}
    num_workers = len(record["counts"]) if record else len(content["snapshots"])
    covered = record.pop("covered") if record else [0] * num_workers
    for snapshot, count in zip(content["snapshots"], covered, strict=False):
        if snapshot:
            snapshot |= {"count": count, "digest": {}, "generators": {}, "previous": None}
    _drop_loaders_generator(content["sampler_generators"], content)
    if record is None:
        return content
    record |= {
        "global_seeds": None,
        "generators": [{}] * num_workers,
        "origins": [None] * num_workers,
    }
    record.setdefault("order", UNKNOWN_ORDER)
    for key, value in {"bad_samples": 0, "rank": None, "processes": None}.items():
        record.setdefault(key, value)
    record.setdefault("sampler_rank", None)
    # A worker that had ended is not replayed, so it has nothing to compare.
    digests = record.get("digests", [None] * num_workers)
    record["digests"] = [None if n else each for each, n in zip(digests, covered, strict=True)]
    if record["mark"]:
        record["mark"]["only_ints"] = True
        _drop_loaders_generator(record["mark"]["start"]["generators"], content)
    return content


def _drop_loaders_generator(generators: dict[str, str], content: dict[str, Any]) -> None:
    """A sampler that shared it had it saved again."""
    for path in [path for path, state in generators.items() if state == content["generator"]]:
        del generators[path]
