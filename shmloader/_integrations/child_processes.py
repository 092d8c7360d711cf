"""Carries `install()` and its options into child processes, in environment variables.

`startup/sitecustomize.py` is the other end.
"""

from __future__ import annotations

import base64
import functools
import json
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_OPTIONS = "SHMLOADER_RUN_OPTIONS"
_MOST_BYTES = 100_000  # Linux starts no program that has a variable of 128 KiB.


def variables(options: dict[str, Any]) -> dict[str, str]:
    path = [str(Path(__file__).with_name("startup"))]
    if others := os.environ.get("PYTHONPATH"):
        path += [entry for entry in others.split(os.pathsep) if entry not in path]
    text = json.dumps({name: _as_json(name, value) for name, value in options.items()})
    if len(text) > _MOST_BYTES:
        raise ValueError(
            "batch_param_fn is too large to pass on to child processes. Define it in a module."
        )
    return {"PYTHONPATH": os.pathsep.join(path), "SHMLOADER_RUN_PREFIX": sys.prefix, _OPTIONS: text}


def inherited_options() -> dict[str, Any]:
    options: dict[str, Any] = json.loads(os.environ.get(_OPTIONS, "{}"))
    if options.get("batch_param_fn"):
        options["batch_param_fn"] = _PickledFunction(options["batch_param_fn"])
    return options


def _as_json(name: str, value: Any) -> Any:
    if value is None or type(value) is bool:
        return value
    if name == "device":
        return str(value)
    if isinstance(value, _PickledFunction):
        return value.text
    if name == "batch_param_fn":
        import cloudpickle

        return base64.b64encode(cloudpickle.dumps(value)).decode()
    return bool(value) if name == "prefetch_next_epoch" else int(value)


class _PickledFunction:
    """It is opened at its first call, because its module may be the one that is importing torch."""

    def __init__(self, text: str) -> None:
        self.text = text

    @functools.cached_property
    def _function(self) -> Callable[[Any], Any]:
        function: Callable[[Any], Any] = pickle.loads(base64.b64decode(self.text))
        return function

    def __call__(self, generator: Any) -> Any:
        return self._function(generator)
