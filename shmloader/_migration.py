"""Brings what users stored with an earlier release up to date. tests/fixtures has samples."""

from __future__ import annotations

import sys
from typing import Any

__all__ = ["keep_first_module_names", "upgrade_loader"]

# The options that the first release's loaders lack.
_LATER_OPTIONS = {"fetch_concurrency": None, "max_bad_samples": 0, "prefetch_next_epoch": False}


def keep_first_module_names() -> None:
    """A loader that the first release pickled names its `numpy_collate` by this module."""
    sys.modules["shmloader._numpy_collate"] = sys.modules["shmloader"]


def upgrade_loader(attributes: dict[str, Any]) -> dict[str, Any]:
    """Takes those of a pickled loader."""
    return {**_LATER_OPTIONS, **attributes}
