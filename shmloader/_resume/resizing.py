"""Carries a state over to another number of replicas or another batch size.

torch's DistributedSampler deals one order out to the ranks in turn. So when each has had the same
number of batches, they have together had a prefix of that order, and the rest can be dealt anew.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
)

from shmloader._fetch import digests
from shmloader._migration import UNKNOWN_ORDER

from .record import way_on
from .sampler_state import Samplers

# The parts of a state's shape that may differ. A single process shuffles with another sampler.
MAY_DIFFER = ("number of replicas", "batch size", "shuffle")


def plain_sampler(loader: DataLoader[Any], samplers: Samplers) -> Any:
    """The loader's sampler, if it gives torch's own order of the whole dataset. Otherwise None."""
    *outer, sampler = samplers.chain
    if [type(each) for each in outer] not in ([], [BatchSampler]) or any(samplers.layout()):
        return None
    if getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__:
        length = len(sampler.dataset)
    elif type(sampler) is SequentialSampler:
        length = len(sampler)
    elif type(sampler) is RandomSampler and samplers.shuffling and not sampler.replacement:
        length = len(sampler) if len(sampler) == len(sampler.data_source) else -1
    else:
        return None
    dataset: Any = loader.dataset
    return sampler if hasattr(dataset, "__len__") and length == len(dataset) else None


def describe_order(loader: DataLoader[Any], samplers: Samplers, seed: int) -> dict[str, Any] | None:
    """For an epoch's record. `seed` is the one from which a RandomSampler would shuffle."""
    if not loader.in_order or (sampler := plain_sampler(loader, samplers)) is None:
        return None
    if isinstance(sampler, DistributedSampler):
        shuffled_by = int(sampler.seed + sampler.epoch) if sampler.shuffle else None
        return {"seed": shuffled_by, "drops_tail": bool(sampler.drop_last)}
    return {"seed": seed if samplers.shuffling else None, "drops_tail": False}


def rest_of_epoch(loader: DataLoader[Any], samplers: Samplers, record: dict[str, Any]) -> list[int]:
    """This rank's indices, in an epoch that was resized."""
    if (sampler := plain_sampler(loader, samplers)) is None:
        raise ValueError("This state was resized, and needs one of torch's own samplers to go on.")
    order = _order(len(loader.dataset), record["order"]["seed"])  # type: ignore[arg-type]
    replicas, rank = getattr(sampler, "num_replicas", 1), getattr(sampler, "rank", 0)
    return _deal(order[record["resized"]["samples"] :], replicas, rank, record["order"])


def is_resized(saved: dict[str, Any], loader: DataLoader[Any], now: dict[str, Any]) -> bool:
    """Takes the state's shape and the loader's."""
    if all(saved[name] == now[name] for name in MAY_DIFFER[:2]):
        return False
    if saved["number of replicas"] or now["number of replicas"]:
        return True
    return (
        saved["shuffle"] == now["shuffle"] and plain_sampler(loader, Samplers(loader)) is not None
    )


