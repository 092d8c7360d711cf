"""The samplers whose next order can be computed: torch's, and the wrappers of two trainers."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

_LIBRARIES = {"torch", "accelerate", "lightning", "lightning_fabric", "pytorch_lightning"}
# By class name: the attribute in which it keeps another sampler, if it does.
_KNOWN = {
    "SequentialSampler": None,
    "RandomSampler": None,
    "SubsetRandomSampler": None,
    "WeightedRandomSampler": None,
    "DistributedSampler": None,
    "BatchSampler": "sampler",
    "SeedableRandomSampler": None,
    "BatchSamplerShard": "batch_sampler",
    "SkipBatchSampler": "batch_sampler",
    "UnrepeatedDistributedSampler": None,
    "DistributedSamplerWrapper": "dataset",
    "UnrepeatedDistributedSamplerWrapper": "dataset",
    "_DatasetSamplerWrapper": "_sampler",
}
_FIXED = (list, tuple, range, np.ndarray, torch.Tensor)
_SHUFFLING = ("RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")


def is_known(sampler: Any) -> bool:
    cls = type(sampler)
    return cls.__module__.partition(".")[0] in _LIBRARIES and cls.__name__ in _KNOWN


def _inner_name(sampler: Any) -> str | None:
    return _KNOWN[type(sampler).__name__] if is_known(sampler) else None


def layers(sampler: Any) -> list[Any]:
    """Returns the sampler and the samplers that it wraps, up to the first unknown one."""
    name = _inner_name(sampler)
    return [sampler, *(layers(getattr(sampler, name)) if name else ())]


def unknown_in(sampler: Any) -> Any:
    """The sampler that keeps this one's order from being computed, or None."""
    last = layers(sampler)[-1]
    return None if is_known(last) or type(last) in _FIXED else last


def clone(sampler: Any, generators: dict[int, Any]) -> Any:
    """A copy that can run without advancing the original. `generators` is a `deepcopy` memo."""
    if not is_known(sampler):
        return sampler
    twin = copy.copy(sampler)
    if name := _inner_name(sampler):
        setattr(twin, name, clone(getattr(sampler, name), generators))
    if getattr(sampler, "generator", None) is not None:
        twin.generator = copy.deepcopy(sampler.generator, generators)
    return twin


def shuffles_from_global(sampler: Any) -> bool:
    last = layers(sampler)[-1]
    shuffles = is_known(last) and type(last).__name__ in _SHUFFLING
    return shuffles and last.generator in (None, torch.default_generator)


@contextlib.contextmanager
def shuffling_from(sampler: Any, generator: torch.Generator) -> Iterator[None]:
    """Makes a sampler that `shuffles_from_global` use `generator`, if it starts in the block."""
    last = layers(sampler)[-1]
    before, last.generator = last.generator, generator
    try:
        yield
    finally:
        last.generator = before
