"""Reads the limits of this process's cgroups (versions 1 and 2)."""

from __future__ import annotations

import functools
from pathlib import Path, PurePosixPath

_UNLIMITED = 1 << 60


def _read(path: Path | str) -> str:
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _read(path).strip()
    return int(text) if text.isdigit() and int(text) < _UNLIMITED else None


def _folders(controller: str) -> tuple[Path, ...]:
    """Our cgroup for `controller`, then its ancestors."""
    return _find_folders(controller, _read("/proc/self/cgroup"))


@functools.lru_cache(maxsize=8)
def _find_folders(controller: str, membership: str) -> tuple[Path, ...]:
    groups = {}
    for line in membership.splitlines():
        _, controllers, group = line.split(":", 2)
        groups.update(dict.fromkeys(controllers.split(","), PurePosixPath(group)))
    version_1 = controller in groups
    ours = groups.get(controller if version_1 else "")
    for line in _read("/proc/self/mountinfo").splitlines() if ours else ():
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.split()[0], filesystem.split()[-1].split(",")
        if (kind == "cgroup" and controller in options) if version_1 else kind == "cgroup2":
            root, top = mount.split()[3:5]
            below = (
                ours.relative_to(root) if ours and ours.is_relative_to(root) else PurePosixPath()
            )
            return tuple(Path(top, part) for part in (below, *below.parents))
    return ()


def memory_limits() -> list[tuple[int, str, str]]:
    """The limit, usage file and statistics file of each cgroup that would kill rather than swap."""
    limits = []
    for folder in _folders("memory"):
        if limit := _number(folder / "memory.max"):
            usage, no_swap = "memory.current", _number(folder / "memory.swap.max") == 0
        elif limit := _number(folder / "memory.limit_in_bytes"):
            usage = "memory.usage_in_bytes"
            no_swap = _number(folder / "memory.memsw.limit_in_bytes") == limit
        else:
            continue
        if no_swap or not _has_swap():
            limits.append((limit, str(folder / usage), str(folder / "memory.stat")))
    return limits


@functools.cache
def _has_swap() -> bool:
    import psutil  # It takes as long to import as the rest of the package.

    return psutil.swap_memory().total > 0


def memory_limit() -> int | None:
    names = ("memory.max", "memory.limit_in_bytes")
    found = (_number(folder / name) for folder in _folders("memory") for name in names)
    return min(filter(None, found), default=None)


def memory_room() -> list[tuple[int, int]]:
    """For each limit: the bytes that are free or only cache files, and the limit."""
    found = []
    for folder in _folders("memory"):
        if limit := _number(folder / "memory.max") or _number(folder / "memory.limit_in_bytes"):
            used = _number(folder / "memory.current") or _number(folder / "memory.usage_in_bytes")
            counts = dict(map(str.split, _read(folder / "memory.stat").splitlines()))
            names = ("active_file", "inactive_file")
            cache = sum(int(counts.get(f"total_{name}", counts.get(name, "0"))) for name in names)
            found.append((limit - (used or 0) + cache, limit))
    return found


def oom_kills() -> int:
    """How many processes the out-of-memory killer has taken from our cgroup."""
    for folder in _folders("memory")[:1]:
        for line in (_read(folder / "memory.events") or _read(folder / "memory.oom_control")).split(
            "\n"
        ):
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
