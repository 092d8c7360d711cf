"""Turns a Python object into spans of shared memory, and back."""

from . import codec, reducers
from .arena import Arena, Descriptor
from .death import Death
from .failure import Failure, WorkerDiedError
from .protocol import (
    BATCH,
    BEGIN,
    CANCEL,
    EMPTY,
    END,
    ERROR,
    FETCH,
    INSPECT,
    PAUSE,
    PROBE,
    RESUME,
    Answer,
    Clocks,
    Job,
    Start,
    Task,
)
from .ring_store import RingStore

__all__ = [
    "BATCH",
    "BEGIN",
    "CANCEL",
    "EMPTY",
    "END",
    "ERROR",
    "FETCH",
    "INSPECT",
    "PAUSE",
    "PROBE",
    "RESUME",
    "Answer",
    "Arena",
    "Clocks",
    "Death",
    "Descriptor",
    "Failure",
    "Job",
    "RingStore",
    "Start",
    "Task",
    "WorkerDiedError",
    "codec",
    "reducers",
]
