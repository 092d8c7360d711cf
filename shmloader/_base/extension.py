"""Loads the extension, or says why it cannot."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING

import torch

from . import torch_private

AVAILABLE = sys.platform != "win32"


def _load() -> object:
    try:
        extension = importlib.import_module("shmloader._C")
    except ImportError as error:
        if torch.__version__ < "2.11.0.dev0":
            cure = f"It needs torch 2.11 or later, and this is {torch.__version__}: upgrade torch."
        elif isinstance(error, ModuleNotFoundError):
            cure = (
                "It has not been built. In a checkout run `make build`, or run `pip install .` "
                "and import shmloader from another folder."
            )
        else:
            cure = (
                "It is damaged, or was built for another system. Build it here: in a checkout, "
                "run `pip install --force-reinstall --no-deps --no-cache-dir .`"
            )
        raise ImportError(f"shmloader cannot load its C++ extension ({error}). {cure}") from error
    operators = torch.ops.shmloader
    extension.bind_torch(
        torch.Tensor,
        torch.strided,
        torch_private.native_callable(operators.inspect.default),
        torch_private.native_callable(operators.make.default),
    )
    return extension


if TYPE_CHECKING:
    from . import extension_api as native
else:
    native = _load() if AVAILABLE else None

__all__ = ["AVAILABLE", "native"]
