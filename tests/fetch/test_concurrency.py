"""fetch_concurrency."""

import asyncio
import contextlib
import gc
import itertools
import os
import random
import signal
import threading
import time
import traceback
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, get_worker_info

from shmloader import CachedDataset, DataLoader, StatefulDataLoader, get_batch_info
from support.compare import assert_same, seed_everything
from support.datasets import Computed, ComputedInBulk, Later, draws, identity
from support.processes import eventually, run, script, started

KINDS = {
    "threads": Computed,
    "async": Later,
    "bulk": ComputedInBulk,
    "subset of async": lambda n, f: Subset(Later(n, f), range(n)),
    "concat of async": lambda n, f: ConcatDataset([Later(n, f)]),
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
both_ways = pytest.mark.parametrize("workers", [0, 2])


def described(index):
    time.sleep(0.001 * (index % 3))
    info, worker = get_batch_info(), get_worker_info()
    return (
        index,
        info.epoch,
        info.batch_index,
        index in info.indices,
        info.param,
        worker.id if worker else -1,
    )


def with_batch_index(samples):
    return samples, get_batch_info().batch_index


def epochs(dataset, **options):
    seed_everything(0)
    shared = {
        "shuffle": True,
        "collate_fn": with_batch_index,
        "batch_param_fn": lambda rng: rng.random(),
    }
    with DataLoader(dataset, 4, **shared, **options) as loader:
        return list(itertools.islice(loader, 2)), list(loader), list(loader)


@every_kind
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 3, "persistent_workers": True}]
)
def test_order_contents_and_info_are_as_without_it(kind, options):
    want = epochs(Computed(50, described), **options)
    assert_same(epochs(kind(50, described), fetch_concurrency=5, **options), want)


def test_every_start_method(any_workers):
    for kind in (Computed, Later):
        loader = DataLoader(kind(20, identity), None, fetch_concurrency=4, **any_workers)
        assert list(loader) == list(range(20))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "kind",
    [
        Computed,
        ComputedInBulk,
        pytest.param(lambda n, f: Subset(Computed(n, f), range(n)), id="Subset"),
        pytest.param(lambda n, f: ConcatDataset([Computed(n, f)]), id="ConcatDataset"),
    ],
)
def test_exactly_n_calls_run_at_once_across_small_batches(kind, workers):
    barrier, running = threading.Barrier(6, timeout=30), []

    def load(index):
        running.append(index)
        barrier.wait()
        seen = len(running)
        barrier.wait()
        running.remove(index)
        return seen

    got = torch.cat(list(DataLoader(kind(48, load), 2, num_workers=workers, fetch_concurrency=6)))
    assert got.tolist() == [6] * 48


@pytest.mark.parametrize("workers", [0, 1])
def test_async_samples_share_one_loop_in_every_epoch_and_n_run_at_once(workers):
    class Dataset(Computed):
        running, loops = 0, frozenset()

        async def __getitem__(self, index):
            self.running, self.loops = self.running + 1, self.loops | {asyncio.get_running_loop()}
            await asyncio.sleep(0.2)
            seen, self.running = self.running, self.running - 1
            return seen, len(self.loops), threading.active_count()

    options = {"num_workers": workers, "persistent_workers": bool(workers)}
    loader = DataLoader(Dataset(200, None), 4, fetch_concurrency=100, **options)
    seen, loops, threads = (torch.cat(column) for column in zip(*loader, *loader, strict=True))
    assert (seen.max(), loops.max()) == (100, 1)
    assert threads.max() < 20


@both_ways
def test_a_slow_sample_idles_no_other_and_reading_ahead_is_bounded(tmp_path, workers):
    def load(index):
        (tmp_path / str(index)).touch()
        window = 16 * max(workers, 1)
        return index or eventually(lambda: len(list(tmp_path.iterdir())) >= window) + len(
            list(tmp_path.iterdir())
        )

    first = next(iter(DataLoader(Computed(999, load), 2, num_workers=workers, fetch_concurrency=4)))
    assert first[0] == 1 + 16 * max(workers, 1)


