"""Names the cause and the cure of the usual errors in loading and collating samples.

Where the cause is in doubt, it says nothing.
"""

from __future__ import annotations

import dataclasses
import errno
import os
import re
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from shmloader._base import fields, torch_private
from shmloader._transport import Job

from .numpy_collation import numpy_collate

_ASYNC = (
    "For `async def __getitem__`, set fetch_concurrency. It awaits a sample, but not coroutines "
    "inside one."
)
_SKIP = "set max_bad_samples on a shmloader.DataLoader"
_SKIP_IN_STREAM = "skip them in __iter__"
_SHAPE_ERRORS = ("equal size", "same shape", "not resizable", "inhomogeneous", "Sizes of tensors")
# The classes and words with which PIL, NumPy, torch, OpenCV and the standard library refuse a file.
_DAMAGED = re.compile(
    r"^(UnidentifiedImageError|UnpicklingError|BadZipFile|BadGzipFile|JSONDecodeError|EOFError):"
    r"|\btruncated\b|\bcorrupt|broken data stream|broken PNG file|PytorchStreamReader failed"
    r"|Failed to read all data|!_?src\.empty\(\)|Error -\d while decompressing",
    re.IGNORECASE,
)


def for_loading(error: Exception, job: Job, skips: bool) -> str:
    """Returns the cure for an error in the dataset. `skips` says that `max_bad_samples` is set."""
    text = f"{type(error).__name__}: {error}"
    skip = _SKIP_IN_STREAM if job.is_iterable else _SKIP
    or_skip = "" if skips else f" To leave such samples out, {skip}."
    if "'coroutine'" in text:
        return _ASYNC
    if "daemonic processes are not allowed" in text:
        return (
            "A worker cannot start processes of its own. Use threads in the dataset, or "
            "num_workers=0."
        )
    if isinstance(error, MemoryError):
        return (
            "Memory has run out. Unless this sample is far too large, lower num_workers, "
            "prefetch_factor or batch_size."
        )
    if isinstance(error, OSError) and error.errno == errno.EMFILE:
        return (
            "This process has all the files open that it may. Close each file after reading it, "
            "as `with open(...)` does, or raise `ulimit -n`."
        )
    if isinstance(error, FileNotFoundError) and isinstance(error.filename, (str, os.PathLike)):
        return _for_missing_file(os.fspath(error.filename), or_skip)
    if isinstance(error, KeyError) and _is_position_taken_for_label(error):
        return (
            "pandas looked this number up as a label. To get a row by its position, use "
            ".iloc[index], or call reset_index(drop=True) after filtering or splitting."
        )
    if _DAMAGED.search(text) and not skips:
        return f"The sample's file seems to be damaged. Repair or remove it.{or_skip}"
    return ""


def _for_missing_file(path: str, or_skip: str) -> str:
    if not (folder := os.path.dirname(path)):  # It may be a program that was not found.
        return ""
    if os.path.isdir(folder):
        return f"The folder is there, but this file is not.{or_skip}"
    return f"The folder {os.path.abspath(folder)!r} does not exist. Check the dataset's path."


def _is_position_taken_for_label(error: KeyError) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_pandas = bool(frames) and frames[-1].f_globals.get("__name__", "").startswith("pandas.")
    return is_pandas and len(error.args) == 1 and isinstance(error.args[0], (int, np.integer))


def for_collating(error: Exception, job: Job, samples: Any, indices: Any) -> str:
    """Returns the cure for an error in collating. `indices` is None for an iterable dataset."""
    text = str(error)
    if "'coroutine'" in text:
        return _ASYNC
    if not (job.batched and isinstance(samples, (list, tuple)) and samples):
        return ""
    if any(words in text for words in _SHAPE_ERRORS):
        return fields.unequal_shapes(samples, indices) or ""
    if isinstance(indices, (list, tuple)) and len(indices) == len(samples):
        places = [f"dataset index {fields.brief(index)}" for index in indices]
    else:
        places = [f"position {position} of the batch" for position in range(len(samples))]
    rows = [_leaves(sample) for sample in samples]
    is_default = job.collate_fn in (default_collate, numpy_collate)
    # Another collate_fn may cope with what the default one cannot, so there the error must agree.
    for words, cure in _faults(rows, places, job):
        if is_default or words in text:
            return cure
    return ""


