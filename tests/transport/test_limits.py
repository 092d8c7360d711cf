"""Tight limits either do not matter, or give an exception that says what to change."""

import os
from pathlib import Path

import pytest

from support.namespaces import with_shm
from support.processes import eventually, run, script

LOAD_AND_KEEP = """
    loader = DataLoader(Computed(3200, filled), 160, num_workers=2)
    print(sum(is_filled(batch, n, 160) for n, batch in enumerate(list(loader))))
"""
# It ends at 2 GiB, so that a limit which fails to apply cannot take the machine's memory.
KEEP_UNTIL_IT_FAILS = """
    kept = []
    try:
        kept.extend(DataLoader(Computed(32_768, filled), 64, num_workers=2))
    except MemoryError as error:
        print(error)
    del kept[9:]
    assert kept and all(is_filled(batch, n, 64) for n, batch in enumerate(kept))
"""
LIMIT_ADDRESS_SPACE = """
    import resource
    torch.set_num_threads(1)
    room = psutil.Process().memory_info().vms + (500 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
"""


@pytest.mark.parametrize("options", ["size=64m", "size=1m,ro"])
@pytest.mark.long
def test_dev_shm_is_not_needed(tmp_path, options):
    assert run(with_shm(script(tmp_path, LOAD_AND_KEEP), options)).stdout == "20\n"


@pytest.mark.long
def test_the_portable_path_outlasts_a_full_dev_shm(tmp_path):
    command = with_shm(script(tmp_path, LOAD_AND_KEEP), "size=8m")
    result = run(command, SHMLOADER_TRANSPORT="posix")
    assert result.stdout == "20\n"
    assert "ring is full" in result.stderr


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.long
def test_no_temporary_folder_is_needed(tmp_path, method):
    source = f"""
        import tempfile
        tempfile.tempdir = "/proc/nowhere"
        if __name__ == "__main__":
            loader = DataLoader(Computed(8, filled), 2, num_workers=2,
                                multiprocessing_context="{method}")
            print(sum(is_filled(batch, n) for n, batch in enumerate(loader)))
    """
    assert run(script(tmp_path, source), TMPDIR="/proc/nowhere").stdout == "4\n"


@pytest.mark.parametrize("mebibytes", [1, 64])
def test_a_file_size_limit(tmp_path, mebibytes):
    limit = f"""
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, ({mebibytes} << 20,) * 2)
    """
    assert run(script(tmp_path, limit + LOAD_AND_KEEP)).stdout == "20\n"


def test_an_address_space_limit_with_room_for_the_data(tmp_path, transport):
    assert run(script(tmp_path, LIMIT_ADDRESS_SPACE + LOAD_AND_KEEP)).stdout == "20\n"


def test_running_out_of_address_space(tmp_path, transport):
    out = run(script(tmp_path, LIMIT_ADDRESS_SPACE + KEEP_UNTIL_IT_FAILS)).stdout
    assert "shmloader needed" in out
    assert "ulimit -v" in out


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.long
def test_running_out_of_descriptors_at_any_point(tmp_path, method):
    source = f"""
        import resource
        if __name__ == "__main__":
            loader = DataLoader(range(4), num_workers=2, multiprocessing_context="{method}")
            list(loader), loader.close()
            _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            for room in range(1, 21):
                resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors() + room, hard))
                try:
                    print(len(list(loader)))
                    break
                except OSError as error:
                    assert "needs 20 free descriptors" in str(error), error
                    assert "ulimit -n" in str(error)
                resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
                loader.close()
                assert not psutil.Process().children()[1:]
    """
    assert run(script(tmp_path, source)).stdout == "4\n"


def test_a_closed_stderr_does_not_become_a_ring(tmp_path):
    source = """
        os.close(2)
        noisy = lambda index: os.write(2, b"x" * 9999) and filled(index)
        loader = DataLoader(Computed(40, noisy), 2, num_workers=2)
        print(sum(is_filled(batch, n) for n, batch in enumerate(loader)))
    """
    assert run(script(tmp_path, source)).stdout == "20\n"


@pytest.fixture
def cgroup():
    """Makes a command run in a new cgroup, below ours, with 700 MiB and no swap."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    ours = {line.split(":")[1]: line.split(":", 2)[2] for line in lines}
    if "memory" in ours:
        parent, limits = f"memory{ours['memory']}", ("limit_in_bytes", "memsw.limit_in_bytes")
        values = (700 << 20, 700 << 20)
    else:
        parent, limits, values = ours[""].lstrip("/"), ("max", "swap.max"), (700 << 20, 0)
    folder = Path("/sys/fs/cgroup", parent, f"shmloader-test-{os.getpid()}")
    try:
        try:
            folder.mkdir()
            for name, value in zip(limits, values, strict=True):
                (folder / f"memory.{name}").write_text(str(value))
        except OSError:
            pytest.skip("needs the right to create a memory cgroup")
        yield lambda command: [
            "sh",
            "-c",
            f'echo $$ > {folder}/cgroup.procs && exec "$0" "$@"',
            *command,
        ]
    finally:
        if folder.exists():
            eventually(lambda: not (folder / "cgroup.procs").read_text())
            folder.rmdir()


@pytest.mark.long
def test_a_cgroups_limit_is_foreseen(tmp_path, cgroup, transport):
    out = run(cgroup(script(tmp_path, KEEP_UNTIL_IT_FAILS))).stdout
    assert "shmloader needed" in out
    assert "cgroup" in out


@pytest.mark.long
def test_the_out_of_memory_killer_is_named(tmp_path, cgroup):
    source = "list(DataLoader(Computed(1, lambda _: len(b'x' * (1 << 30))), num_workers=1))"
    assert "out-of-memory killer" in run(cgroup(script(tmp_path, source)), code=1).stderr


@pytest.mark.parametrize("sizes", ["[40] * 6", "range(30, 90, 6)"])
def test_only_a_batch_that_cannot_fit_is_a_memory_error(tmp_path, sizes):
    source = f"""
        import resource
        torch.set_num_threads(1)
        load = lambda mebibytes: np.ones(mebibytes << 20, np.uint8)
        loader = DataLoader(Computed(0, load), None, sampler={sizes}, num_workers=1)
        batches = iter(loader)  # The worker has no limit, and grows its ring generously.
        room = psutil.Process().memory_info().vms + (200 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        print([len(batch) >> 20 for batch in batches] == list({sizes}))
    """
    assert run(script(tmp_path, source)).stdout == "True\n"


def test_kept_labels_do_not_hold_the_address_space_of_dropped_images(tmp_path):
    source = """
    dataset = Computed(80, lambda index: (torch.ones(1 << 20), filled(index)))
    loader = DataLoader(dataset, num_workers=1)
    labels = [label for _, label in list(loader)]
    print(len(labels), len(bytearray(350 << 20)) >> 20)
    """
    assert run(script(tmp_path, LIMIT_ADDRESS_SPACE + source)).stdout == "80 350\n"


@pytest.mark.long
def test_a_cache_stops_short_of_a_cgroups_limit(tmp_path, cgroup):
    source = """
        cached = shmloader.CachedDataset(Computed(16_000, filled), 1 << 40)
        loader = DataLoader(cached, 16, num_workers=2)
        print(sum(is_filled(batch, n, 16) for _ in range(2) for n, batch in enumerate(loader)))
        print(0 < loader.stats().cache.hit_rate < 0.6, len(bytearray(b"x") * (80 << 20)) >> 20)
    """
    assert run(cgroup(script(tmp_path, source))).stdout == "2000\nTrue 80\n"
