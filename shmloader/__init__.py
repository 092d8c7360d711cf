"""A drop-in PyTorch DataLoader whose workers hand batches over in shared-memory rings."""

# First, because under `python -m shmloader run` importing torch imports our modules.
import torch as _torch  # noqa: F401

from ._batch_info import get_batch_info
from ._check import check
from ._errors import WorkerDiedError
from ._install import install, uninstall
from ._loader import DataLoader
from ._numpy_collate import numpy_collate
from ._shared_list import SharedList
from ._stateful import StatefulDataLoader
from ._tensorflow import to_tf_dataset

__all__ = [
    "DataLoader",
    "SharedList",
    "StatefulDataLoader",
    "WorkerDiedError",
    "check",
    "get_batch_info",
    "install",
    "numpy_collate",
    "to_tf_dataset",
    "uninstall",
]