def _leaves(sample: Any) -> dict[str, Any]:
    """Returns the leaves as the default collate sees them: a dataclass is one, `[]` is none."""
    found = fields.fields(sample, "sample", is_leaf=dataclasses.is_dataclass)
    return {path: leaf for path, leaf in found if not isinstance(leaf, (Mapping, list, tuple))}


def _faults(rows: list[dict[str, Any]], places: list[str], job: Job) -> Iterator[tuple[str, str]]:
    """Yields words that the error would have, and the cure."""
    missing = [at for row, at in zip(rows, places, strict=True) if row.get("sample", 0) is None]
    if missing:
        cure = f"To leave such samples out, {_SKIP_IN_STREAM if job.is_iterable else _SKIP}."
        if len(missing) == len(rows) > 1 and not job.is_iterable:
            cure = f"So is the whole batch: does __getitem__ lack a return statement? {cure}"
        yield "NoneType", f"The sample at {missing[0]} is None. {cure}"
    for path, first in rows[0].items():
        if isinstance(first, (str, bytes)) and all(path in row for row in rows):
            continue  # Such a column becomes a list, whatever else is in it.
        for row, at in zip(rows, places, strict=True):
            if path not in row:
                yield (
                    path.rpartition("[")[2][:-1] if path.endswith("']") else path,
                    f"{path} is there at {places[0]}, but not at {at}. Give every sample the "
                    "same fields, or pass a collate_fn.",
                )
            elif fault := _fault_of(row[path], first, job.collate_fn is numpy_collate):
                words, what, cure = fault
                yield words, f"At {at}, {path} is {what}. {cure}"


def _fault_of(leaf: Any, first: Any, to_numpy: bool) -> tuple[str, str, str] | None:
    """The error's words, what the leaf is, and the cure. `first` is the first sample's leaf."""
    name = type(leaf).__name__
    if leaf is None:
        return name, "None", "Put a placeholder such as -1 or '' there, or pass a collate_fn."
    if any(cls.__module__ == "PIL.Image" for cls in type(leaf).__mro__):
        return (
            name,
            "a PIL image",
            "Convert it in the dataset, with np.array(image) or torchvision's ToTensor().",
        )
    if isinstance(leaf, os.PathLike):
        return name, "a path object", "Return str(path)."
    if not isinstance(leaf, (*torch_private.collate_fn_map, np.generic, complex)):
        return (
            name,
            f"of the class {name}, which the default collate does not know",
            "Return tensors, arrays, numbers or strings, in dicts or tuples, or pass a collate_fn.",
        )
    if isinstance(leaf, str) and not isinstance(first, str):
        return name, f"the string {fields.short(leaf)}", "Other samples have numbers there."
    if to_numpy:
        return None
    if isinstance(first, torch.Tensor) and not isinstance(leaf, torch.Tensor):
        return name, f"of the class {name}, not a tensor as in the first sample", "Use one type."
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSU":
        return (
            f"found {leaf.dtype}",
            f"an array of dtype {leaf.dtype}, which no tensor can have",
            "Convert it to numbers with .astype(), or to a list with .tolist().",
        )
    if isinstance(leaf, np.ndarray) and min(leaf.strides, default=0) < 0:
        return "negative", "a flipped view of an array", "Return its .copy()."
    if isinstance(leaf, torch.Tensor) and leaf.requires_grad and get_worker_info():
        return (
            "automatic differentiation",
            "a tensor that requires grad, and gradients cannot leave a worker",
            "Return its .detach(), or compute it under torch.no_grad().",
        )
    return None
