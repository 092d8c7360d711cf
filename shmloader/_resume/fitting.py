"""Decides whether a state is one that a loader can go on from, and says why not."""

from __future__ import annotations

from typing import Any

from torch.utils.data import IterableDataset

from shmloader._base import object_graph
from shmloader._loader import DataLoader, options, sampler_chain

from . import resizing
from .record import way_on
from .sampler_state import Samplers


def shape_of(loader: DataLoader[Any], samplers: Samplers) -> dict[str, Any]:
    """What a state must agree on with the loader that continues it."""
    is_iterable = isinstance(loader.dataset, IterableDataset)

    def inherited(name: str) -> int | None:
        found = (getattr(part, name, None) for part in samplers.chain)
        return next((int(value) for value in found if isinstance(value, int)), None)

    try:
        length = len(loader.dataset)  # type: ignore[arg-type]
    except (TypeError, NotImplementedError):
        length = None
    return {
        "dataset kind": "iterable" if is_iterable else "map",
        "dataset length": length,
        "batch size": inherited("batch_size"),
        "drop_last": bool(inherited("drop_last")),
        "number of replicas": inherited("num_replicas"),
        "number of skipped batches": loader._epochs.skipped_batches,
        "shuffle": bool(samplers.shuffling),
        "samplers with a state": [at for at, has in enumerate(samplers.layout()) if has],
    }


def fitted(state: dict[str, Any], loader: DataLoader[Any], now: dict[str, Any]) -> dict[str, Any]:
    """The state for a loader of shape `now`. It raises if the state is from another loader."""
    has_new_size = resizing.is_resized(state["shape"], loader, now)
    may_differ = [*resizing.MAY_DIFFER] if has_new_size else []
    if object_graph.is_users(type(sampler_chain(loader)[-1])):
        may_differ.append("shuffle")  # It may make its shuffling samplers as it runs.
    for name, saved in state["shape"].items():
        if saved != now[name] and name not in may_differ:
            raise ValueError(
                f"This state is from another loader: its {name} was {saved}, and this "
                f"loader's is {now[name]}."
            )
    is_resized = max(state["num_workers"], 1) != max(loader.num_workers, 1)
    if is_resized and has_places_for_workers(state) and not is_automatic(loader):
        raise ValueError(
            f"This state holds a place for each of {state['num_workers']} workers, and this "
            f"loader has num_workers={loader.num_workers}. Only a map-style dataset without a "
            "state of its own can resume on another number."
        )
    return resizing.resize(state, loader, now) if has_new_size else state


def require_repeatable(state: dict[str, Any], lost: str | None) -> None:
    """`lost` is an attribute of the samplers that could not be brought back."""
    cause = "Earlier epochs changed {}, and this loader cannot repeat that"
    if lost is not None:
        cause = cause.format(f"sampler{lost}")
    elif state["stream_change"]:
        cause = cause.format(f"dataset{state['stream_change']}")
    elif state["set_epoch_varies"]:
        cause = "The order that the sampler's set_epoch gives depends on its earlier calls"
    else:
        return
    raise ValueError(
        f"{cause}, so the order may differ from the saved run's. Give it a state_dict() and "
        "load_state_dict(), or have it shuffle a copy, by an epoch that your loop sets. "
        f"{way_on(state)} on a new loader, before the state is loaded."
    )


def has_places_for_workers(state: dict[str, Any]) -> bool:
    return any(state["snapshots"]) or (state["pass"] is not None and any(state["pass"]["counts"]))


def is_automatic(loader: DataLoader[Any]) -> bool:
    return type(loader.num_workers) is options.AutomaticCount
