"""One way to handle the random generators of Python, NumPy and torch."""

from __future__ import annotations

import copy
import pickle
import random
from typing import Any

import numpy as np
import torch

from . import _attributes

_KINDS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
GLOBAL: tuple[Any, ...] = (random, np.random, torch.default_generator)


def owned_by(root: Any, path: str) -> dict[str, Any]:
    return {
        where: value
        for where, value in _attributes.reachable(root, path)
        if issubclass(type(value), _KINDS) and not isinstance(value, random.SystemRandom)
    }


def get_state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return pickle.dumps(generator.getstate())
    return pickle.dumps(generator.get_state(legacy=False))


def set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    elif hasattr(generator, "setstate"):
        generator.setstate(pickle.loads(state))
    else:
        generator.set_state(pickle.loads(state))


def upcoming_bytes(generator: Any, state: bytes, count: int) -> bytes:
    """What `generator` would give from `state`. It does not advance."""
    twin = copy.deepcopy(generator)
    set_state(twin, state)
    if isinstance(twin, torch.Generator):
        drawn = torch.randint(256, (count,), generator=twin, dtype=torch.uint8, device=twin.device)
        return drawn.cpu().numpy().tobytes()
    return bytes(twin.randbytes(count) if isinstance(twin, random.Random) else twin.bytes(count))
