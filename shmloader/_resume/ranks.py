"""Decides whether a rank may go on from a state that another rank, or another job, has saved."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from . import resizing
from .record import is_under_way, way_on
from .sampler_state import Samplers


def this_process() -> tuple[int, int]:
    """Its rank and the world size. A launcher tells them before there is a process group."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else (0, 1)


def adopt(
    state: dict[str, Any],
    saved_shape: dict[str, Any],
    loader: DataLoader[Any],
    rank: int,
    size: int,
) -> dict[str, Any]:
    """The state for this rank. It raises if a part holds only for the rank that saved it."""
    is_resized = state["world_size"] not in (None, size)
    if state["rank"] in (None, rank) and not is_resized:
        return state
    samplers, record = Samplers(loader), state["pass"]
    is_stream = isinstance(loader.dataset, IterableDataset)
    # accelerate deals out one order, on which its processes agree. Old states do not tell.
    is_common = samplers.processes() > 1 or state["world_size"] is None
    has_snapshots = any("dataset" in s or "iterator" in s for s in state["snapshots"] if s)
    is_plain = resizing.plain_sampler(loader, samplers) is not None

    if is_stream:
        has_place = has_snapshots or (is_under_way(state) if is_resized else not is_common)
        reason = "each rank has its own place in an iterable dataset" if has_place else None
    elif is_resized:
        is_known = is_plain or (record and record["processes"] > 1)
        reason = "the sampler's shares may differ" if is_under_way(state) and not is_known else None
    elif is_common or (saved_shape["number of replicas"] and is_plain and not has_snapshots):
        reason = None
    elif has_snapshots:
        reason = "each rank's copy of the dataset has a state of its own"
    elif state["sampler_draws"] or not samplers.are_alike_in_all_ranks():
        reason = "each rank's sampler has a state or random numbers of its own"
    else:
        reason = None
    if reason:
        saver = f"rank {state['rank']} of {state['world_size'] or 'a job'}"
        cure = "Resume on the same number of ranks" if is_resized else "Save each rank's own state"
        raise ValueError(
            f"This state is from {saver}, and rank {rank} of {size} cannot go on from it, because "
            f"{reason}. {cure}. {way_on(state)} on every rank, in place of loading the state."
        )

    state = {**state, "rank": rank, "world_size": size}
    if record is not None:
        state["pass"] = {**record, "digests": [None] * len(record["counts"])}
        state["sampler_progress"] = {**state["sampler_progress"], "crc": None}
    if history := state["sampler_history"]:
        state["sampler_history"] = {**history, "crc": None}
    if is_resized and not is_under_way(state):
        state = _without_seeds(state, is_stream)
    return state


def _without_seeds(state: dict[str, Any], is_stream: bool) -> dict[str, Any]:
    """Ranks that were seeded apart would otherwise all draw the samples of one."""
    if not is_stream:
        return {**state, "global_seeds": None}
    count = state["pass_count"] - (state["pass"] is not None)
    seeds: dict[str, Any] = dict.fromkeys(("generator", "global_seeds", "workers", "pass"))
    return {**state, **seeds, "dataset_generators": {}, "pass_count": count}
