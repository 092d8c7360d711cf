"""Turns indices into a batch, in a worker or in the caller's process."""

from . import dataset_state, digests
from .batch_info import get_batch_info
from .hosts import CallerHost, NestedHost, WorkerHost
from .numpy_collation import numpy_collate
from .runner import BatchRunner, runs_no_user_code
from .samples import Stopped, loads_in_bulk
from .streams import StreamStart
from .thread_safety import declared_hazard

__all__ = [
    "BatchRunner",
    "CallerHost",
    "NestedHost",
    "Stopped",
    "StreamStart",
    "WorkerHost",
    "dataset_state",
    "declared_hazard",
    "digests",
    "get_batch_info",
    "loads_in_bulk",
    "numpy_collate",
    "runs_no_user_code",
]
