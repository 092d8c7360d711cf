"""Decides whether a state is one that a loader can go on from, and says why not."""

from __future__ import annotations

from typing import Any

from torch.utils.data import IterableDataset

from shmloader._base import object_graph
from shmloader._loader import DataLoader, options

from . import resizing
from .content import Content, way_on
from .samplers import Samplers, length_of


def shape_of(loader: DataLoader[Any], samplers: Samplers) -> dict[str, Any]:
    """What a state must agree on with the loader that continues it."""
    is_iterable = isinstance(loader.dataset, IterableDataset)

    def inherited(name: str) -> int | None:
        found = (getattr(part, name, None) for part in samplers.chain)
        return next((int(value) for value in found if isinstance(value, int)), None)

    return {
        "dataset kind": "iterable" if is_iterable else "map",
        "dataset length": length_of(loader.dataset),
        "batch size": inherited("batch_size"),
        "drop_last": bool(inherited("drop_last")),
        "number of replicas": inherited("num_replicas"),
        "number of skipped batches": loader._epochs.skipped_batches,
        "shuffle": bool(samplers.shuffling),
        "samplers with a state": [at for at, has in enumerate(samplers.layout()) if has],
    }


def fitted(state: Content, loader: DataLoader[Any], samplers: Samplers) -> Content:
    """The state for this loader. It raises if the state is from another."""
    now = shape_of(loader, samplers)
    has_new_size = resizing.is_resized(state["shape"], loader, samplers, now)
    may_differ = [*resizing.MAY_DIFFER] if has_new_size else []
    if object_graph.is_users(type(samplers.chain[-1])):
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
    return resizing.resize(state, loader, samplers, now) if has_new_size else state


def refusal(state: Content, failure: str | None) -> ValueError:
    """`failure` says how the samplers differ. Without one, a stream has changed itself."""
    if failure is None:
        cause = f"Earlier epochs changed dataset{state['stream_change']}, which cannot be repeated"
    else:
        cause = f"The sampler {failure}"
    return ValueError(
        f"{cause}, so the run would not go on as the saved one. Give it state_dict() and "
        "load_state_dict(), with all that decides its order and that your loop changes. "
        f"{way_on(state)} on a new loader, before the state is loaded."
    )


def has_places_for_workers(state: Content) -> bool:
    return any(state["snapshots"]) or bool(
        state["unfinished"] and any(state["unfinished"]["counts"])
    )


def is_automatic(loader: DataLoader[Any]) -> bool:
    return type(loader.num_workers) is options.AutomaticCount
