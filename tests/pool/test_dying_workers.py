import ctypes
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

from shmloader import DataLoader, WorkerDiedError
from support.datasets import Computed, filled, identity, is_filled
from support.processes import baseline, descriptors, is_running, pids_of, run, script


def segfault_here():
    ctypes.string_at(0)


def exit_with_a_thread():
    threading.Thread(target=time.sleep, args=(600,)).start()
    sys.exit(4)


DEATHS = {
    "killed by signal.*SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "killed by signal.*SIGSEGV.*segfault_here": segfault_here,
    "killed by signal.*SIGABRT": os.abort,
    "exit code 3": lambda: os._exit(3),
    "exit code 0": sys.exit,
    "exit code 4.*exit_with_a_thread": exit_with_a_thread,
}


@pytest.mark.parametrize(("message", "die"), DEATHS.items(), ids=DEATHS)
def test_a_death_is_named_with_the_worker_and_its_indices(message, die):
    before = baseline(descriptors)
    with DataLoader(
        Computed(20, lambda i: die() if i == 7 else filled(i)), 2, num_workers=2
    ) as loader:
        batches, got = iter(loader), []
        with pytest.raises(WorkerDiedError, match=f"(?s){message}") as caught:
            got.extend(batches)
    pid = pids_of(batches)[1]
    assert f"DataLoader worker (pid {pid}) exited unexpectedly: worker 1" in str(caught.value)
    assert "indices [6, 7]" in str(caught.value)
    assert len(got) <= 3
    assert all(is_filled(batch, n) for n, batch in enumerate(got))
    assert not any(map(is_running, pids_of(batches)))
    assert descriptors() == before


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
@pytest.mark.parametrize("end", ["kill", "terminate"])
def test_a_death_is_raised_within_a_second_while_another_worker_is_stuck(method, end):
    loader = DataLoader(
        Computed(9, time.sleep),
        None,
        sampler=[0, 0, 600, 0],
        num_workers=2,
        multiprocessing_context=method,
    )
    batches = iter(loader)
    next(batches), next(batches)
    getattr(batches._workers[1], end)()
    began = time.monotonic()
    with pytest.raises(WorkerDiedError, match="worker 1"):
        next(batches)
    assert time.monotonic() - began < 1
    with pytest.raises(WorkerDiedError):
        next(batches)
    batches._workers[0].kill()


@pytest.mark.parametrize("die", [lambda: os.kill(os.getpid(), signal.SIGKILL), lambda: os._exit(3)])
def test_a_death_has_the_words_of_both_of_stocks_messages(die):
    def message(cls):
        with pytest.raises(RuntimeError) as caught:
            list(cls(Computed(1, lambda _: time.sleep(0.2) or die()), num_workers=1))
        chain = filter(None, (caught.value, caught.value.__cause__))
        return [re.sub(r"\d+\)", "N)", str(error)).partition(" Details")[0] for error in chain]

    ours = message(DataLoader)[0]
    stock = [text for text in message(torch.utils.data.DataLoader) if "DataLoader" in text]
    assert stock
    assert all(text in ours for text in stock)


def test_a_death_is_seen_though_a_grandchild_holds_the_descriptors():
    grandchild = multiprocessing.Value("i")

    def load(_):
        if (pid := os.fork()) == 0:
            time.sleep(600)  # Its pid must still be its own when it is killed.
            os._exit(0)
        grandchild.value = pid
        os._exit(1)

    try:
        with pytest.raises(WorkerDiedError):
            list(DataLoader(Computed(1, load), num_workers=1, timeout=20))
    finally:
        if grandchild.value:  # To os.kill, 0 is the whole group.
            os.kill(grandchild.value, signal.SIGKILL)


@pytest.mark.parametrize("delay_ms", range(0, 40, 5))
def test_a_kill_in_mid_write_delivers_no_partial_batch(delay_ms, transport):
    batches = iter(DataLoader(Computed(10**6, filled), 64, num_workers=2))
    next(batches)
    threading.Timer(delay_ms / 1000, batches._workers[0].kill).start()
    with pytest.raises(WorkerDiedError):
        for number, batch in enumerate(batches, 1):
            assert is_filled(batch, number, 64)


def test_a_death_raises_nowhere_but_in_next():
    handler = signal.getsignal(signal.SIGCHLD)
    with DataLoader(range(99), num_workers=1, persistent_workers=True) as loader:
        batches = iter(loader)
        batches._workers[0].kill()
        time.sleep(0.3)
        assert signal.getsignal(signal.SIGCHLD) is handler
        with pytest.raises(WorkerDiedError):
            next(batches)
        assert len(list(loader)) == 99


def test_a_timeout_names_the_worker_its_indices_and_its_stack(tmp_path):
    def stuck_here(index):
        while index == 3 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return index

    batches = iter(DataLoader(Computed(6, stuck_here), 2, num_workers=2, timeout=1))
    next(batches)
    pattern = r"(?s)DataLoader timed out after 1 seconds.*worker 1.*\[2, 3\].*stuck_here"
    with pytest.raises(RuntimeError, match=pattern):
        next(batches)
    (tmp_path / "go").touch()
    assert torch.cat(list(batches)).tolist() == [2, 3, 4, 5]


def test_a_datasets_subprocess_inherits_no_ignored_or_blocked_signal():
    def masks(_=None):
        return subprocess.check_output(["grep", "-E", "Sig(Ign|Blk)", "/proc/self/status"])

    before = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        assert list(DataLoader(Computed(1, masks), None, num_workers=1)) == [masks()]
    finally:
        signal.signal(signal.SIGTERM, before)


def test_a_loader_outlives_the_thread_that_started_it():
    started = []
    loader = DataLoader(Computed(50, identity), None, num_workers=2)
    (thread := threading.Thread(target=lambda: started.append(iter(loader)))).start()
    thread.join()
    time.sleep(0.3)
    assert list(started[0]) == list(range(50))


def test_a_fork_server_that_cannot_start_is_named(tmp_path):
    (tmp_path / "broken.py").write_text("raise RuntimeError('no such device')")
    source = """
        multiprocessing.set_forkserver_preload(["broken"])
        iter(DataLoader(range(2), num_workers=1, multiprocessing_context="forkserver"))
    """
    stderr = run(script(tmp_path, source), code=1, cwd=tmp_path).stderr
    assert "RuntimeError: no such device" in stderr
    assert "WorkerDiedError: The fork server exited" in stderr
