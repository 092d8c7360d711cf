"""Adds the cure to the pool's report of a worker's death."""

from __future__ import annotations

from shmloader._transport import Death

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


def explained(death: Death, restarts: int, skips: bool, is_iterable: bool) -> str:
    """Returns the message for a death that ends the epoch. `restarts` is the allowed number."""
    lines = [death.report]
    if not death.had_begun and death.signal_number is None:
        return "\n".join([*lines, _GUARD])
    if death.signal_name == "SIGKILL":
        lines += [_GROWTH] if death.is_out_of_memory else [_SIGKILL, _GROWTH]
    if restarts:
        lines.append(f"All {restarts} restarts that max_worker_restarts allows were used.")
    if death.had_started and not is_iterable:
        if not restarts:
            lines.append(_RESTART)
        if death.is_crash and not skips:
            lines.append(_SKIP)
    return "\n".join(lines)
