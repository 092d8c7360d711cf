"""A drop-in PyTorch DataLoader whose workers hand batches over in shared-memory rings."""

__version__ = "0.4.0"

# First, because under `python -m shmloader run` importing torch imports our modules.
import torch as _torch

if _torch.__version__ < "2.6.0.dev0":
    raise ImportError(
        f"shmloader needs torch 2.6 or later, and this is {_torch.__version__}. Upgrade torch."
    )

from . import _migration
from ._check import check
from ._datasets import CachedDataset, SharedList
from ._fetch import get_batch_info, numpy_collate
from ._integrations import install, stats, to_tf_dataset, uninstall
from ._loader import DataLoader
from ._resume import StatefulDataLoader
from ._transforms import fuse
from ._transport import WorkerDiedError

__all__ = [
    "CachedDataset",
    "DataLoader",
    "SharedList",
    "StatefulDataLoader",
    "WorkerDiedError",
    "check",
    "fuse",
    "get_batch_info",
    "install",
    "numpy_collate",
    "stats",
    "to_tf_dataset",
    "uninstall",
]

_migration.keep_first_module_names()
