"""The public DataLoader."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch.utils.data import Dataset, Sampler

from shmloader._base import require_int, torch_private
from shmloader._migration import upgrade_loader

from . import epoch_plan, iterator_choice, options, stats
from .epoch_plan import Planning
from .resources import resources_of

_T_co = TypeVar("_T_co", covariant=True)
_Loader = TypeVar("_Loader", bound="DataLoader[Any]")


# Callbacks of the integrations, which are called with every loader that is built.
when_built: list[Callable[[Any], None]] = []


class DataLoader(torch.utils.data.DataLoader[_T_co], Planning):
    """torch's DataLoader, with workers that hand their batches over in shared-memory rings.

    It takes every argument of `torch.utils.data.DataLoader`, and gives the same batches. It adds:

    Args:
        initial_ring_bytes: Shared memory to preallocate for each worker. By default a ring takes
            its size from the first batches. It grows as needed either way.
        batch_seed: Seeds `random`, NumPy and torch for each batch from this, the distributed
            rank, the epoch and the batch index, so that batches do not depend on the workers.
        batch_param_fn: Called with a NumPy generator once for each batch, before it is loaded.
            Dataset and collate code find its result in `get_batch_info().param`.
        max_worker_restarts: How many dead workers to replace in an epoch, redoing their batches.
        fetch_concurrency: How many samples each worker loads at once: on threads, or on an event
            loop for `async def __getitem__`.
        max_bad_samples: How many different samples may raise or be None in an epoch. They are
            left out.
        prefetch_next_epoch: Workers begin the next epoch while this one drains. It needs
            `persistent_workers=True`.
        device: Batches arrive on this device. On an accelerator they are copied ahead of the loop.
        num_workers: With "auto", the loader adds and retires workers as the loop needs them.
    """

    # Lightning rebuilds a loader from its signature and public attributes, so both are spelt out.
    def __init__(
        self,
        dataset: Dataset[_T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        initial_ring_bytes: int | None = None,
        batch_seed: int | None = None,
        batch_param_fn: Callable[[np.random.Generator], Any] | None = None,
        max_worker_restarts: int = 0,
        fetch_concurrency: int | None = None,
        max_bad_samples: int = 0,
        prefetch_next_epoch: bool = False,
        device: torch.device | str | int | None = None,
        **newer_torch_arguments: Any,
    ) -> None:
        stock: dict[str, Any] = {
            "batch_size": batch_size,
            "shuffle": shuffle,
            "sampler": sampler,
            "batch_sampler": batch_sampler,
            "num_workers": options.first_count(num_workers),
            "collate_fn": collate_fn,
            "pin_memory": pin_memory,
            "drop_last": drop_last,
            "timeout": timeout,
            "worker_init_fn": worker_init_fn,
            "multiprocessing_context": multiprocessing_context,
            "generator": generator,
            "prefetch_factor": prefetch_factor,
            "persistent_workers": persistent_workers,
            "pin_memory_device": pin_memory_device,
            "in_order": in_order,
        }
        try:
            super().__init__(dataset, **stock, **newer_torch_arguments)
        except TypeError as error:
            try:
                options.check_stock_arguments(dataset=dataset, **stock)
            except TypeError as detail:
                raise TypeError(f"{error}. {detail}") from None
            raise
        options.check_stock_arguments(dataset=dataset, **stock)
        if self.prefetch_factor == 0:
            cure = "prefetch_factor must be at least 1, not 0"
            raise options.BadOption(f"{torch_private.stocks_refusal(self)}. {cure}")
        self.initial_ring_bytes = initial_ring_bytes
        self.batch_seed = batch_seed
        self.batch_param_fn = batch_param_fn
        self.max_worker_restarts = max_worker_restarts
        self.fetch_concurrency = fetch_concurrency
        self.max_bad_samples = max_bad_samples
        self.prefetch_next_epoch = prefetch_next_epoch
        if device is not None:
            self.device, self._has_device = device, True
        elif "device" not in vars(self) and type(self).device is None:
            self.device = None
        options.warn_if_seeds_cannot_hold(options.Options.of(self))
        for observer in when_built:
            observer(self)

    def check_worker_number_rationality(self) -> None:
        if type(self.num_workers) is not options.AutomaticCount:
            super().check_worker_number_rationality()

    def __iter__(self) -> Any:
        before = resources_of(self).meter
        # A `close()` on another thread may take a persistent iterator away as it is returned.
        while (iterator := super().__iter__()) is None:
            pass
        if type(self)._get_iterator is DataLoader._get_iterator:
            return iterator
        return iterator_choice.warn_if_options_are_dropped(self, iterator, before)

    def _get_iterator(self) -> Any:
        return iterator_choice.open_iterator(self)

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch of later iterations, here and in samplers that have `set_epoch`."""
        require_int("epoch", epoch, least=0)
        self._epochs.given = int(epoch)
        for sampler in epoch_plan.sampler_chain(self):
            if callable(set_epoch := getattr(sampler, "set_epoch", None)):
                set_epoch(epoch)

    def stats(self) -> stats.Stats:
        """Where the time and memory of the current or last epoch went. Print it for a verdict."""
        return stats.stats_of(self)

    def close(self) -> None:
        """Stops the workers and frees the rings. Batches stay valid, and iterating restarts."""
        resources_of(self).close()
        self._iterator = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgrade_loader(state))
        for observer in when_built:
            observer(self)

    def __enter__(self: _Loader) -> _Loader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