@every_kind
@both_ways
def test_an_error_names_its_sample_and_comes_at_its_batch(kind, workers):
    dataset = kind(12, lambda index: 1 // (index - 7) * 0 + index)
    batches = iter(DataLoader(dataset, 3, num_workers=workers, fetch_concurrency=8))
    assert torch.cat([next(batches), next(batches)]).tolist() == list(range(6))
    with pytest.raises(ZeroDivisionError) as caught:
        next(batches)
    text = str(caught.value) + "".join(getattr(caught.value, "__notes__", []))
    assert ("indices [6, 7, 8]" if kind is ComputedInBulk else "dataset index 7") in text
    assert "in <lambda>" in "".join(traceback.format_exception(caught.value))
    assert [batch.tolist() for batch in batches] == [[9, 10, 11]]


@both_ways
def test_errors_of_the_sampler_and_the_parameter_function_wait_for_their_turn(workers):
    numbers, sampler = iter([1, 0, 1, 1]), (index if index < 4 else [][0] for index in range(9))
    options = {"batch_param_fn": lambda _: 1 / next(numbers), "fetch_concurrency": 4}
    batches, seen = (
        iter(DataLoader(range(9), None, sampler=sampler, num_workers=workers, **options)),
        [],
    )
    for _ in range(6):
        try:
            seen.append(next(batches, None))
        except (ZeroDivisionError, IndexError) as error:
            seen.append(type(error))
    assert seen == [0, ZeroDivisionError, 2, 3, IndexError, None]


def slow(kind, folder):
    """Its first four samples are quick, and each other takes a second and leaves a file."""

    def load(index):
        with open(folder / str(index), "w") as file:
            time.sleep(index >= 4)
            return file.write("whole")

    class Async(Computed):
        async def __getitem__(self, index):
            return await asyncio.to_thread(load, index)

    return Async(999, None) if kind is Later else Computed(999, load)


@pytest.mark.parametrize("how", ["break", "close", "next epoch"])
@pytest.mark.parametrize("kind", [Computed, Later])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.long
@pytest.mark.pairwise
def test_stopping_lets_the_samples_in_hand_finish_and_starts_no_other(tmp_path, workers, kind, how):
    order = list(range(999))
    options = {"num_workers": workers, "persistent_workers": bool(workers) and how == "next epoch"}
    loader = DataLoader(slow(kind, tmp_path), 4, sampler=order, fetch_concurrency=3, **options)
    next(batches := iter(loader))
    assert eventually(lambda: len(list(tmp_path.iterdir())) == 7)
    if how == "close":
        loader.close()
        with pytest.raises(RuntimeError, match="closed"):
            next(batches)
    del batches, order[4:]
    if how == "next epoch":
        assert len(list(loader)) == 1
    time.sleep(1.3)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["whole"] * 7


@pytest.mark.parametrize("keeps_iterator", [False, True])
@pytest.mark.parametrize("kind", [Computed, Later])
def test_close_returns_once_the_samples_in_hand_have_finished(tmp_path, kind, keeps_iterator):
    with DataLoader(slow(kind, tmp_path), 4, fetch_concurrency=3) as loader:
        next(batches := iter(loader))
        assert eventually(lambda: len(list(tmp_path.iterdir())) == 7)
        if not keeps_iterator:
            del batches
    assert [path.read_text() for path in tmp_path.iterdir()] == ["whole"] * 7


@pytest.mark.parametrize("kind", [Computed, Later])
def test_a_sample_that_closes_the_loader_does_not_wait_for_itself(kind, monkeypatch):
    monkeypatch.setattr("shmloader._fetch.concurrency._MOST_WAITING_S", 999)
    loader = DataLoader(kind(9, lambda _: loader.close() or 7), None, fetch_concurrency=1)
    with pytest.raises(RuntimeError, match="closed"):
        list(loader)


@pytest.mark.long
def test_close_gives_up_on_a_sample_that_is_stuck():
    stuck, go = threading.Event(), threading.Event()
    dataset = Computed(9, lambda index: index and (stuck.set(), go.wait()))
    with DataLoader(dataset, None, fetch_concurrency=1) as loader:
        next(batches := iter(loader))
        assert stuck.wait(30)
    go.set()
    with pytest.raises(RuntimeError, match="closed"):
        next(batches)


@pytest.mark.long
@pytest.mark.parametrize("workers", [0, 1])
def test_ctrl_c_starts_no_more_samples_and_the_loop_can_go_on(tmp_path, workers):
    source = f"""
        begun = multiprocessing.Value("i")
        def load(index):
            with begun.get_lock():
                begun.value += 1
            if index == 1:
                os.write(1, b"ready\\n")
            time.sleep(index < 2)
            return index
        loader = DataLoader(Computed(20, load), 4, num_workers={workers}, fetch_concurrency=2)
        batches = iter(loader)
        try:
            next(batches)
        except KeyboardInterrupt:
            time.sleep(1.5)
            print(begun.value, torch.cat(list(batches)).tolist() == list(range(20)))
    """
    with started(script(tmp_path, source)) as consumer:
        assert consumer.stdout.readline() == "ready\n"
        time.sleep(0.2)
        os.killpg(consumer.pid, signal.SIGINT)
        assert consumer.communicate(timeout=60) == ("2 True\n", "")


@pytest.mark.parametrize("is_async", [False, True])
def test_a_timeout_shows_the_stuck_samples_stack(tmp_path, is_async):
    def stuck_here(index):
        while index == 5 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return index

    class Async(Computed):
        async def __getitem__(self, index):
            return await self.stuck_here(index)

        async def stuck_here(self, index):
            while index == 5 and not (tmp_path / "go").exists():
                await asyncio.sleep(0.01)
            return index

    dataset = (Async if is_async else Computed)(64, stuck_here)
    batches = iter(DataLoader(dataset, 4, num_workers=1, timeout=1, fetch_concurrency=16))
    next(batches)
    with pytest.raises(
        RuntimeError, match=r"(?s)timed out.*dataset index 5 .*in stuck_here"
    ) as caught:
        next(batches)
    assert str(caught.value).count("hread 0x") <= 2  # Not the idle ones.
    (tmp_path / "go").touch()
    assert torch.cat(list(batches)).tolist() == list(range(4, 64))


def test_a_timeout_shows_where_an_async_sample_blocks_its_loop(tmp_path):
    def blocks_here(index):
        return index and eventually((tmp_path / "go").exists, 60)

    loader = DataLoader(Later(2, blocks_here), None, num_workers=1, timeout=2, fetch_concurrency=1)
    with loader:
        batches = iter(loader)
        with pytest.raises(RuntimeError, match=r"(?s)dataset index 1 .*in blocks_here"):
            list(batches)
        (tmp_path / "go").touch()


@both_ways
def test_with_a_batch_seed_it_warns_and_the_collates_draws_stay_exact(workers):
    def load(**options):
        options.update(batch_seed=1, collate_fn=lambda rows: (rows, torch.rand(1)))
        return list(DataLoader(range(40), 4, **options))

    with pytest.warns(UserWarning, match="batch_seed cannot make their draws repeatable"):
        got = load(num_workers=workers, fetch_concurrency=4)
    assert_same(got, load(num_workers=1))


@both_ways
def test_a_resume_loses_nothing_that_was_read_ahead(workers):
    def make():
        return StatefulDataLoader(
            Later(60, identity), 3, shuffle=True, num_workers=workers, fetch_concurrency=8
        )

    batches = iter(loader := make())
    next(batches), next(batches)
    (twin := make()).load_state_dict(loader.state_dict())
    assert_same([*twin, *twin], [*batches, *loader])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("in_order", [True, False])
def test_a_dead_workers_batches_come_once(in_order):
    options = {"in_order": in_order, "max_worker_restarts": 1, "fetch_concurrency": 4}
    batches = iter(
        DataLoader(
            Computed(200, described),
            2,
            num_workers=2,
            collate_fn=lambda rows: [row[0] for row in rows],
            **options,
        )
    )
    got = next(batches)
    batches._workers[0].kill()
    assert sorted(itertools.chain(got, *batches)) == list(range(200))


def test_no_thread_outlives_the_epoch():
    loader = DataLoader(range(99), 3, fetch_concurrency=8)
    list(batches := iter(loader)), next(iter(loader))
    gc.collect()
    assert eventually(lambda: not any("shmloader-fetch" in t.name for t in threading.enumerate()))
    assert next(batches, None) is None


@both_ways
@pytest.mark.filterwarnings("ignore:coroutine.*never awaited")
def test_an_async_dataset_without_the_option_is_told_of_it(workers):
    with pytest.raises(TypeError, match="set fetch_concurrency"):
        list(DataLoader(Later(2, identity), num_workers=workers))
    gc.collect()


@every_kind
@pytest.mark.parametrize("container", [list, np.array, torch.tensor])
def test_a_sampler_may_fill_one_container_again(kind, container):
    def sampler():
        indices = container([0, 1])
        for _ in range(4):
            yield indices
            indices[0] += 2
            indices[1] += 2

    want = list(torch.utils.data.DataLoader(Computed(8, int), batch_sampler=sampler()))
    assert_same(list(DataLoader(kind(8, int), batch_sampler=sampler(), fetch_concurrency=4)), want)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_limit_holds_while_an_abandoned_epochs_calls_finish(workers):
    running = []

    def load(index):
        running.append(index)
        seen = len(running)
        time.sleep(0.05 * bool(index))
        running.remove(index)
        return seen

    options = {"num_workers": workers, "persistent_workers": bool(workers)}
    loader = DataLoader(Computed(99, load), None, fetch_concurrency=1, **options)
    assert [next(iter(loader)) for _ in range(5)] == [1] * 5


def test_a_dataset_with_a_state_cannot_be_resumed_and_says_so():
    dataset = Computed(4, identity)
    dataset.state_dict, dataset.load_state_dict = dict, identity
    with pytest.raises(ValueError, match="state_dict with fetch_concurrency"):
        iter(StatefulDataLoader(dataset, fetch_concurrency=1))


@both_ways
def test_training_may_outlast_the_main_thread(tmp_path, workers):
    source = f"""
        import threading
        def train():
            threading.main_thread().join()
            print(list(DataLoader(range(3), None, num_workers={workers}, fetch_concurrency=2)))
        threading.Thread(target=train).start()
    """
    assert run(script(tmp_path, source)).stdout == "[0, 1, 2]\n"


@pytest.mark.parametrize("kind", ["Computed", "Async"])
def test_exit_finishes_the_samples_in_hand_and_starts_no_other(tmp_path, kind):
    source = f"""
        import threading
        begun = threading.Event()
        def load(index):
            index and begun.set()
            time.sleep(0.3 * bool(index))
            print(index)
        class Async(Computed):
            async def __getitem__(self, index):
                index and begun.set()
                await asyncio.sleep(0.3 * bool(index))
                print(index)
        batches = iter(DataLoader({kind}(99, load), None, fetch_concurrency=1))
        next(batches), begun.wait()
    """
    assert run(script(tmp_path, source)).stdout == "0\n1\n"


def test_with_no_thread_to_be_had_the_batches_fail_and_no_sample_counts_as_bad():
    loader = DataLoader(range(40), 2, fetch_concurrency=1, max_bad_samples=99)
    batches, seen = iter(loader), []
    threading.stack_size(1 << 60)
    try:
        with pytest.raises(RuntimeError, match="could start no thread"):
            next(batches)
    finally:
        threading.stack_size(0)
    for _ in range(19):
        try:
            seen.append(next(batches)[0].item())
        except RuntimeError:
            seen.append(None)
    assert seen == [None, None, *range(6, 40, 2)]
    assert not loader.stats().bad_samples


@pytest.mark.parametrize("work", ["time.sleep(60)", "while True: torch.ones(600, 600).cos().sum()"])
def test_exit_does_not_wait_for_samples_that_nobody_wants(tmp_path, work):
    source = f"""
        def load(index):
            if index:
                {work}
        next(iter(DataLoader(Computed(99, load), None, fetch_concurrency=4)))
    """
    assert run(script(tmp_path, source), timeout=45).stderr == ""


@pytest.mark.parametrize(
    ("ending", "out"),
    [
        ("del dataset; eventually(lambda: ended)", "closed\n"),
        ("time.sleep(1)", "refused\n"),
        pytest.param(
            "dataset.itself = dataset; time.sleep(1); del dataset; "
            "list(DataLoader(Later(1, lambda _: gc.collect()), fetch_concurrency=1))",
            "refused\n",
            marks=pytest.mark.patches,
        ),
    ],
    ids=["dropped", "at exit", "collected on the loop"],
)
def test_an_async_datasets_finalizer_may_wait_for_its_loop(tmp_path, ending, out):
    source = f"""
        class Closes(Later):
            async def __getitem__(self, index):
                self.loop = asyncio.get_running_loop()
                return await asyncio.sleep(0.2 * bool(index), index)
            def __del__(self, asyncio=asyncio, write=os.write):
                try:
                    asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self.loop).result()
                    write(1, b"closed\\n"), ended.append(1)
                except RuntimeError:
                    write(1, b"refused\\n")
        dataset, ended = Closes(9, None), []
        gc.disable()
        next(iter(DataLoader(dataset, fetch_concurrency=4)))
        {ending}
    """
    assert run(script(tmp_path, source), timeout=45).stdout == out


def paired(seed, draw):
    def load(index):
        seed(index)
        image = draw()
        time.sleep(0.002)
        seed(index)
        return image, draw()

    return load


class RemembersItsCrop:
    def __call__(self, index):
        self.corner = random.random(), random.random()
        image = self.corner
        time.sleep(0.002)
        return image, self.corner


class RemembersInADict:
    def __init__(self):
        self.params = {}

    def __call__(self, index):
        self.params["corner"] = random.random()
        time.sleep(0.002)
        return self.params["corner"]


HELD = torch.Generator()
UNSAFE = {
    "calls seed": paired(random.seed, random.random),
    "numpy.random.seed": paired(lambda n: np.random.seed(n), np.random.rand),
    "calls manual_seed": paired(torch.manual_seed, lambda: torch.rand(1)),
    "manual_seed on": paired(lambda n: HELD.manual_seed(n), lambda: torch.rand(1, generator=HELD)),
    "calls set_state": lambda _: torch.set_rng_state(torch.get_rng_state()) or 0,
    "RemembersItsCrop.corner": RemembersItsCrop(),
    "params.corner": RemembersInADict(),
}


@both_ways
@pytest.mark.patches
@pytest.mark.parametrize("cause", UNSAFE)
def test_what_is_seen_to_be_unsafe_gives_no_batch_and_the_cure_works(cause, workers):
    options = {"num_workers": workers, "fetch_concurrency": 4, "max_bad_samples": 99}
    originals = random.seed, np.random.seed, torch.manual_seed
    with DataLoader(Computed(64, UNSAFE[cause]), 16, **options) as loader:
        batches = iter(loader)
        for _ in range(2):
            with pytest.raises(ValueError, match=f"fetch_concurrency.*{cause}.*CachedDataset"):
                next(batches)
    assert (random.seed, np.random.seed, torch.manual_seed) == originals
    seed_everything(0)
    want = list(DataLoader(Computed(64, UNSAFE[cause]), 16, num_workers=workers))
    seed_everything(0)
    assert_same(list(DataLoader(CachedDataset(range(64), 0, UNSAFE[cause]), 16, **options)), want)


@every_kind
def test_seeding_is_seen_in_every_kind_of_dataset_and_the_refused_one_is_freed(kind):
    dataset = kind(64, paired(torch.manual_seed, lambda: torch.rand(1)))
    batches, alive = iter(DataLoader(dataset, 4, fetch_concurrency=4)), weakref.ref(dataset)
    gc.disable()
    try:
        for _ in range(2):
            with pytest.raises(ValueError, match="calls manual_seed"):
                next(batches)
        del batches, dataset
        assert eventually(lambda: alive() is None)
    finally:
        gc.enable()


def test_no_sample_of_a_refused_dataset_runs_after_the_error():
    begun, ended = [], []

    def load(index):
        begun.append(index)
        assert eventually(lambda: len(begun) >= 4)
        time.sleep(0.3 * bool(index))
        torch.manual_seed(index)
        return ended.append(index) or index

    batches = iter(DataLoader(Computed(64, load), 4, fetch_concurrency=4))
    for _ in range(2):
        with pytest.raises(ValueError, match="calls manual_seed"):
            next(batches)
        assert sorted(ended) == sorted(begun) == [0, 1, 2, 3]


@both_ways
@pytest.mark.patches
def test_plain_draws_counters_and_lazy_handles_are_safe(workers):
    class Busy(Computed):
        reads, session, table = 0, None, None

        def __getitem__(self, index):
            self.reads += 1
            self.session = self.session or threading.local()
            if self.table is None:
                self.table = time.sleep(0.01) or list(range(9))
            return draws(index)

    loader = DataLoader(Busy(64, None), 4, num_workers=workers, fetch_concurrency=4)
    assert torch.cat([batch[0] for batch in loader]).tolist() == list(range(64))


@every_kind
@both_ways
def test_a_caches_transform_runs_on_one_thread_in_the_order_of_the_samples(kind, workers):
    def load(dataset, **options):
        seed_everything(0)
        cached = Subset(CachedDataset(dataset, 1 << 20, draws), range(40))
        loader = DataLoader(cached, 4, shuffle=True, num_workers=workers, **options)
        return [*loader, *loader]

    def late(index):
        return time.sleep(0.001 * (index % 3)) or index

    assert_same(load(kind(40, late), fetch_concurrency=8), load(Computed(40, late)))


@pytest.mark.parametrize("has_lock", [False, True])
def test_one_open_file_needs_a_lock(has_lock):
    def load(index):
        with guard:
            return file.seek(index), file.read(1)

    guard = threading.Lock() if has_lock else contextlib.nullcontext()
    with open(__file__, "rb") as file:
        loader = DataLoader(Computed(32, load), 8, fetch_concurrency=4)
        if has_lock:
            assert len(list(loader)) == 4
        else:
            with pytest.raises(ValueError, match="one open file"):
                next(iter(loader))
