"""Forked workers read inherited files at offsets of their own."""

import fcntl
import os
import tarfile
import time
import zipfile
from fcntl import flock

import numpy as np
import pytest

from shmloader import DataLoader
from support.datasets import Computed
from support.processes import run, script

pytestmark = pytest.mark.patches
COUNT, SIZE = 60, 20_000


def record(number):
    return np.random.default_rng(number).bytes(SIZE)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "records").write_bytes(b"".join(map(record, range(COUNT))))
    return tmp_path / "records"


def load(function, count=COUNT, **options):
    return list(DataLoader(Computed(count, function), None, num_workers=3, timeout=30, **options))


def reader_of(file):
    def read(index):
        file.seek(index * SIZE)
        time.sleep(0.001)
        return file.read(SIZE)

    return read


@pytest.mark.parametrize("is_deleted", [False, True])
@pytest.mark.parametrize("buffering", [0, -1])
def test_a_plain_file(path, buffering, is_deleted):
    with open(path, "rb", buffering) as file:
        if is_deleted:
            path.unlink()
        file.read(5)
        assert load(reader_of(file)) == list(map(record, range(COUNT)))
        assert file.read(5) == record(0)[5:10]


def test_archives(tmp_path):
    arrays = {str(n): np.frombuffer(record(n), np.uint8) for n in range(COUNT)}
    np.savez(tmp_path / "all.npz", **arrays)
    with zipfile.ZipFile(tmp_path / "all.npz") as source:
        source.extractall(tmp_path / "each")
    with tarfile.open(tmp_path / "all.tar", "w") as target:
        target.add(tmp_path / "each", "each")
    with np.load(tmp_path / "all.npz") as npz, tarfile.open(tmp_path / "all.tar") as tar:
        tar.getmembers()

        def read(index):
            return npz[str(index)].tobytes(), tar.extractfile(f"each/{index}.npy").read()[-SIZE:]

        assert load(read) == [[record(n)] * 2 for n in range(COUNT)]


def test_the_offset_is_that_of_the_fork_though_the_parent_moves_on(path):
    with open(path, "rb", 0) as file:
        file.seek(SIZE)
        batches = iter(DataLoader(Computed(1, lambda _: file.read(SIZE)), None, num_workers=1))
        file.seek(0)
        assert list(batches) == [record(1)]


@pytest.mark.long
def test_a_file_that_a_fork_server_opened(path):
    (path.parent / "opened.py").write_text("FILE = open('records', 'rb', 0)")
    source = """
        def read(index):
            from opened import FILE
            FILE.seek(index)
            time.sleep(0.002)
            return FILE.tell()
        if __name__ == "__main__":
            multiprocessing.set_forkserver_preload(["opened", "shmloader"])
            options = {"num_workers": 2, "multiprocessing_context": "forkserver"}
            print(list(DataLoader(Computed(200, read), None, **options)) == list(range(200)))
    """
    assert run(script(path.parent, source), cwd=path.parent).stdout == "True\n"


def test_what_is_open_for_writing_and_pipes_stay_shared(tmp_path):
    reading, writing = os.pipe()
    os.write(writing, bytes(range(COUNT)))
    with open(tmp_path / "log", "w+b", 0) as log:
        load(lambda _: log.write(os.read(reading, 1)))
    os.close(reading), os.close(writing)
    assert sorted((tmp_path / "log").read_bytes()) == list(range(COUNT))


def test_standard_input_stays_shared(path):
    source = (
        "print(*sorted(DataLoader(Computed(4, lambda _: os.lseek(0, 1, 1)), None, num_workers=2)))"
    )
    command = ["sh", "-c", f'exec "$0" "$@" < {path}', *script(path.parent, source)]
    assert run(command).stdout == "1 2 3 4\n"


def is_locked(path):
    with open(path, "rb") as other:
        try:
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@pytest.mark.parametrize("kind", [fcntl.LOCK_SH, fcntl.LOCK_EX])
def test_a_worker_shares_the_lock_that_its_parent_holds(path, kind):
    with open(path, "rb") as file:
        fcntl.flock(file, kind)
        read = reader_of(file)

        def lock_and_read(index):
            (fcntl.flock if index % 2 else flock)(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return read(index)

        assert load(lock_and_read) == list(map(record, range(COUNT)))
        assert is_locked(path)
    assert not is_locked(path)


def test_the_parents_record_lock_survives(path):
    def can_lock(_):
        with open(path, "r+b") as other:
            try:
                fcntl.lockf(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                return False
        return True

    with open(path, "rb") as file:
        fcntl.lockf(file, fcntl.LOCK_SH)
        assert load(can_lock, 3) == [False] * 3


def test_workers_may_all_lock_a_file_that_they_inherit(path):
    with open(path, "rb") as file:
        got = load(reader_of(file), worker_init_fn=lambda _: fcntl.flock(file, fcntl.LOCK_EX))
    assert got == list(map(record, range(COUNT)))
