"""Chooses a loader's iterator: ours wherever we can serve it, else stock's with a warning."""

from __future__ import annotations

import multiprocessing.process
import warnings
from typing import Any

from torch.utils.data import DataLoader

from . import _compat, _native
from ._inline import InlineIterator
from ._options import Options

_warned: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=4)


def obstacle_to(loader: DataLoader[Any]) -> str | None:
    if not _native.AVAILABLE:
        return "shmloader's worker pool does not run on Windows"
    context = loader.multiprocessing_context
    process = getattr(context, "Process", multiprocessing.Process)
    if not (isinstance(process, type) and issubclass(process, multiprocessing.process.BaseProcess)):
        return f"the multiprocessing_context {type(context).__name__} does not start processes"
    return None


def open_iterator(loader: DataLoader[Any]) -> Any:
    if loader.num_workers == 0:
        return InlineIterator(loader)
    loader.check_worker_number_rationality()
    obstacle = obstacle_to(loader)
    if obstacle is None:
        from ._iterator import PoolIterator  # It needs POSIX.

        return PoolIterator(loader)
    options = Options.of(loader)._replace(initial_ring_bytes=None)
    needs = [name for name, value in options._asdict().items() if value is not None]
    if not options.max_worker_restarts:
        needs.remove("max_worker_restarts")
    if hasattr(loader, "_shmloader_upcoming"):
        needs.append("StatefulDataLoader")
    if needs:
        raise RuntimeError(
            f"{' and '.join(needs)} cannot work with workers here, because {obstacle}. "
            "Use num_workers=0."
        )
    warn_once(f"This loader uses torch's own workers, because {obstacle}.")
    return _compat.stock_iterator(loader)
