import ctypes
import os
import signal
import threading
import time
import warnings

import pytest

from shmloader import DataLoader
from shmloader._loader import hangs
from support.datasets import Computed
from support.processes import pids_of, script, started


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(hangs, "PATIENCE_S", 0.5)


def warnings_of(loader, epochs=1):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches = [batch for _ in range(epochs) for batch in loader]
    return batches, [str(each.message) for each in caught if "has waited" in str(each.message)]


@pytest.mark.release
def test_a_lock_inherited_through_fork_is_named_after_30_seconds(tmp_path):
    source = """
        import threading
        lock = threading.Lock()
        def stuck_here(index):
            if index == 3:
                with lock:
                    pass
            return index
        with lock:
            batches = iter(DataLoader(Computed(8, stuck_here), 2, num_workers=2))
        list(batches)
    """
    with started(script(tmp_path, source)) as process:
        lines = []
        while "set timeout" not in "".join(lines):
            lines.append(process.stderr.readline())
            assert lines[-1]
        assert process.poll() is None
    text = "".join(lines)
    for words in ("30 seconds for worker 1", "[2, 3]", "in stuck_here", "for a lock", '"spawn"'):
        assert words in text
    assert "_write_stack" not in text


@pytest.mark.long
@pytest.mark.parametrize("library", [ctypes.CDLL, ctypes.PyDLL], ids=["GIL free", "GIL held"])
def test_taking_the_stack_does_not_cut_short_a_sleep_in_c(library):
    def stuck_here(_):
        return library(None).sleep(3)  # The seconds that a signal has left unslept.

    batches, (warning,) = warnings_of(DataLoader(Computed(1, stuck_here), None, num_workers=1))
    assert batches == [0]
    assert "in stuck_here" in warning


@pytest.mark.long
def test_a_dataset_that_is_always_slow_gets_one_warning():
    def stuck_here(index):
        until = time.monotonic() + 1.5
        while time.monotonic() < until:
            pass
        return index

    loader = DataLoader(Computed(2, stuck_here), None, num_workers=1)
    batches, (warning,) = warnings_of(loader, epochs=2)
    assert batches == [0, 1] * 2
    assert "in stuck_here" in warning
    assert "only slow" in warning


@pytest.mark.long
def test_a_stopped_worker_is_waited_for():
    batches = iter(DataLoader(range(100), None, num_workers=1))
    (pid,) = pids_of(batches)
    os.kill(pid, signal.SIGSTOP)
    threading.Timer(2.5, os.kill, (pid, signal.SIGCONT)).start()
    got, (warning,) = warnings_of(batches)
    assert got == list(range(100))
    assert "has been stopped" in warning


def test_a_timeout_says_how_long_a_wait_may_be():
    loader = DataLoader(Computed(1, lambda _: time.sleep(1)), None, num_workers=1, timeout=60)
    assert warnings_of(loader) == ([None], [])
