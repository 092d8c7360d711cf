"""What a dataset leaves to a `with`, a `finally` or a finalizer happens when it does in stock."""

import gc
import time

import pytest
import torch
from torch.utils.data import IterableDataset

from shmloader import DataLoader, StatefulDataLoader
from support.datasets import Computed
from support.processes import eventually, run, script


class Logged(IterableDataset):
    def __init__(self, path):
        self.path = path

    def __iter__(self):
        with open(self.path, "a") as log:
            log.write("begun, ")
            try:
                yield from range(10**9)
            finally:
                log.write(f"closed in a worker: {torch.utils.data.get_worker_info() is not None}\n")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 1},
        {"num_workers": 1, "batch_size": None},
        {"num_workers": 1, "batch_size": 20_000},
        {"num_workers": 1, "persistent_workers": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("ours", [DataLoader, StatefulDataLoader])
def test_a_break_closes_a_streams_generator(tmp_path, ours, options):
    def log_of(make):
        loader = make(Logged(path := tmp_path / make.__module__), **options)
        for _ in range(2):
            next(iter(loader))
        del loader
        gc.collect()
        return path.read_text().splitlines()

    expected = f"begun, closed in a worker: {bool(options)}"
    assert [line[:13] for line in log_of(torch.utils.data.DataLoader)] == [expected[:13]] * 2
    assert log_of(ours) == [expected] * 2


FINALIZED = """
    class Buffered:
        def __init__(self, path):
            self.path, self.file = path, None
        def __len__(self):
            return 8
        def __getitem__(self, index):
            self.file = self.file or open(self.path, "a")
            self.file.write("x")
            return index
        def __del__(self):
            if self.file:
                time.sleep(0.2)
                self.file.write(", finalized")

    class Awaited(Buffered):
        async def __getitem__(self, index):
            return super().__getitem__(index)

    if __name__ == "__main__":
        multiprocessing.set_forkserver_preload(["shmloader"])
        for number, (make, kind, options) in enumerate([
            (torch.utils.data.DataLoader, Buffered, {}),
            (DataLoader, Buffered, {}),
            (DataLoader, Buffered, {"max_bad_samples": 1}),
            (DataLoader, Awaited, {"fetch_concurrency": 2}),
        ]):
            options |= {"num_workers": 1, "multiprocessing_context": sys.argv[1]}
            list(make(kind(f"{number}"), **options))
            print(repr(open(f"{number}").read()))
"""


@pytest.mark.parametrize(
    "method", ["fork", "forkserver", pytest.param("spawn", marks=pytest.mark.long)]
)
def test_a_worker_finalizes_its_dataset_only_where_this_torch_does(tmp_path, method):
    stock, *ours = run([*script(tmp_path, FINALIZED), method], cwd=tmp_path).stdout.splitlines()
    assert ours == [stock] * 3


def test_closing_waits_for_a_sample_that_an_earlier_epoch_abandoned(tmp_path):
    def load(index):
        if index and not (path := tmp_path / str(index)).exists():
            with open(path, "w") as file:
                time.sleep(index**2 / 2)  # The last outlasts the whole second epoch.
                file.write("whole")
        return index

    options = {"num_workers": 1, "persistent_workers": True, "fetch_concurrency": 4}
    with DataLoader(Computed(3, load), **options) as loader:
        next(iter(loader))
        assert eventually((tmp_path / "2").exists)
        assert list(loader) == [0, 1, 2]
    assert (tmp_path / "2").read_text() == "whole"


REWRITTEN = """
    class Saving(torch.utils.data.IterableDataset):
        def __iter__(self):
            try:
                for number in range(10**9):
                    if number and ending == "death" and torch.utils.data.get_worker_info().id == 0:
                        eventually(lambda: os.path.exists("delivered"))
                        os._exit(1)
                    yield number
            finally:
                with open("state", "w") as file:
                    time.sleep(0.6)
                    file.write("new")

    def collate(samples):
        if samples == [1] and ending == "ctrl-c in collate":
            open("stuck", "w").close()
            time.sleep(100)
        return samples

    def loop(loader):
        for _ in loader:
            eventually(lambda: os.path.exists("stuck"), 10 if "collate" in ending else 0.3)
            signal_own_group(signal.SIGINT)
            time.sleep(100)

    ending = sys.argv[2]
    make = DataLoader if sys.argv[1] == "ours" else torch.utils.data.DataLoader
    loader = make(Saving(), num_workers=1 + (ending == "death"), collate_fn=collate)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        if "ctrl-c" in ending:
            loop(loader)
        batches = iter(loader)
        next(batches)
        if ending == "death":
            next(batches)
            open("delivered", "w").close()
            list(batches)
    except (KeyboardInterrupt, RuntimeError):
        pass
"""


def state_after(folder, loader, ending):
    (folder := folder / loader).mkdir()
    (folder / "state").write_text("old")
    run([*script(folder, REWRITTEN), loader, ending], cwd=folder)
    return (folder / "state").read_text()


@pytest.mark.long
@pytest.mark.parametrize(
    ("ending", "state"), [("ctrl-c", "new"), ("ctrl-c in collate", "new"), ("exit", "old")]
)
def test_a_finally_block_runs_whole_or_not_at_all_as_in_stock(tmp_path, ending, state):
    assert [state_after(tmp_path, loader, ending) for loader in ("stock", "ours")] == [state] * 2


def test_the_exit_waits_for_a_finally_block_that_has_begun(tmp_path):
    assert state_after(tmp_path, "ours", "death") == "new"


def test_closing_lets_a_loader_inside_an_abandoned_sample_finish(tmp_path):
    def load(index):
        time.sleep(0.4 * (index == 1))  # It is in hand at the break, and the next is abandoned.
        if index == 2 and not (path := tmp_path / "inner").exists():
            with open(path, "w") as file:
                inner = DataLoader(
                    Computed(20, lambda _: time.sleep(0.2) or 1), fetch_concurrency=2
                )
                file.write(str(len(list(inner))))
        return index

    options = {"num_workers": 1, "persistent_workers": True, "fetch_concurrency": 4}
    with DataLoader(Computed(3, load), **options) as loader:
        next(iter(loader))
        assert eventually((tmp_path / "inner").exists)
        assert list(loader) == [0, 1, 2]
    assert (tmp_path / "inner").read_text() == "20"


def test_a_loader_inside_a_sample_does_not_hold_up_the_exit(tmp_path):
    source = """
        def load(index):
            if index:
                for _ in DataLoader(Computed(10**6, lambda n: n), fetch_concurrency=2):
                    open("begun", "w").close()
            return index

        batches = iter(DataLoader(Computed(2, load), fetch_concurrency=2))
        next(batches)
        assert eventually(lambda: os.path.exists("begun"))
    """
    assert run(script(tmp_path, source), cwd=tmp_path, timeout=30).stderr == ""
