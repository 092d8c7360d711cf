"""One way to handle the random generators of Python, NumPy and torch."""

from __future__ import annotations

import copy
import json
import random
from typing import Any

import numpy as np
import torch

from . import object_graph

_KINDS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
GLOBAL: tuple[Any, ...] = (random, np.random, torch.default_generator)


def is_generator(value: Any) -> bool:
    return issubclass(type(value), _KINDS) and not isinstance(value, random.SystemRandom)


def is_global(generator: Any) -> bool:
    hidden = (random.random.__self__, np.random.random.__self__)  # type: ignore[attr-defined]
    return any(generator is each for each in (*hidden, torch.default_generator))


def used_by(root: Any, path: str) -> dict[str, Any]:
    found = object_graph.reachable(root, path, through_code=True)
    return {where: value for where, value in found if is_generator(value)}


def get_state(generator: Any) -> bytes:
    """Saved loader states hold these, so they are stable, and loading one runs no code."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
    elif hasattr(generator, "getstate"):
        state = generator.getstate()
    else:
        state = generator.get_state(legacy=False)
    return json.dumps(state, default=lambda array: array.tolist()).encode()


def set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = json.loads(state)
    elif hasattr(generator, "setstate"):
        version, words, gauss = json.loads(state)
        generator.setstate((version, tuple(words), gauss))
    else:
        generator.set_state(json.loads(state))


def upcoming_bytes(generator: Any, state: bytes, count: int) -> bytes:
    """What `generator` would give from `state`. It does not advance."""
    twin = copy.deepcopy(generator)
    set_state(twin, state)
    if isinstance(twin, torch.Generator):
        return draw_bytes(twin, count)
    return bytes(twin.randbytes(count) if isinstance(twin, random.Random) else twin.bytes(count))


def draw_bytes(generator: torch.Generator, count: int) -> bytes:
    """On the CPU, each takes one step of the generator."""
    shape, device = (count,), generator.device
    drawn = torch.randint(256, shape, generator=generator, dtype=torch.uint8, device=device)
    return drawn.cpu().numpy().tobytes()
