"""However the consumer ends, its workers end with it, soon and in silence."""

import gc
import itertools
import os
import signal
import threading
import time

import pytest
from torch.utils.data import Subset

from shmloader import DataLoader, WorkerDiedError
from support.datasets import Computed, Sharded, filled
from support.namespaces import with_shm
from support.processes import (
    baseline,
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


def kill_and_see_the_workers_go(consumer, pids):
    assert [is_running(pid) for pid in pids] == [True, True]
    consumer.kill()
    assert eventually(lambda: not any(map(is_running, pids)), seconds=2)


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_stuck_workers_go_with_a_killed_consumer(tmp_path, method):
    with started([*script(tmp_path, STUCK + "        time.sleep(600)"), method]) as consumer:
        kill_and_see_the_workers_go(consumer, list(map(int, consumer.stdout.readline().split())))


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_killed_consumer_leaves_nothing_in_dev_shm(tmp_path, method, transport):
    command = with_shm([*script(tmp_path, STUCK + "        time.sleep(600)"), method])
    with started(command) as consumer:
        pids = list(map(int, consumer.stdout.readline().split()))
        shm = os.open(f"/proc/{consumer.pid}/root/dev/shm", os.O_RDONLY)  # Keeps the mount alive.
        try:
            kill_and_see_the_workers_go(consumer, pids)
            assert os.listdir(shm) == []
        finally:
            os.close(shm)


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
@pytest.mark.long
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
@pytest.mark.long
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


@pytest.mark.long
@pytest.mark.patches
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


@pytest.mark.patches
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


@pytest.mark.long
def test_stuck_workers_get_five_seconds_together_and_are_killed_with_a_warning():
    loader = DataLoader(Computed(2, lambda _: time.sleep(600)), num_workers=2)
    stuck = [iter(loader) for _ in range(3)]
    time.sleep(0.5)
    began = time.monotonic()
    with pytest.warns(RuntimeWarning, match="killed DataLoader workers") as caught:
        loader.close()
    assert 5 <= time.monotonic() - began < 10
    pids = [pid for batches in stuck for pid in pids_of(batches)]
    assert all(str(pid) in "".join(str(each.message) for each in caught) for pid in pids)
    assert not any(map(is_running, pids))


def writing_slowly(folder, seconds):
    def load(index):
        with open(folder / str(index), "w") as file:
            time.sleep(seconds)
            file.write("whole")
        return index

    return load


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "make", [Computed, Sharded, lambda *given: Subset(Computed(*given), range(40))]
)
def test_a_break_lets_the_sample_in_hand_finish_and_starts_no_other(tmp_path, make):
    batches = iter(DataLoader(make(40, writing_slowly(tmp_path, 1.5)), 8, num_workers=2))
    assert eventually(lambda: len(list(tmp_path.iterdir())) == 2)
    del batches
    assert [path.read_text() for path in tmp_path.iterdir()] == ["whole"] * 2


def test_one_workers_death_lets_the_others_finish_their_samples(tmp_path):
    with DataLoader(Computed(2, writing_slowly(tmp_path, 1.5)), num_workers=2) as loader:
        batches = iter(loader)
        assert eventually(lambda: len(list(tmp_path.iterdir())) == 2)
        batches._workers[1].kill()
        with pytest.raises(WorkerDiedError):
            next(batches)
    assert (tmp_path / "0").read_text() == "whole"


def test_ctrl_c_raises_inside_a_stuck_sample_as_in_stock(tmp_path):
    source = """
        def load(index):
            try:
                print("stuck", flush=True)
                time.sleep(600)
            finally:
                print("released", flush=True)
        try:
            list(DataLoader(Computed(1, load), num_workers=1))
        except KeyboardInterrupt:
            pass
    """
    with started(script(tmp_path, source)) as consumer:
        assert consumer.stdout.readline() == "stuck\n"
        os.killpg(consumer.pid, signal.SIGINT)
        assert consumer.communicate(timeout=20) == ("released\n", "")


HANDLERS = {
    "saved and restored": "signal.signal(number, signal.signal(number, print))",
    "asyncio": "asyncio.run(listen(number))",
}


@pytest.mark.parametrize("meddle", HANDLERS.values(), ids=HANDLERS)
@pytest.mark.patches
def test_a_dataset_that_restores_signal_handlers_keeps_its_protection(tmp_path, meddle):
    source = f"""
        import asyncio
        async def listen(number):
            asyncio.get_running_loop().add_signal_handler(number, print)
        def load(index):
            for number in (signal.SIGINT, signal.SIGTERM) * (index < 2):
                {meddle}
            return index
        asked = []
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: asked.append(True))
        batches = iter(DataLoader(Computed(99, load), num_workers=2))
        next(batches), next(batches)
        signal_own_group(signal.SIGTERM), signal_own_group(signal.SIGINT)
        time.sleep(0.3)
        print(len(asked), len(list(batches)))
    """
    assert run(script(tmp_path, source)).stdout == "2 97\n"


