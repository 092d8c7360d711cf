"""The one way in which we change another library: a named function is wrapped in one of ours."""

from __future__ import annotations

import functools
import gc
import operator
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from shmloader._base import MAY_PATCH
from shmloader._loader import when_built

from .import_hook import stop_waiting, when_imported

Wrapper = Callable[..., Any]  # It is called with the original function, and then the arguments.
_ours: list[Any] = []  # The functions that have replaced a library's.


class Patch:
    """Wrappers for a module's functions, by their paths in it. All of them are set, or none."""

    def __init__(self, module: str, wrappers: dict[str, Wrapper]) -> None:
        self._module, self._wrappers = module, wrappers
        self._is_wanted = False
        self._lacking: str | None = None
        self._replaced: list[tuple[Any, str, Any, Any]] = []  # Owner, name, original, ours.

    @property
    def is_applied(self) -> bool:
        return bool(self._replaced)

    def apply_for(self, loader_class: type) -> Patch:
        """Applies it once such a loader exists in this process."""

        def on_built(loader: Any) -> None:
            if isinstance(loader, loader_class):
                self.apply()

        when_built.append(on_built)
        return self

    def apply(self) -> None:
        """It takes effect now, or when the module is imported."""
        # A module may have lacked a function only because it was still being imported.
        if MAY_PATCH and (self._lacking or not self._is_wanted):
            self._is_wanted, self._lacking = True, None
            when_imported(self._module, self._wrap_all)

    def undo(self) -> None:
        """Where another library has wrapped ours in turn, ours stays and only passes calls on."""
        self._is_wanted = False
        stop_waiting(self._module)
        while self._replaced:
            owner, name, original, ours = self._replaced.pop()
            _ours.remove(ours)
            if vars(owner).get(name) is ours:
                _replace(owner, name, ours, original)

    def obstacle(self) -> str | None:
        """Why the module runs without the wrappers. None if it has them, or is not imported."""
        if sys.modules.get(self._module) is None:
            return None
        if not MAY_PATCH:
            return "SHMLOADER_PATCH=0 forbids the hooks that this needs. Unset it"
        if self._lacking:
            return f"this version lacks {self._module}.{self._lacking}. Upgrade it, or shmloader"
        return None

    def _wrap_all(self, module: ModuleType) -> None:
        for path in self._wrappers:
            try:
                operator.attrgetter(path)(module)
            except AttributeError:
                self._lacking = path
                return
        for path, wrapper in self._wrappers.items():
            *outer, name = path.split(".")
            owner = functools.reduce(getattr, outer, module)
            original = getattr(owner, name)
            if original not in _ours:  # It may have come here by an import.
                self._wrap(owner, name, original, wrapper)

    def _wrap(self, owner: Any, name: str, original: Any, wrapper: Wrapper) -> None:
        @functools.wraps(original)
        def ours(*args: Any, **kwargs: Any) -> Any:
            if entry in self._replaced:
                return wrapper(original, *args, **kwargs)
            return original(*args, **kwargs)

        self._replaced.append(entry := (owner, name, original, ours))
        _ours.append(ours)
        _replace(owner, name, original, ours)


def obstacle_to_any(patches: list[Patch]) -> str | None:
    return next(filter(None, (patch.obstacle() for patch in patches)), None)


def _replace(owner: Any, name: str, old: Any, new: Any) -> None:
    """A module's function is also replaced among the globals of code that imported it by name.

    Not all of those are a module's: Ray sends a training function to its workers with a copy.
    """
    setattr(owner, name, new)
    if isinstance(owner, ModuleType):
        # After `gc.freeze()`, the collector no longer lists the modules.
        modules = [vars(each) for each in sys.modules.copy().values() if type(each) is ModuleType]
        for names in [*modules, *gc.get_referrers(old)]:
            if type(names) is dict and "__builtins__" in names:
                names.update({alias: new for alias, value in names.items() if value is old})
