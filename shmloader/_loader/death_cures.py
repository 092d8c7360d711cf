"""Adds the cure to the pool's report of a worker's death."""

from __future__ import annotations

import re

# What multiprocessing's import of the main script looks like in a traceback.
_IN_MAIN_SCRIPT = re.compile(r"in _fixup_main_from_.*in <module>", re.DOTALL)
_GUARD = (
    "With spawn and forkserver, each worker imports your script, and so runs all of its top-level "
    "code again. Put the code that builds and iterates the loader under "
    "`if __name__ == '__main__':`."
)
_SIGKILL = (
    "SIGKILL most often comes from the kernel when memory runs out, and `dmesg` then says so. In "
    "that case, lower num_workers, prefetch_factor or batch_size."
)
_GROWTH = (
    "If the workers' memory grows during an epoch, shmloader.check(loader) looks for the usual "
    "causes: a cache in each worker, or a large list that belongs in a SharedList."
)
_RESTART = "To replace dead workers and go on, set max_worker_restarts on a shmloader.DataLoader."
_SKIP = "With max_bad_samples as well, a sample that crashes its worker is left out."


def explained(report: str, restarts: int, skips: bool, is_iterable: bool) -> str:
    """For a death that ends the epoch. `restarts` is how many were allowed."""
    if _IN_MAIN_SCRIPT.search(report):
        return f"{report}\n{_GUARD}"
    lines = [report]
    if "(SIGKILL)" in report:
        lines += [_GROWTH] if "out-of-memory killer" in report else [_SIGKILL, _GROWTH]
    if restarts:
        lines.append(f"All {restarts} restarts that max_worker_restarts allows were used.")
    if not is_iterable and "had not finished starting" not in report:
        lines += [_RESTART] * (not restarts)
        lines += [_SKIP] * (not skips and "Fatal Python error" in report)
    return "\n".join(lines)