@pytest.mark.parametrize("through", ["collate_fn", "dataset", "batch_param_fn"])
def test_persistent_workers_go_with_an_owner_in_a_cycle(through):
    class Owner(list):
        def __init__(self):
            super().__init__(range(8))
            parts = {"dataset": range(8), through: self if through == "dataset" else self.call}
            self.loader = DataLoader(**parts, num_workers=2, persistent_workers=True)

        def call(self, _):
            return 0

    owner = Owner()
    list(batches := iter(owner.loader))
    pids = pids_of(batches)
    del owner, batches
    gc.collect()
    assert not any(map(is_running, pids))


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.long
def test_a_handler_may_close_the_loader_at_any_line(tmp_path, persistent):
    source = f"""
        import gc
        def closing_at(goal):
            seen = 0
            def trace(frame, event, _):
                nonlocal seen
                if "shmloader" not in frame.f_globals["__name__"] or os.getpid() != pid:
                    return None
                seen += 1
                if seen == goal:
                    loader.close()
                    reached.append(goal)
                return trace
            return trace
        pid, reached, before = os.getpid(), [], descriptors()
        loader = DataLoader(range(3), None, num_workers=2, persistent_workers={persistent})
        for goal in range(1, 10**6, 23):
            sys.settrace(closing_at(goal))
            try:
                batches = iter(loader)
                assert list(batches) == [0, 1, 2]
            except RuntimeError as error:
                assert "closed" in str(error), error
                assert not psutil.Process().children()
            sys.settrace(None)
            loader.close()
            assert not psutil.Process().children() and descriptors() == before, goal
            if goal not in reached:
                break
        print(len(reached) > 20)
    """
    assert run(script(tmp_path, source)).stdout == "True\n"


ENDLESS = """
    base = DataLoader if sys.argv[1] == "ours" else torch.utils.data.DataLoader
    class Repeating:
        def __init__(self, sampler):
            self.sampler = sampler
        def __iter__(self):
            while True:
                yield from self.sampler
    class Endless(base):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            object.__setattr__(self, "batch_sampler", Repeating(self.batch_sampler))
            self.iterator = super().__iter__()
        def __iter__(self):
            return (next(self.iterator) for _ in self.batch_sampler.sampler)
        def __del__(self):
            for worker in self.iterator._workers:
                if worker.is_alive():
                    worker.terminate()
            self.iterator._shutdown_workers()
    calls = []
    def load(index):
        calls.append(index)
        time.sleep(600 * (len(calls) > 4))
        return index
    loader = Endless(Computed(4, load), num_workers=2)
    print(len([*loader, *loader]), flush=True)
"""


@pytest.mark.parametrize("name", ["ours", "stock"])
def test_exit_does_not_wait_for_a_subclass_with_one_endless_iterator(tmp_path, name):
    with started([*script(tmp_path, ENDLESS), name]) as consumer:
        assert consumer.stdout.readline() == "8\n"
        assert consumer.communicate(timeout=4.5) == ("", "")
        assert consumer.returncode == 0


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
    loader = DataLoader(Computed(1, lambda _: time.sleep(2)), num_workers=1)
    batches = iter(loader)
    (closer := threading.Timer(0.3, loader.close)).start()
    with pytest.raises(RuntimeError, match="closed"):
        next(batches)
    closer.join()


def test_a_closed_loaders_ring_goes_with_its_last_batch_though_the_iterator_is_kept():
    loader = DataLoader(Computed(1600, filled), 16, num_workers=1)
    batches = iter(loader)
    kept = list(batches)  # Too much to be copied out of the ring at close.
    loader.close()
    with_ring = baseline(descriptors)
    del kept
    assert descriptors() == with_ring - 1


@pytest.mark.long
def test_many_loaders_leave_nothing_behind(transport):
    def use():
        loader = DataLoader(Computed(12, filled), 2, num_workers=2)
        return next(iter(loader)), list(loader)

    def held():
        return descriptors(), shared_file_bytes(), threading.active_count()

    use()
    before, mapped = baseline(held), mappings()
    for _ in range(15):
        use()
    assert held() == before
    assert mappings() <= mapped + 10


def test_a_handler_may_close_a_loader_that_another_thread_iterates(tmp_path):
    source = """
        import contextlib, threading
        own, other = (DataLoader(range(4), num_workers=1) for _ in range(2))
        def iterate(loader):
            for _ in range(30):
                with contextlib.suppress(RuntimeError):
                    list(loader)
        def close(*_):
            other.close()
            signal.setitimer(signal.ITIMER_REAL, 0.001)
        (thread := threading.Thread(target=iterate, args=(other,))).start()
        signal.signal(signal.SIGALRM, close)
        close(), iterate(own)
        signal.signal(signal.SIGALRM, signal.SIG_IGN), thread.join()
        print(psutil.Process().children())
    """
    assert run(script(tmp_path, source)).stdout == "[]\n"


def test_a_native_signal_handler_survives_an_epoch(tmp_path):
    source = """
        import faulthandler
        faulthandler.register(signal.SIGINT, sys.stdout)
        list(DataLoader(range(4), num_workers=1))
        signal.raise_signal(signal.SIGINT)
    """
    assert "most recent call first" in run(script(tmp_path, source)).stdout
