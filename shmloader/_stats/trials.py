"""What the verdict must know of a dataset before it advises an option."""

from __future__ import annotations

from typing import Any

from shmloader._base import object_graph
from shmloader._datasets import estimate_cache_bytes
from shmloader._fetch import try_on_threads
from shmloader._transforms import can_fuse


class Trials:
    """Two of these load a few samples in a forked child. `results` keeps them for the loader."""

    def __init__(self, dataset: Any, results: dict[str, Any]) -> None:
        """`dataset` is None once its loader is gone."""
        self._dataset, self._results = dataset, results

    def cache_bytes(self) -> int | None:
        """None if `CachedDataset(dataset, max_bytes)` would not work as it stands."""
        if "cache" not in self._results and self._dataset is not None:
            self._results["cache"] = estimate_cache_bytes(self._dataset)
        return self._results.get("cache")

    def is_unsafe_on_threads(self) -> bool:
        if "threads" not in self._results and self._dataset is not None:
            self._results["threads"] = try_on_threads(self._dataset)
        return bool(self._results.get("threads"))

    def transform_to_fuse(self) -> str | None:
        """The expression that reaches it. A dataset may still hold the original of a fused one."""
        parts = object_graph.reachable(
            self._dataset, "", is_closed=lambda _, part: _is_wrapper(part)
        )
        wrapped = {id(part.__wrapped__) for _, part in parts if _is_wrapper(part)}
        parts = object_graph.reachable(self._dataset, "", avoid=lambda part: id(part) in wrapped)
        for path, part in parts:
            if callable(part) and not _is_wrapper(part) and can_fuse(part):
                return "dataset" + path.replace("._dataset.", ".dataset.")  # A cache's.
        return None


def _is_wrapper(part: Any) -> bool:
    """As a transform that is fused already is."""
    return callable(part) and "__wrapped__" in getattr(part, "__dict__", ())
