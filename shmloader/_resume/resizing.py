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

from .content import (
    Content,
    EpochRecord,
    Resized,
    Run,
    SamplerRecord,
    run_of,
    way_on,
    without_checksums,
)
from .samplers import Samplers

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


def rest_of_epoch(
    loader: DataLoader[Any], samplers: Samplers, record: EpochRecord
) -> list[int] | None:
    """This rank's indices, if the epoch was resized."""
    if record["resized"] is None:
        return None
    if (sampler := plain_sampler(loader, samplers)) is None:
        raise ValueError("This state was resized, and needs one of torch's own samplers to go on.")
    order = _order(len(loader.dataset), record["order"]["seed"])  # type: ignore[arg-type]
    replicas, rank = getattr(sampler, "num_replicas", 1), getattr(sampler, "rank", 0)
    return _deal(order[record["resized"]["samples"] :], replicas, rank, record["order"])


def is_resized(
    saved: dict[str, Any], loader: DataLoader[Any], samplers: Samplers, now: dict[str, Any]
) -> bool:
    """Takes the state's shape and the loader's."""
    if all(saved[name] == now[name] for name in MAY_DIFFER[:2]):
        return False
    if saved["number of replicas"] or now["number of replicas"]:
        return True
    return saved["shuffle"] == now["shuffle"] and plain_sampler(loader, samplers) is not None


def resize(
    state: Content, loader: DataLoader[Any], samplers: Samplers, shape: dict[str, Any]
) -> Content:
    """The state as `loader`, which has this shape, would have saved it."""
    record, saved = state["unfinished"], state["samplers"]
    run = run_of(record, saved)
    now = run["start"] if run else saved["now"]
    assert now is not None  # It is unknown only while a run draws.
    epoch = next((each for each in now["epochs"] if each is not None), state["last_epoch"] or 0)
    epochs = [each if each is None else epoch for each in samplers.epochs()]
    if record is None and [n is None for n in epochs] == [n is None for n in now["epochs"]]:
        epochs = now["epochs"]
    # Another size may come with another kind of sampler.
    generators = (saved["now"] or now)["generators"]
    lost = samplers.without_owner(generators)
    kept = {path: each for path, each in generators.items() if path not in lost}
    fitted: SamplerRecord = {
        **without_checksums(saved),
        "now": {**now, "epochs": epochs, "generators": kept},
    }
    if record is None:
        return {**state, "shape": shape, "samplers": fitted}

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
        if (done := _samples_done(record, run, state["shape"], order, indices)) is not None:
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
    resized: Resized = {"samples": done, "crc": _crc(indices[:done]), "first_batch": first}
    calls = [*run["calls"], *saved["calls"]] if run else saved["calls"]
    return {
        **state,
        "shape": shape,
        "epochs_started": record["epoch"] + 1,
        "unfinished": {**record, "order": order, "resized": resized, "next": first},
        "samplers": {**fitted, "journal": [], "run": None, "calls": calls},
    }


def _possible_orders(record: EpochRecord, sampler: Any, epoch: int) -> Iterator[dict[str, Any]]:
    if record["order"] != UNKNOWN_ORDER:
        yield record["order"]
        return
    for seed in (int(getattr(sampler, "seed", 0)) + epoch, record["seed"] + 1, None):
        yield {"seed": seed, "drops_tail": bool(getattr(sampler, "drop_last", False))}


def _samples_done(
    record: EpochRecord,
    run: Run | None,
    shape: dict[str, Any],
    order: dict[str, Any],
    indices: list[int],
) -> int | None:
    """How much of `indices` all ranks have had. None if that was not the record's order."""
    before = record["resized"] or Resized(samples=0, crc=0, first_batch=0)
    offset, batches = before["samples"], record["next"] - before["first_batch"]
    replicas, size = shape["number of replicas"] or 1, shape["batch size"] or 1
    drawn, crc = (run["drawn"], run["crc"]) if run else (0, 0)
    shares = (_deal(indices[offset:], replicas, rank, order) for rank in range(replicas))
    share = next((each for each in shares if crc in (None, _crc(each[: drawn * size]))), None)
    if share is None or _crc(indices[:offset]) != before["crc"]:
        return None
    # After the last batch, what drop_last has left out stays out.
    is_over = batches >= _batch_count(len(share), shape)
    return len(indices) if is_over else int(offset + batches * size * replicas)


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
