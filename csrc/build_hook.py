"""Hatchling hook that compiles `shmloader._C`. Run as a script, it builds in the checkout."""

from __future__ import annotations

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCES = Path(__file__).resolve().parent
# Free-threaded Python has no stable ABI, so a build for it serves that one version.
IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
if IS_FREE_THREADED:
    IN_PACKAGE = f"shmloader/_C{sysconfig.get_config_var('EXT_SUFFIX')}"
    PYTHON_TAG = "cp{0}-cp{0}t".format(sysconfig.get_config_var("py_version_nodot"))
else:
    IN_PACKAGE = "shmloader/_C.abi3.so"
    PYTHON_TAG = "cp310-abi3"
# torch itself needs macOS 11.
MACOS = max(11, int(os.environ.get("MACOSX_DEPLOYMENT_TARGET", "11").partition(".")[0]))
FLAGS = [
    "-std=c++17",
    "-O2",
    "-fPIC",
    "-fvisibility=hidden",
    "-pthread",
    *([] if IS_FREE_THREADED else ["-DPy_LIMITED_API=0x030A0000"]),
    *([f"-mmacosx-version-min={MACOS}.0"] if sys.platform == "darwin" else []),
]
# The image kernels count on the vectoriser, and on each float operation being rounded as written.
FOLDER_FLAGS = {"image": ["-O3", "-ffp-contract=off", "-fno-trapping-math"]}


def compile_extension(output: Path) -> None:
    import numpy

    compiler = shlex.split(os.environ.get("CXX", "c++"))
    flags = ["-iquote", str(SOURCES), *shlex.split(os.environ.get("CXXFLAGS", ""))]
    for headers in (numpy.get_include(), sysconfig.get_path("include")):
        flags += ["-isystem", str(headers)]
    # The extension links to no torch: csrc/torch/c_api.cpp finds the one that is running.
    libraries = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-ldl", "-lrt"]

    def run(*arguments: str | Path, folder: str = "") -> None:
        command = [*compiler, *FLAGS, *FOLDER_FLAGS.get(folder, []), *flags, *arguments]
        try:
            subprocess.run(command, check=True)
        except FileNotFoundError:
            raise RuntimeError(
                f"Building shmloader needs a C++17 compiler, and {compiler[0]!r} was not found. "
                "Install g++ or clang++, or name yours in CXX."
            ) from None

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as threads:

        def compile_file(source: Path) -> Path:
            result = Path(scratch, f"{source.parent.name}-{source.stem}.o")
            run("-c", source, "-o", result, folder=source.parent.name)
            return result

        objects = threads.map(compile_file, sorted(SOURCES.glob("*/*.cpp")))
        run("-shared", *objects, *libraries, "-o", output)


class BuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform == "win32":
            # Not "any": this wheel has no extension, and must not install elsewhere.
            build_data["tag"] = f"py3-none-{platform_tag()}"
        elif version == "editable":
            compile_extension(SOURCES.parent / IN_PACKAGE)
        else:
            self.scratch = tempfile.TemporaryDirectory()
            output = Path(self.scratch.name, "_C.so")
            compile_extension(output)
            build_data["force_include"][str(output)] = IN_PACKAGE
            build_data.update(pure_python=False, tag=f"{PYTHON_TAG}-{platform_tag()}")


def platform_tag() -> str:
    name = sysconfig.get_platform()
    if sys.platform == "darwin":  # From macOS 11 on, installers match only a minor version of 0.
        name = f"macosx_{MACOS}_0_{platform.machine()}"
    return name.replace("-", "_").replace(".", "_")


if __name__ == "__main__":
    compile_extension(SOURCES.parent / IN_PACKAGE)
