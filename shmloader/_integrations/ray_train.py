"""Keeps our pool, options and saved place where Ray Train rebuilds one of our loaders."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from shmloader._loader import DataLoader, epoch_counter, options, when_built
from shmloader._resume import Place, StatefulDataLoader

from .patching import Patch, obstacle_to_any
from .rebuilding import rebuilt, would_lose_features

_MODULE = "ray.train.torch"
# Ray leaves these out of the loader that it builds.
_DROPPED = (
    "persistent_workers",
    "prefetch_factor",
    "multiprocessing_context",
    "in_order",
    "pin_memory_device",
)


def _prepare(
    original: Callable[..., Any],
    data_loader: Any,
    add_dist_sampler: bool = True,
    move_to_device: bool = True,
    auto_transfer: bool = True,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not issubclass(type(data_loader), DataLoader):
        return original(
            data_loader, add_dist_sampler, move_to_device, auto_transfer, *args, **kwargs
        )
    # Ray's way to the device reads a batch ahead, and hides the loader's methods.
    ours = stock = original(data_loader, add_dist_sampler, False, auto_transfer, *args, **kwargs)
    if stock is not data_loader:
        for name in _DROPPED:
            object.__setattr__(stock, name, getattr(data_loader, name))  # torch locks the first.
        ours = rebuilt(data_loader, stock)
        _carry_place(data_loader, ours)
    if move_to_device and options.Options.of(ours).device is None:
        device = importlib.import_module(_MODULE).get_device()
        if device.type != "cpu":
            ours.device, ours._has_device = device, True
            ours._may_use_side_stream = auto_transfer
    return ours


def _carry_place(source: Any, ours: Any) -> None:
    epoch = epoch_counter(source).given
    if isinstance(source, StatefulDataLoader):
        Place(ours).fit_again(source)
    if epoch is not None:
        ours.set_epoch(epoch)


class _PickledAsOurs(Patch):
    """A worker that unpickles the function by Ray's name for it may get it without the hook."""

    def _wrap_all(self, module: Any) -> None:
        super()._wrap_all(module)
        if self.is_applied:
            module.prepare_data_loader.__module__ = __name__


def __getattr__(name: str) -> Any:
    if name != "prepare_data_loader":
        raise AttributeError(name)
    return importlib.import_module(_MODULE).prepare_data_loader


def _require_hook(loader: Any) -> None:
    if (obstacle := obstacle_to_any(_PATCHES)) and would_lose_features(loader):
        raise RuntimeError(
            "This process has imported Ray Train, which would drop this loader's options and "
            f"state, because {obstacle}."
        )


_PATCHES: list[Patch] = [
    _PickledAsOurs(f"{package}.torch.train_loop_utils", {"prepare_data_loader": _prepare})
    for package in ("ray.train", "ray.train.v2")
]
for _patch in _PATCHES:
    # It cannot wait for a loader: `prepare_data_loader(make_loader())` looks the function up first.
    _patch.apply_for(DataLoader).apply()
when_built.append(_require_hook)