def resize(state: dict[str, Any], loader: DataLoader[Any], shape: dict[str, Any]) -> dict[str, Any]:
    """The state as `loader`, which has this shape, would have saved it."""
    samplers, record = Samplers(loader), state["pass"]
    saved_epochs = (epoch for epoch in state["sampler_epochs"] if epoch is not None)
    epoch = next(saved_epochs, state["last_epoch"] or 0)
    epochs = [now if now is None else epoch for now in samplers.epochs()]
    # Another size may come with another kind of sampler.
    lost = samplers.without_owner(state["sampler_generators"])
    kept = {path: each for path, each in state["sampler_generators"].items() if path not in lost}
    state = {**state, "sampler_generators": kept}
    result = {**state, "shape": shape, "sampler_epochs": epochs}
    if record is None:
        is_alike = [each is None for each in epochs] == [e is None for e in state["sampler_epochs"]]
        return {**state, "shape": shape} if is_alike else result

    def refuse(reason: str) -> ValueError:
        sizes = [
            f"{each['number of replicas'] or 1} replicas with batch size {each['batch size']}"
            for each in (state["shape"], shape)
        ]
        return ValueError(
            f"This state is from within an epoch on {sizes[0]}, and cannot go on exactly on "
            f"{sizes[1]}, because {reason}. Finish the epoch with the old number of replicas and "
            f"batch size. {way_on(state)} in place of loading the state."
        )

    if (sampler := plain_sampler(loader, samplers)) is None:
        raise refuse(f"this loader's {type(samplers.chain[-1]).__name__} has an order of its own")
    if any(state["snapshots"]):
        raise refuse("each worker's copy of the dataset has a state of its own")
    if shape["number of skipped batches"]:
        raise refuse("the loader is from skip_first_batches")
    if record["missing"] or not loader.in_order or record["order"] is None:
        raise refuse(
            "with in_order=False or a sampler that is not torch's own, one rank cannot tell what "
            "the others have had"
        )
    for order in _possible_orders(record, sampler, epoch):
        indices = _order(shape["dataset length"], order["seed"])
        if (done := _samples_done(record, state["shape"], order, indices)) is not None:
            break
    else:
        raise refuse("the order that it had cannot be repeated here")
    order = {**order, "drops_tail": bool(getattr(sampler, "drop_last", False))}
    replicas = shape["number of replicas"] or 1
    whole, left = (
        _batch_count(len(_deal(indices[start:], replicas, 0, order)), shape) for start in (0, done)
    )
    # The batches are numbered so that the epoch ends where a whole one would.
    first = whole - left
    start: dict[str, Any] = {"states": [], "generators": {}}
    result["pass"] = {
        **record,
        "sampler_epochs": epochs,
        "order": order,
        "resized": {"samples": done, "crc": _crc(indices[:done]), "first_batch": first},
        "next": first,
        "mark": {"position": first, "crc": 0, "start": start, "later": None, "only_ints": False},
    }
    return {**result, "pass_count": record["epoch"] + 1, "sampler_states": []}


def _possible_orders(record: dict[str, Any], sampler: Any, epoch: int) -> Iterator[dict[str, Any]]:
    if record["order"] != UNKNOWN_ORDER:
        yield record["order"]
        return
    for seed in (int(getattr(sampler, "seed", 0)) + epoch, record["seed"] + 1, None):
        yield {"seed": seed, "drops_tail": bool(getattr(sampler, "drop_last", False))}


def _samples_done(
    record: dict[str, Any], shape: dict[str, Any], order: dict[str, Any], indices: list[int]
) -> int | None:
    """How much of `indices` all ranks have had. None if that was not the record's order."""
    before = record.get("resized", {"samples": 0, "crc": 0, "first_batch": 0})
    offset, batches = before["samples"], record["next"] - before["first_batch"]
    replicas, each = shape["number of replicas"] or 1, batches * (shape["batch size"] or 1)
    rest = indices[offset:]
    shares = (_deal(rest, replicas, rank, order) for rank in range(replicas))
    share = next((s for s in shares if _crc(s[:each]) == record["mark"]["crc"]), None)
    if share is None or _crc(indices[:offset]) != before["crc"]:
        return None
    # After the last batch, what drop_last has left out stays out.
    is_over = batches >= _batch_count(len(share), shape)
    return len(indices) if is_over else int(offset + each * replicas)


def _crc(indices: list[int]) -> int:
    return digests.extend_by_indices(0, indices)


def _order(length: int, seed: int | None) -> list[int]:
    if seed is None:
        return list(range(length))
    generator = torch.Generator().manual_seed(seed)
    return torch.randperm(length, generator=generator, device="cpu").tolist()


def _deal(indices: list[int], replicas: int, rank: int, order: dict[str, Any]) -> list[int]:
    """Each rank gets equally many: the tail is dropped, or padded with the first indices."""
    share = indices[rank::replicas]
    if order["drops_tail"]:
        return share[: len(indices) // replicas]
    position = rank + len(share) * replicas
    is_short = len(share) < math.ceil(len(indices) / replicas)
    return [*share, indices[position % len(indices)]] if is_short else share


def _batch_count(samples: int, shape: dict[str, Any]) -> int:
    size = shape["batch size"]
    if size is None:
        return samples
    return int(samples // size if shape["drop_last"] else -(-samples // size))
