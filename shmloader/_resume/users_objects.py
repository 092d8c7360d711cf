"""The user's own objects in a state, as one piece of text.

Opening a state must run no more code than the checkpoint's reader has allowed. So text that needs
more than tensors, arrays and containers is a `Pickled`, which `torch.load` refuses with
`weights_only=True`, as it would the objects themselves. Plain text is opened with only those.
"""

from __future__ import annotations

import base64
import io
import pickle
import types
from typing import Any

import torch

_NUMPY = ("multiarray._reconstruct", "multiarray.scalar", "numeric._frombuffer")
_PLAIN = {f"numpy.{core}.{name}" for core in ("core", "_core") for name in _NUMPY}
_PLAIN |= {"numpy.ndarray", "numpy.dtype", f"{__name__}._load_torchs"}
_PLAIN |= {f"collections.{name}" for name in ("OrderedDict", "Counter", "deque")}
_PLAIN |= {f"builtins.{name}" for name in ("range", "slice", "complex")}
_TORCHS = (torch.Tensor, torch.nn.Parameter, torch.Size, torch.dtype, torch.device)


class Pickled(str):
    """Unpickling it may run any code."""

    __slots__ = ()


def _load_torchs(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=True)


class _Pickler(pickle.Pickler):
    is_plain = True

    def reducer_override(self, value: Any) -> Any:
        if type(value) in _TORCHS:
            torch.save(value, file := io.BytesIO())
            return _load_torchs, (file.getvalue(),)
        if isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType)):
            self.is_plain &= f"{value.__module__}.{value.__qualname__}" in _PLAIN
        return NotImplemented


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _PLAIN:
            raise ValueError(
                f"This state holds a {module}.{name}, but was stored as plain text. Save it with "
                "torch.save or pickle."
            )
        return super().find_class(module, name)


def dumps(objects: list[Any]) -> str:
    pickler = _Pickler(file := io.BytesIO(), protocol=5)
    pickler.dump(objects)
    text = base64.b64encode(file.getvalue()).decode()
    return text if pickler.is_plain else Pickled(text)


def loads(text: str) -> list[Any]:
    kind = pickle.Unpickler if type(text) is Pickled else _PlainUnpickler
    objects: list[Any] = kind(io.BytesIO(base64.b64decode(text))).load()
    return objects
