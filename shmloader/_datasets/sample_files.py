"""Tells whether a sample's own files have been edited since it was stored."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from typing import Any

import numpy as np

from .shared_list import SharedList


class SampleFiles:
    """Finds each sample's files, if the dataset holds a list of paths with an item for each."""

    def __init__(self, dataset: Any) -> None:
        owner = dataset
        if isinstance(dataset, getattr(sys.modules.get("timm.data.dataset"), "ImageDataset", ())):
            owner = vars(dataset).get("reader")
        lists = {id(each): each for each in getattr(owner, "__dict__", {}).values()}
        self._lists = [
            each
            for each in lists.values()
            if type(each) in (list, tuple, SharedList, np.ndarray)
            and getattr(each, "ndim", 1) == 1
            and len(each) == len(dataset) > 0
            and (_stamps_in(each[0]) or _stamps_in(each[-1]))
        ]

    def stamp(self, index: int) -> list[tuple[int, int]] | None:
        """The sizes and modification times of the sample's files. None if it has no files."""
        items = (each[index] for each in self._lists if index < len(each))
        return [stamp for item in items for stamp in _stamps_in(item)] or None


def _stamps_in(item: Any) -> list[tuple[int, int]]:
    """An item may be a path, or hold paths beside labels. Text that names no file is a label."""
    if type(item) is dict:
        item = list(item.values())
    stamps = []
    for value in item if type(item) in (list, tuple) else [item]:
        if isinstance(value, (str, os.PathLike)):
            with contextlib.suppress(OSError, ValueError):
                if stat.S_ISREG((status := os.stat(value)).st_mode):
                    stamps.append((status.st_size, status.st_mtime_ns))
    return stamps
