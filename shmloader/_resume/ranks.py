"""Decides whether a rank may go on from a state that another rank, or another job, has saved."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from . import resizing
from .content import Content, is_under_way, way_on, without_checksums
from .samplers import Samplers


def this_process() -> tuple[int, int]:
    """Its rank and the world size. A launcher tells them before there is a process group."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else (0, 1)


def adopt(
    state: Content,
    saved_shape: dict[str, Any],
    loader: DataLoader[Any],
    samplers: Samplers,
    place: tuple[int, int],
) -> Content:
    """The state for this rank. It raises if a part holds only for the rank that saved it."""
    rank, size = place
    is_resized = state["world_size"] not in (None, size)
    if state["rank"] in (None, rank) and not is_resized:
        return state
    record = state["unfinished"]
    is_stream = isinstance(loader.dataset, IterableDataset)
    # accelerate deals out one order, on which its processes agree. Old states do not tell.
    is_common = samplers.processes() > 1 or state["world_size"] is None
    has_snapshots = any("dataset" in s or "iterator" in s for s in state["snapshots"] if s)
    is_plain = resizing.plain_sampler(loader, samplers) is not None

    if is_stream:
        has_place = has_snapshots or (is_under_way(state) if is_resized else not is_common)
        reason = "each rank has its own place in an iterable dataset" if has_place else None
    elif is_resized:
        is_known = is_plain or (record and (record["processes"] or 1) > 1)
        reason = "the sampler's shares may differ" if is_under_way(state) and not is_known else None
    elif is_common or (saved_shape["number of replicas"] and is_plain and not has_snapshots):
        reason = None
    elif has_snapshots:
        reason = "each rank's copy of the dataset has a state of its own"
    elif state["samplers"]["uses_globals"] or not samplers.are_alike_in_all_ranks():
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

    if record is not None:
        record = {**record, "digests": [None] * len(record["counts"])}
    state = {**state, "rank": rank, "world_size": size, "unfinished": record}
    state["samplers"] = without_checksums(state["samplers"])
    if is_resized and not is_under_way(state):
        state = _without_seeds(state, is_stream)
    return state


def _without_seeds(state: Content, is_stream: bool) -> Content:
    """Ranks that were seeded apart would otherwise all draw the samples of one."""
    if not is_stream:
        return {**state, "global_seeds": None}
    count = state["epochs_started"] - (state["unfinished"] is not None)
    state = {**state, "generator": None, "global_seeds": None, "workers": None, "unfinished": None}
    return {**state, "dataset_generators": {}, "epochs_started": count}
