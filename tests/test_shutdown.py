"""However the consumer ends, its workers end with it, soon and in silence."""

import gc
import itertools
import os
import signal
import threading
import time

import pytest

from shmloader import DataLoader
from support.datasets import Computed, filled
from support.processes import (
    descriptors,
    eventually,
    is_running,
    mappings,
    pids_of,
    run,
    script,
    shared_file_bytes,
    started,
)

STUCK = """
    import ctypes
    def load(index):
        if index > 1:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            ctypes.PyDLL(None).sleep(600)  # Holds the GIL.
        return filled(index)

    if __name__ == "__main__":
        loader = DataLoader(Computed(9, load), num_workers=2, multiprocessing_context=sys.argv[1])
        batches = iter(loader)
        kept = next(batches), next(batches)
        time.sleep(0.2)
        print(*pids_of(batches), flush=True)
"""


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_stuck_workers_go_with_a_killed_consumer(tmp_path, method):
    names = set(os.listdir("/dev/shm"))
    with started([*script(tmp_path, STUCK + "        time.sleep(600)"), method]) as consumer:
        pids = list(map(int, consumer.stdout.readline().split()))
        assert [is_running(pid) for pid in pids] == [True, True]
        consumer.kill()
        assert eventually(lambda: not any(map(is_running, pids)), seconds=2)
    assert set(os.listdir("/dev/shm")) <= names


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_exit_with_a_live_iterator_and_stuck_workers_is_quick_and_silent(tmp_path, method):
    with started([*script(tmp_path, STUCK), method]) as consumer:
        pids = list(map(int, consumer.stdout.readline().split()))
        assert eventually(lambda: not any(map(is_running, pids)), seconds=2)
        assert consumer.communicate(timeout=20) == ("", "")
        assert consumer.returncode == 0


@pytest.mark.parametrize(
    ("method", "persistent", "sleep_s"),
    [*itertools.product(["fork"], [False, True], [0, 0.05]), ("forkserver", False, 0.05)],
)
def test_ctrl_c_gives_one_interrupt_and_a_usable_loader(tmp_path, method, persistent, sleep_s):
    source = f"""
        def load(slow, index):
            time.sleep({sleep_s} * slow.item())
            return filled(index)
        if __name__ == "__main__":
            multiprocessing.set_forkserver_preload(["shmloader"])
            slow = torch.ones(1).share_memory_()
            loader = DataLoader(
                Computed(2000, lambda index: load(slow, index)), 2, num_workers=2,
                persistent_workers={persistent}, multiprocessing_context="{method}",
            )
            for _ in range(5):
                slow.fill_(1)
                try:
                    batches = iter(loader)
                    print("ready", flush=True)
                    while True:
                        for batch in batches:
                            pass
                        batches = iter(loader)
                except KeyboardInterrupt:
                    slow.zero_()
                    print(sum(is_filled(batch, n) for n, batch in enumerate(loader)), flush=True)
    """
    with started(script(tmp_path, source)) as consumer:
        for attempt in range(5):
            assert consumer.stdout.readline() == "ready\n"
            time.sleep(0.003 * attempt)
            os.killpg(consumer.pid, signal.SIGINT)
            assert consumer.stdout.readline() == "1000\n"
        assert consumer.communicate(timeout=20) == ("", "")


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_trainer_that_handles_sigterm_can_finish_its_step(tmp_path, method):
    source = f"""
        if __name__ == "__main__":
            loader = DataLoader(range(999), num_workers=2, multiprocessing_context="{method}")
            batches = iter(loader)
            asked = []
            signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
            print("ready", flush=True)
            while not asked:
                time.sleep(0.01)
            time.sleep(0.3)
            print(len([next(batches) for _ in range(50)]))
            batches._workers[0].terminate()
            print(eventually(lambda: not is_running(pids_of(batches)[0])))
    """
    with started(script(tmp_path, source)) as consumer:
        assert consumer.stdout.readline() == "ready\n"
        os.killpg(consumer.pid, signal.SIGTERM)
        assert consumer.communicate(timeout=60) == ("50\nTrue\n", "")


def test_an_interrupt_as_workers_start_or_stop_leaks_nothing(tmp_path):
    source = """
        import gc, random, threading
        loader = DataLoader(Computed(4, filled), num_workers=2)
        list(loader), loader.close()
        before, choose = descriptors(), random.Random(0)
        for _ in range(80):
            delay = choose.uniform(0.001, 0.04)
            timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
            batches = None
            try:
                timer.start()
                list(batches := iter(loader))
                time.sleep(5)
            except KeyboardInterrupt:
                pass
            loader.close()
        print(descriptors() - before, psutil.Process().children())
    """
    assert run(script(tmp_path, source)).stdout == "0 []\n"


def test_workers_forked_from_a_foreign_thread_exit_cleanly(tmp_path):
    source = """
        import _thread, queue, threading
        def load():
            threading.current_thread()  # As logging does.
            batches = iter(DataLoader(Computed(1, lambda i: print("read") or i), num_workers=1))
            list(batches)
            codes.put(batches._workers[0].exitcode)
        codes = queue.Queue()
        _thread.start_new_thread(load, ())
        print(codes.get())
    """
    assert run(script(tmp_path, source), PYTHONUNBUFFERED="").stdout == "read\n0\n"


def test_closing_several_stuck_iterators_takes_under_two_seconds():
    loader = DataLoader(Computed(1, lambda _: time.sleep(600)), num_workers=1)
    stuck = [iter(loader) for _ in range(3)]
    time.sleep(0.2)
    began = time.monotonic()
    loader.close()
    assert time.monotonic() - began < 2
    assert not any(is_running(*pids_of(batches)) for batches in stuck)


def test_dropping_the_iterator_stops_workers_without_the_collector():
    gc.disable()
    try:
        batches = iter(DataLoader(Computed(9, lambda i: filled(1 // i)), num_workers=2))
        with pytest.raises(ZeroDivisionError):
            next(batches)
        kept, pids = next(batches), pids_of(batches)
        del batches
        assert not any(map(is_running, pids))
        assert kept.eq(1).all()
    finally:
        gc.enable()


def test_close_from_another_thread_ends_a_waiting_next():
    loader = DataLoader(Computed(1, lambda _: time.sleep(600)), num_workers=1)
    batches = iter(loader)
    (closer := threading.Timer(0.3, loader.close)).start()
    with pytest.raises(RuntimeError, match="closed"):
        next(batches)
    closer.join()


def test_many_loaders_leave_nothing_behind(transport):
    def use():
        loader = DataLoader(Computed(12, filled), 2, num_workers=2)
        return next(iter(loader)), list(loader)

    use()
    before, mapped = (descriptors(), shared_file_bytes(), threading.active_count()), mappings()
    for _ in range(15):
        use()
    assert (descriptors(), shared_file_bytes(), threading.active_count()) == before
    assert mappings() <= mapped + 10
