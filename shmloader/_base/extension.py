"""Loads the extension and connects it to the torch that is running, or says why it cannot."""

from __future__ import annotations

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

import torch

from . import torch_private
from .patches import MAY_PATCH

AVAILABLE = sys.platform != "win32"
# How tensors pass between torch and the extension. A pre-release of 2.11 counts as older.
HANDOFF = (
    "DLPack"
    if torch.__version__ < "2.11" or os.environ.get("SHMLOADER_HANDOFF") == "dlpack"
    else "stable ABI"
)

# The dtypes that every torch takes through DLPack, with their codes there.
_DLPACK_CODES = {
    **dict.fromkeys((torch.int8, torch.int16, torch.int32, torch.int64), 0),
    **dict.fromkeys((torch.uint8, torch.uint16, torch.uint32, torch.uint64), 1),
    **dict.fromkeys((torch.float16, torch.float32, torch.float64), 2),
    torch.bfloat16: 4,
    **dict.fromkeys((torch.complex64, torch.complex128), 5),
    torch.bool: 6,
}


def _load() -> object:
    try:
        extension = importlib.import_module("shmloader._C")
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError):
            cure = (
                "It has not been built for this Python. In a checkout run `make build`, or run "
                "`pip install .` and import shmloader from another folder."
            )
        else:
            cure = (
                "It is damaged, or was built for another system or for NumPy 1 alone. Build it "
                "here: in a checkout, run "
                "`pip install --force-reinstall --no-deps --no-cache-dir .`"
            )
        raise ImportError(f"shmloader cannot load its C++ extension ({error}). {cure}") from error
    try:
        _connect(extension)
    except RuntimeError as error:
        raise ImportError(
            f"shmloader cannot work with torch {torch.__version__} by the {HANDOFF} route "
            f"({error}). Upgrade shmloader"
            + ("." if HANDOFF == "DLPack" else ", or set SHMLOADER_HANDOFF=dlpack.")
        ) from error
    return extension


def _connect(extension: Any) -> None:
    extension.bind_torch(torch_private.LIBRARY, torch.Tensor, torch.strided)
    if MAY_PATCH:
        extension.let_leases_trim_heap()
    if HANDOFF == "DLPack":
        others = [value for value in vars(torch).values() if type(value) is torch.dtype]
        dtypes = [
            (dtype, torch_private.dtype_number(dtype), dtype.itemsize, _DLPACK_CODES.get(dtype, -1))
            for dtype in dict.fromkeys([*_DLPACK_CODES, *others])
        ]
        extension.use_dlpack(torch_private.from_dlpack, torch.empty, torch.device("cpu"), dtypes)
    else:
        extension.use_stable_abi(
            lambda name: torch_private.native_callable(getattr(torch.ops.shmloader, name).default)
        )


if TYPE_CHECKING:
    from . import extension_api as native
else:
    native = _load() if AVAILABLE else None

__all__ = ["AVAILABLE", "HANDOFF", "native"]
