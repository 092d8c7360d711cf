"""The names under which pickles find our classes and functions."""

import sys
from collections.abc import Iterable
from typing import Any

# From each module that pickles of an earlier release name, to where its contents are now.
_MOVED = {
    "_batch_info": "_fetch.batch_info",
    "_check": "_diagnostics.checker",
    "_errors": "_transport.failure",
    "_findings": "_diagnostics.findings",
    "_install": "_integrations.stock_loaders",
    "_numpy_collate": "_fetch.numpy_collation",
    "_shared_list": "_datasets.shared_list",
    "_stats": "_loader.stats",
    "_tensorflow": "_integrations.tensorflow",
}


def publish(public: Iterable[Any]) -> None:
    """Public names are pickled as the package's own, so that moving them breaks nothing."""
    for value in public:
        value.__module__ = "shmloader"
    for old, new in _MOVED.items():
        sys.modules[f"shmloader.{old}"] = sys.modules[f"shmloader.{new}"]
