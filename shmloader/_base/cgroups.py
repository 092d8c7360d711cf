"""Reads the limits of this process's cgroups (versions 1 and 2)."""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_UNLIMITED = 1 << 60


class MemoryLimit(NamedTuple):
    """As `native.watch_cgroups` takes it."""

    limit_bytes: int
    usage_file: bytes
    stat_file: bytes
    can_swap: bool


def _read(path: Path | str) -> str:
    """Names of groups and mounts may hold any bytes."""
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def _lines(path: Path | str) -> list[str]:
    return [line for line in _read(path).split("\n") if line]


def _number(path: Path) -> int | None:
    text = _read(path).strip()
    return int(text) if text.isdigit() and int(text) < _UNLIMITED else None


def _folders(controller: str) -> tuple[Path, ...]:
    """Our cgroup for `controller`, then its ancestors."""
    return _find_folders(controller, tuple(_lines("/proc/self/cgroup")))


@functools.lru_cache(maxsize=8)
def _find_folders(controller: str, membership: tuple[str, ...]) -> tuple[Path, ...]:
    groups = {}
    for line in membership:
        _, controllers, group = line.split(":", 2)
        groups.update(dict.fromkeys(controllers.split(","), group))
    version_1 = controller in groups
    if (group_name := groups.get(controller if version_1 else "")) is None:
        return ()
    ours = PurePosixPath(group_name)
    for line in _lines("/proc/self/mountinfo"):
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.split(" ")[0], filesystem.split(" ")[-1].split(",")
        if (kind == "cgroup" and controller in options) if version_1 else kind == "cgroup2":
            root, top = map(_unescaped, mount.split(" ")[3:5])
            below = ours.relative_to(root) if ours.is_relative_to(root) else PurePosixPath()
            return tuple(Path(top, part) for part in (below, *below.parents))
    return ()


def _unescaped(path: str) -> str:
    """mountinfo writes white space and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), path)


def memory_limits() -> list[MemoryLimit]:
    limits = []
    for folder in _folders("memory"):
        if limit := _number(folder / "memory.max"):
            usage, no_swap = "memory.current", _number(folder / "memory.swap.max") == 0
        elif limit := _number(folder / "memory.limit_in_bytes"):
            usage = "memory.usage_in_bytes"
            no_swap = _number(folder / "memory.memsw.limit_in_bytes") == limit
        else:
            continue
        files = bytes(folder / usage), bytes(folder / "memory.stat")
        limits.append(MemoryLimit(limit, *files, can_swap=not no_swap and _has_swap()))
    return limits


def _has_swap() -> bool:
    return bool(re.search(r"^SwapTotal: +[1-9]", _read("/proc/meminfo"), re.MULTILINE))


def memory_limit() -> int | None:
    return min((each.limit_bytes for each in memory_limits()), default=None)


def oom_kills() -> int:
    """How many processes the out-of-memory killer has taken from our cgroup."""
    for folder in _folders("memory")[:1]:
        for line in _lines(folder / "memory.events") or _lines(folder / "memory.oom_control"):
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0


def cpu_quota() -> float | None:
    """How many CPUs' worth of time the cgroups allow."""
    quotas = []
    for folder in _folders("cpu"):
        words = _read(folder / "cpu.max").split() or [
            _read(folder / f"cpu.cfs_{name}_us").strip() for name in ("quota", "period")
        ]
        if all(word.isdigit() for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)
