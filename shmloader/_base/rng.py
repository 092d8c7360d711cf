"""One way to handle the random generators of Python, NumPy and torch."""

from __future__ import annotations

import base64
import contextlib
import copy
import json
import random
import re
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from . import object_graph

_KINDS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_ADDRESS = re.compile(r" at 0x[0-9a-f]+(?=>)")
GLOBAL: tuple[Any, ...] = (random, np.random, torch.default_generator)
BY_NAME = dict(zip(("random", "numpy.random", "torch"), GLOBAL, strict=True))


def is_generator(value: Any) -> bool:
    return issubclass(type(value), _KINDS) and not isinstance(value, random.SystemRandom)


def is_global(generator: Any) -> bool:
    hidden = (random.random.__self__, np.random.random.__self__)  # type: ignore[attr-defined]
    return any(generator is each for each in (*hidden, torch.default_generator))


def used_by(root: Any, path: str) -> dict[str, Any]:
    found = object_graph.reachable(root, path, through_code=True)
    return {where: value for where, value in found if is_generator(value)}


def held_by(**roots: Any) -> dict[str, Any]:
    """The CPU generators, other than the global ones, that these objects or their code can reach.

    A whole search of a large dataset is slow, so it follows only if a bounded one finds any.
    """
    found: dict[int, tuple[str, Any]] = {}
    for name, root in roots.items():
        near = object_graph.reachable(
            root, name, through_code=True, avoid=_is_librarys_function, most_items=64
        )
        paths = {path: part for path, part in near if _is_held(part)}
        if paths:
            paths |= {name + at: part for at, part in object_graph.find_all(root, _is_held).items()}
        for path, generator in paths.items():
            found.setdefault(id(generator), (path, generator))
    return without_addresses(dict(found.values()))


def _is_librarys_function(part: Any) -> bool:
    """A library's global generator serves its own ends, such as naming cache files."""
    return type(part) is types.FunctionType and not object_graph.is_own(part)


def _is_held(part: Any) -> bool:
    if not is_generator(part) or is_global(part):
        return False
    return not isinstance(part, torch.Generator) or part.device.type == "cpu"


def without_addresses(by_path: dict[str, Any]) -> dict[str, Any]:
    """A dict's key in a path may show its address, which becomes a serial number."""
    numbers: dict[str, str] = {}

    def number(address: re.Match[str]) -> str:
        return numbers.setdefault(address[0], f" {len(numbers)}")

    return {_ADDRESS.sub(number, path): value for path, value in by_path.items()}


def seed(generator: Any, entropy: bytes) -> None:
    number = int.from_bytes(entropy[:16], "little")
    if isinstance(generator, torch.Generator):
        generator.manual_seed(number % 2**63)
    elif isinstance(generator, random.Random):
        generator.seed(number)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(number).state
    else:
        try:
            generator.seed(np.frombuffer(entropy[:16], "<u4"))
        except TypeError:  # A RandomState over another bit generator than its usual one.
            kind = getattr(np.random, capture(generator)["bit_generator"])
            generator.set_state(kind(number).state)


def capture(generator: Any) -> Any:
    """Its state in the library's own form, which is quick to get and to restore."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if hasattr(generator, "getstate"):
        return generator.getstate()
    state = generator.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":  # NumPy restores a list 15 times as fast as an array.
        state["state"]["key"] = state["state"]["key"].tolist()
    return state


def restore(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


def is_at(generator: Any, state: Any) -> bool:
    return are_equal(capture(generator), state)


def are_equal(one: Any, other: Any) -> bool:
    """Takes captured states."""
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(are_equal(one[k], other[k]) for k in one)
    if isinstance(one, (torch.Tensor, np.ndarray)):
        return np.asarray(one).tobytes() == np.asarray(other).tobytes()
    return bool(one == other)


@contextlib.contextmanager
def rewound(generators: Iterable[Any]) -> Iterator[None]:
    """After the block, the generators are as they were before it."""
    before = [(generator, capture(generator)) for generator in generators]
    try:
        yield
    finally:
        for generator, state in before:
            restore(generator, state)


def dump(generator: Any) -> str:
    """Text, because loading a checkpoint may move a tensor to another device."""
    return base64.b64encode(get_state(generator)).decode()


def load(generator: Any, text: str) -> None:
    set_state(generator, base64.b64decode(text))


def get_state(generator: Any) -> bytes:
    """Saved loader states hold these, so they are stable, and loading one runs no code."""
    return encode(capture(generator))


def encode(state: Any) -> bytes:
    """Takes a captured state."""
    if isinstance(state, torch.Tensor):
        return state.numpy().tobytes()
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
