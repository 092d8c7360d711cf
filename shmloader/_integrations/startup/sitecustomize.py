"""`run` and `install(**options)` put this folder on PYTHONPATH, for child processes.

It installs the pool when torch is imported, and no earlier: a script may set variables first.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import runpy
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_FOLDER))


def _set_up(_: object) -> None:
    if importlib.util.find_spec("shmloader") is None:  # A checkout that is not installed.
        sys.path.append(os.path.dirname(_PACKAGE))
    importlib.import_module("shmloader._cli").set_up()


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    # A child in another environment has another torch, and perhaps no shmloader.
    if os.environ.get("SHMLOADER_RUN_PREFIX") == sys.prefix:
        hook = runpy.run_path(os.path.join(_PACKAGE, "_integrations", "import_hook.py"))
        hook["when_imported"]("torch", _set_up)
    # This module hides the environment's own.
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__) is None:
        sys.modules[__name__] = this
    else:
        importlib.import_module(__name__)


if __name__ == "sitecustomize":
    _start()
