"""Workers that are not forks of the caller."""

import gc
import multiprocessing
import sys
import textwrap
import threading

import pytest
import torch
from torch.utils.data import TensorDataset, get_worker_info

from shmloader import DataLoader
from support.datasets import Computed
from support.processes import PRELUDE, descriptors, run, script

pytestmark = pytest.mark.parametrize("method", ["forkserver", "spawn"])


def test_lambdas_closures_and_local_classes(method):
    class Box:
        def __init__(self, value):
            self.value = value

    class Refused(Exception):
        pass

    def load(index):
        if index == 2:
            raise Refused
        return index + get_worker_info().dataset.offset

    loader = DataLoader(
        Computed(3, load),
        num_workers=1,
        collate_fn=lambda samples: Box(samples),
        worker_init_fn=lambda _: setattr(get_worker_info().dataset, "offset", 10),
        multiprocessing_context=method,
    )
    batches = iter(loader)
    boxes = next(batches), next(batches)
    assert [(type(box), box.value) for box in boxes] == [(Box, [10]), (Box, [11])]
    with pytest.raises(Refused):
        next(batches)
    loader.close()


@pytest.mark.long
def test_a_notebooks_classes(method):
    source = f"""
        import dataclasses
        @dataclasses.dataclass
        class Row:
            value: int
        class Rows(torch.utils.data.Dataset):
            __len__ = lambda self: 2
            __getitem__ = lambda self, index: Row(index)
        print(list(DataLoader(Rows(), None, num_workers=1, multiprocessing_context="{method}"))
              == [Row(0), Row(1)])
    """
    assert run([sys.executable, "-c", PRELUDE + textwrap.dedent(source)]).stdout == "True\n"


@pytest.mark.long
def test_a_scripts_names_go_by_reference(tmp_path, method):
    source = f"""
        import threading
        LOCK = threading.Lock()
        class Row:
            pass
        def load(index):
            with LOCK:
                return Row()
        if __name__ == "__main__":
            class Guarded:
                pass
            def collate(rows):
                with LOCK:
                    return rows[0], Guarded()
            loader = DataLoader(Computed(1, load), num_workers=1, collate_fn=collate,
                                multiprocessing_context="{method}")
            print([list(map(type, batch)) for batch in loader] == [[Row, Guarded]])
    """
    assert run(script(tmp_path, source)).stdout == "True\n"


class CountsPickles(Computed):
    pickled = 0

    def __getstate__(self):
        CountsPickles.pickled += 1
        return vars(self)


@pytest.mark.long
def test_the_dataset_is_serialised_once_and_the_collector_is_as_usual(method):
    before = CountsPickles.pickled
    dataset = CountsPickles(3, lambda index: [index, *gc.get_threshold()])
    loader = DataLoader(dataset, None, num_workers=3, multiprocessing_context=method)
    assert list(loader) == [[index, *gc.get_threshold()] for index in range(3)]
    assert CountsPickles.pickled == before + 1


@pytest.mark.long
def test_what_was_shared_stays_shared_and_so_do_large_tensors(method):
    context = multiprocessing.get_context(method)
    large, small = torch.zeros(100_000), torch.zeros(1).share_memory_()
    counter, lock = context.Value("i", 0), context.Lock()

    def load(index):
        with lock:
            counter.value += 1
        return large[-1].item(), small.item()

    options = {"num_workers": 2, "multiprocessing_context": method, "persistent_workers": True}
    with DataLoader(Computed(2, load), None, **options) as loader:
        assert list(loader) == [[0, 0]] * 2
        large += 1
        small += 2
        assert list(loader) == [[1, 2]] * 2
    assert counter.value == 4


@pytest.mark.long
def test_many_small_tensors_need_no_more_descriptors(method):
    def peak(count):
        gc.collect()
        tensors = [torch.tensor([index]) for index in range(count)]
        dataset = Computed(1, lambda _: (descriptors(), int(tensors[-1])))
        batches = iter(DataLoader(dataset, None, num_workers=1, multiprocessing_context=method))
        in_worker, last = next(batches)
        assert last == count - 1
        return in_worker, descriptors()

    assert peak(10) == peak(100_000)


@pytest.mark.long
def test_views_of_a_large_tensor_arrive_as_views(method):
    whole = torch.arange(200_000).view(4, -1)
    array = whole.numpy()
    dataset = TensorDataset(whole[:, 1:], whole.t()[:4])
    for _ in range(2):
        ((left, right),) = DataLoader(dataset, 4, num_workers=1, multiprocessing_context=method)
        assert torch.equal(left, whole[:, 1:])
        assert torch.equal(right, whole.t()[:4])
    assert array[-1, -1] == 199_999


class FailsToLoad:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.long
def test_start_up_errors_are_raised_in_the_caller(method):
    options = {"num_workers": 1, "multiprocessing_context": method}
    with pytest.raises(TypeError, match="could not send the dataset"):
        iter(DataLoader([threading.Lock()], **options))
    with (
        DataLoader([FailsToLoad()], **options) as loader,
        pytest.raises(ValueError, match="number"),
    ):
        list(loader)


def test_a_datasets_connection_error_is_not_taken_for_the_servers_death(method):
    class Offline(list):
        def __reduce__(self):
            raise ConnectionRefusedError("no database")

    with pytest.raises(ConnectionRefusedError, match="no database"):
        iter(DataLoader(Offline([1]), num_workers=1, multiprocessing_context=method))


@pytest.mark.long
def test_a_missing_main_guard_is_raised_in_the_caller(tmp_path, method):
    source = f'list(DataLoader(range(2), num_workers=1, multiprocessing_context="{method}"))'
    stderr = run(script(tmp_path, source), code=1).stderr
    assert "if __name__ == '__main__'" in stderr.rsplit("WorkerDiedError", 1)[1]
