"""Brings what users stored with an earlier release up to date. tests/fixtures has samples."""

from __future__ import annotations

import sys
from typing import Any

__all__ = ["keep_first_module_names", "upgrade_loader"]

# The options that the first release's loaders lack.
_LATER_OPTIONS = {"fetch_concurrency": None, "max_bad_samples": 0, "prefetch_next_epoch": False}


def keep_first_module_names() -> None:
    """Pickles of the first release name a loader's collate and a SharedList's helper by these."""
    sys.modules["shmloader._numpy_collate"] = sys.modules["shmloader"]
    sys.modules["shmloader._shared_list"] = sys.modules["shmloader._datasets.shared_list"]


def upgrade_loader(attributes: dict[str, Any]) -> dict[str, Any]:
    """Takes those of a pickled loader."""
    return {**_LATER_OPTIONS, **attributes}
