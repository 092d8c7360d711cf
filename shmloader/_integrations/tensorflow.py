"""Presents a loader as a `tf.data.Dataset`."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from shmloader._base import fields
from shmloader._check import dry_run
from shmloader._loader import next_epoch

from .rebuilding import loaded_state_of

_HOW_TO_PASS = (
    "Pass output_signature to to_tf_dataset: a tf.TensorSpec for each field, with None for each "
    'dimension that varies, or output_signature="dynamic" to leave every dimension open.'
)


def to_tf_dataset(loader: DataLoader[Any], output_signature: Any = None) -> Any:
    """A `tf.data.Dataset` whose every iteration is one epoch of `loader`.

    Args:
        loader: Its batches may hold arrays or CPU tensors. Lists become tuples.
        output_signature: The batch's structure, of `tf.TensorSpec`s. By default it is read from
            the first batch, with the batch dimension open. "dynamic" leaves all dimensions open.
    """
    import tensorflow as tf

    if isinstance(output_signature, str) and output_signature != "dynamic":
        raise ValueError(f"output_signature is {output_signature!r}. {_HOW_TO_PASS}")
    epochs = _Epochs(loader)
    resumes = (state := loaded_state_of(loader)) and state[
        "unfinished"
    ]  # Its first epoch is shorter.
    inferred = output_signature is None or isinstance(output_signature, str)
    if inferred:
        first = _restructure(epochs.peek(), _to_array)
        signature = _infer(first, open_dimensions=None if output_signature else 1)
    else:
        signature = _restructure(output_signature, lambda spec: spec)
    specs = dict(fields.fields(signature, "batch"))

    def batches() -> Iterator[Any]:
        for batch in epochs.open():
            arrays = _restructure(batch, _to_array)
            _require_fit(arrays, specs, inferred)
            yield arrays

    dataset = tf.data.Dataset.from_generator(batches, output_signature=signature)
    # A stream's len() is an estimate, since each worker may add a short batch.
    is_estimate = isinstance(loader.dataset, IterableDataset) and loader.num_workers > 1
    if not is_estimate and not resumes:
        with contextlib.suppress(TypeError, NotImplementedError):
            dataset = dataset.apply(tf.data.experimental.assert_cardinality(len(loader)))
    return dataset


class _Epochs:
    """Looks at a first batch, leaving no trace in the data or the random streams."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._begun: Callable[[], Iterator[Any]] | None = None

    def peek(self) -> Any:
        loader = self._loader
        copies = not isinstance(loader.dataset, IterableDataset) and not dry_run.has_own_iter(
            loader
        )
        trial = dry_run.copy_of(loader) if copies else None
        put_back = contextlib.nullcontext() if trial is None else dry_run.dataset_put_back(loader)
        with dry_run.GeneratorsPutBack(loader) as streams, put_back:
            batches = iter(loader if trial is None else trial)
            first = list(itertools.islice(batches, 1))
        settings = self._settings()
        if not first:
            raise ValueError(f"The loader has no batch to infer a signature from. {_HOW_TO_PASS}")

        def go_on() -> Iterator[Any]:
            if self._settings() != settings:
                return iter(loader)
            streams.redo()
            return itertools.chain(first, batches)

        # What may not be readable twice stays open, and becomes the first epoch.
        self._begun = go_on if trial is None else None
        return first[0]

    def _settings(self) -> tuple[Any, ...]:
        """If these change, the epoch that was begun is not the one that the user wants."""
        loader = self._loader
        epochs = next_epoch(loader), getattr(loader.dataset, "epoch", None)
        return *epochs, loaded_state_of(loader) is None

    def open(self) -> Iterator[Any]:
        begun, self._begun = self._begun, None
        return begun() if begun else iter(self._loader)


def _restructure(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Keeps the containers that tf.data knows: dicts, tuples and named tuples."""
    if isinstance(value, Mapping):
        return {key: _restructure(child, convert) for key, child in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(_restructure(child, convert) for child in value))
    # A list of strings or numbers is one column, and not a structure.
    is_column = (
        isinstance(value, (list, tuple))
        and value
        and (
            all(isinstance(item, (str, bytes)) for item in value)
            or (isinstance(value, list) and all(isinstance(item, (int, float)) for item in value))
        )
    )
    if isinstance(value, (list, tuple)) and not is_column:
        return tuple(_restructure(child, convert) for child in value)
    return convert(value)


def _to_array(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf if type(leaf).__module__.startswith("tensorflow.") else np.asarray(leaf)
    if leaf.dtype is torch.bfloat16:
        import tensorflow as tf

        return _to_array(leaf.detach().view(torch.int16)).view(tf.bfloat16.as_numpy_dtype)
    return leaf.numpy(force=True)


def _infer(batch: Any, open_dimensions: int | None) -> Any:
    """`open_dimensions` counts from the front; None means all."""
    import tensorflow as tf

    for path, array in fields.fields(batch, "batch"):
        is_object = isinstance(array, np.ndarray) and array.dtype.hasobject
        if is_object and not all(isinstance(item, (str, bytes)) for item in array.flat):
            raise TypeError(f"{path} holds Python objects, which TensorFlow cannot take")

    def spec(array: Any) -> Any:
        if not isinstance(array, np.ndarray):
            raise TypeError(f"A {type(array).__name__} needs its spec. {_HOW_TO_PASS}")
        count = array.ndim if open_dimensions is None else min(open_dimensions, array.ndim)
        dtype = tf.string if array.dtype.kind in "OSU" else array.dtype
        return tf.TensorSpec([None] * count + list(array.shape[count:]), dtype)

    return tf.nest.map_structure(spec, batch)


def _require_fit(batch: Any, specs: dict[str, Any], inferred: bool) -> None:
    arrays = dict(fields.fields(batch, "batch"))
    if arrays.keys() != specs.keys():
        raise ValueError(
            f"A batch has the fields {list(arrays)}, and the signature {list(specs)}. "
            + _HOW_TO_PASS
        )
    for path, array in arrays.items():
        spec = specs[path]
        if not isinstance(array, np.ndarray):
            continue
        # A signature that the user wrote may ask for a cast. An inferred one would hide a change.
        cast = inferred and array.dtype.kind not in "OSU" and spec.dtype != array.dtype
        if cast or not spec.shape.is_compatible_with(array.shape):
            raise ValueError(
                f"{path} is {array.dtype} {list(array.shape)}, which does not fit the signature's "
                f"{spec.dtype.name} {spec.shape}. {_HOW_TO_PASS}"
            )
