"""What we read of cores and memory agrees with what launchers and kernels mean by it."""

import os
import shlex

import pytest

from support.namespaces import after_mounting, with_empty_proc
from support.processes import run, script
from support.shims import preloading

CORES = sorted(os.sched_getaffinity(0))


@pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
@pytest.mark.parametrize(
    ("variable", "wrapper"),
    [("LOCAL_WORLD_SIZE", ""), ("SLURM_STEP_TASKS_PER_NODE", "export LOCAL_WORLD_SIZE=2;")],
)
@pytest.mark.long
def test_cores_that_a_launcher_has_divided_are_not_divided_again(tmp_path, variable, wrapper):
    rank = shlex.join(map(str, script(tmp_path, "print(shmloader._base.machine.cores())")))
    bound = shlex.join(["taskset", "-c", str(CORES[0]), "sh", "-c", f"{wrapper} {rank}; true"])
    assert float(run(["sh", "-c", f"{variable}=2 {bound}; true"]).stdout) == 1


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_ranks_of_mp_spawn_share_the_cores(tmp_path, method):
    source = f"""
        from shmloader._base import machine

        def rank(_, barrier, all_cores):
            barrier.wait()
            assert machine.cores() == all_cores / 2
            barrier.wait()

        if __name__ == "__main__":
            arguments = multiprocessing.get_context("{method}").Barrier(2), machine.cores()
            torch.multiprocessing.start_processes(rank, arguments, 2, start_method="{method}")
    """
    run(script(tmp_path, source))


@pytest.mark.long
def test_a_mount_may_have_any_name(tmp_path):
    os.mkdir(folder := bytes(tmp_path) + b"/caf\xe9 - \x1c")
    source = "print(len(list(DataLoader(range(3), num_workers='auto'))))"
    mount = f"mount -t tmpfs tmpfs {shlex.quote(os.fsdecode(folder))}"
    assert run(after_mounting(mount, script(tmp_path, source))).stdout == "3\n"


@pytest.mark.long
def test_nothing_needs_proc(tmp_path):
    source = """
        for workers in (0, 2, "auto"):
            loader = DataLoader(Computed(80, filled), 8, num_workers=workers)
            assert sum(is_filled(batch, n, 8) for n, batch in enumerate(loader)) == 10
            assert "10 batches" in str(loader.stats())
    """
    run(with_empty_proc(script(tmp_path, source)), LOCAL_WORLD_SIZE="2")


@pytest.mark.long
def test_memory_that_the_kernel_can_reclaim_is_free(tmp_path):
    source = """
        from shmloader._base import machine
        GIB, GROUP = 1 << 30, Path("/proc/a group")
        ROOMY = "MemTotal: 8388608 kB\\nMemFree: 100 kB\\nMemAvailable: 8000000 kB\\n"
        FULL = "MemTotal: 8388608 kB\\nMemFree: 200 kB\\nMemAvailable: 100 kB\\n"
        GVISOR = FULL.replace("200", "100") + "Inactive(file): 4194304 kB\\n"
        ARC = f"name type data\\nc_min 4 {GIB}\\nsize 4 {4 * GIB}\\nhdr_size 4 1\\n"

        def fits(meminfo, arcstats="", stat=None):
            files = {"meminfo": meminfo, "spl/kstat/zfs/arcstats": arcstats, "self/cgroup": ""}
            if stat is not None:
                files |= {
                    "self/cgroup": "0::/\\n",
                    "self/mountinfo": "1 2 0:3 / /proc/a\\\\040group rw - cgroup2 none rw\\n",
                    GROUP / "memory.max": str(GIB),
                    GROUP / "memory.current": str(GIB),
                    GROUP / "memory.stat": stat,
                }
            for name, text in files.items():
                Path("/proc", name).parent.mkdir(parents=True, exist_ok=True)
                Path("/proc", name).write_text(text)
            try:
                list(DataLoader(Computed(1, lambda _: torch.ones(2 << 20)), num_workers=1))
            except MemoryError:
                assert machine.spare_memory() < 0
                return False
            assert machine.spare_memory() > GIB / 2
            return True

        assert not fits(FULL)
        assert fits(FULL, ARC) and fits(GVISOR) and fits("")
        assert not fits(ROOMY, stat=f"active_anon 0\\ninactive_anon {GIB}\\n")
        assert not fits(ROOMY, stat=f"active_anon 0\\nslab_unreclaimable {GIB}\\n")
        assert not fits(ROOMY, stat=f"active_anon 0\\ntotal_active_anon {GIB}\\n")
        assert fits(ROOMY, stat=f"active_anon 4096\\nslab_reclaimable {GIB}\\n")
        assert fits(ROOMY, stat="")
    """
    run(with_empty_proc(script(tmp_path, source)))


@pytest.mark.long
def test_strict_overcommit_is_named(tmp_path):
    source = "list(DataLoader(Computed(1, lambda _: torch.ones(1 << 20)), num_workers=1))"
    shim = preloading(tmp_path, "the commit limit is reached")
    error = run(script(tmp_path, source), code=1, **shim).stderr
    assert "vm.overcommit_memory" in error
    assert "/dev/shm" not in error
