"""Strict comparison of batches and of random streams."""

import contextlib
import dataclasses
import random
from collections.abc import Mapping

import numpy as np
import torch


def assert_same(got, want, path="batch"):
    assert type(got) is type(want), path
    if isinstance(want, torch.Tensor):
        _assert_same_tensor(got, want, path)
    elif isinstance(want, np.ndarray):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), path
        if want.dtype.hasobject or want.dtype.kind == "T":
            assert_same(got.tolist(), want.tolist(), path)
        else:
            assert got.tobytes() == want.tobytes(), path
    elif isinstance(want, Mapping):
        assert list(got) == list(want), path
        for key in want:
            assert_same(got[key], want[key], f"{path}[{key!r}]")
    elif isinstance(want, (list, tuple)):
        assert len(got) == len(want), path
        for position, pair in enumerate(zip(got, want, strict=True)):
            assert_same(*pair, f"{path}[{position}]")
    elif dataclasses.is_dataclass(want):
        assert_same(vars(got), vars(want), path)
    else:
        assert got == want, path


def _assert_same_tensor(got, want, path):
    for name in ("dtype", "layout", "device", "requires_grad", "is_nested"):
        assert getattr(got, name) == getattr(want, name), f"{path}.{name}"
    if want.is_nested:
        assert_same(got.unbind(), want.unbind(), path)
    else:
        assert got.shape == want.shape, path
        assert want.is_meta or _raw(got) == _raw(want), path


def _raw(tensor):
    tensor = tensor.detach().as_subclass(torch.Tensor) if tensor.layout is torch.strided else tensor
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    flat = tensor.cpu().resolve_conj().resolve_neg().reshape(-1)
    if flat.numel() == 1:
        flat = flat.as_strided((1,), (1,))
    return flat.contiguous().view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def random_streams():
    _, key, *rest = np.random.get_state()
    return random.getstate(), key.tobytes(), *rest, torch.get_rng_state().numpy().tobytes()


@contextlib.contextmanager
def iterating(loader):
    """After an error, stock's workers are left to the collector, which waits 5 s for each."""
    iterator = iter(loader)
    try:
        yield iterator
    finally:
        getattr(iterator, "_shutdown_workers", tuple)()
