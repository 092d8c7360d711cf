"""Hatchling hook that compiles `shmloader._C`. Run as a script, it builds in the checkout."""

from __future__ import annotations

import importlib.machinery
import os
import platform
import shlex
import site
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.version import Version

SOURCES = Path(__file__).resolve().parent
IN_PACKAGE = "shmloader/_C.abi3.so"
OLDEST_TORCH = "2.11"
FLAGS = [
    "-std=c++17",
    "-O2",
    "-fPIC",
    "-fvisibility=hidden",
    "-pthread",
    "-DPy_LIMITED_API=0x030A0000",
    "-DTORCH_TARGET_VERSION=0x020B000000000000",
]


def find_torch() -> Path | None:
    """Finds a torch with the stable headers, without importing it.

    pip's isolated build hides the target environment from `sys.path` but runs its interpreter, so
    an installed torch is still in reach and need not be downloaded again.
    """
    for folder in [*sys.path, *site.getsitepackages(), site.getusersitepackages()]:
        spec = importlib.machinery.PathFinder.find_spec("torch", [folder])
        for found in distributions(name="torch", path=[folder]):
            if spec and spec.origin and Version(found.version) >= Version(f"{OLDEST_TORCH}.dev0"):
                return Path(spec.origin).parent
    return None


def compile_extension(output: Path) -> None:
    import numpy

    torch = find_torch()
    if torch is None:
        raise RuntimeError(f"Building shmloader needs torch {OLDEST_TORCH} or later installed.")
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    flags = [*FLAGS, "-iquote", str(SOURCES), *shlex.split(os.environ.get("CXXFLAGS", ""))]
    for headers in (torch / "include", numpy.get_include(), sysconfig.get_path("include")):
        flags += ["-isystem", str(headers)]
    # No run path: `import torch` has loaded libtorch_cpu by the time that we need it.
    if sys.platform == "darwin":
        libraries = ["-undefined", "dynamic_lookup"]
    else:
        libraries = [f"-L{torch / 'lib'}", "-ltorch_cpu", "-lrt"]

    def run(*arguments: str | Path) -> None:
        try:
            subprocess.run([*compiler, *flags, *arguments], check=True)
        except FileNotFoundError:
            raise RuntimeError(
                f"Building shmloader needs a C++17 compiler, and {compiler[0]!r} was not found. "
                "Install g++ or clang++, or name yours in CXX."
            ) from None

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as threads:
        objects = {
            path: Path(scratch, f"{path.stem}.o") for path in sorted(SOURCES.glob("*/*.cpp"))
        }
        list(threads.map(lambda path: run("-c", path, "-o", objects[path]), objects))
        run("-shared", *objects.values(), *libraries, "-o", output)


class BuildHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return [] if sys.platform == "win32" or find_torch() else [f"torch>={OLDEST_TORCH}"]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform == "win32":
            # Not "any": this wheel has no extension, and must not install elsewhere.
            build_data["tag"] = f"py3-none-{platform_tag()}"
        elif version == "editable":
            compile_extension(SOURCES.parent / IN_PACKAGE)
        else:
            self.scratch = tempfile.TemporaryDirectory()
            output = Path(self.scratch.name, "_C.abi3.so")
            compile_extension(output)
            build_data["force_include"][str(output)] = IN_PACKAGE
            build_data.update(pure_python=False, tag=f"cp310-abi3-{platform_tag()}")


def platform_tag() -> str:
    name = sysconfig.get_platform().replace("universal2", platform.machine())
    return name.replace("-", "_").replace(".", "_")


if __name__ == "__main__":
    compile_extension(SOURCES.parent / IN_PACKAGE)
