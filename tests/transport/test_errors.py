"""An exception in a worker reaches the loop at its batch's position."""

import errno
import gc
import io
import threading
import traceback
import urllib.error

import pytest
import torch

from shmloader import DataLoader
from support.compare import iterating
from support.datasets import Computed, Sharded, identity


class NeedsArguments(Exception):
    def __init__(self, path, *, line):
        super().__init__(f"{path}:{line}")
        self.path, self.line, self.lock = path, line, threading.Lock()


class FailsToLoad:
    def __reduce__(self):
        return int, ("not a number",)


def failing_at(index, error):
    def load(at):
        if at == index:
            raise error
        return at

    return Computed(8, load)


def outcomes(loader):
    batches, seen = iter(loader), []
    while True:
        try:
            seen.append(next(batches))
        except StopIteration:
            return seen
        except Exception as error:
            seen.append(error.with_traceback(None))


def kinds(seen):
    return [type(each) if isinstance(each, Exception) else each for each in seen]


@pytest.mark.parametrize("error", [ValueError("bad"), KeyError("bad"), AssertionError("bad")])
def test_the_type_position_and_message_are_stocks(error):
    ours, stock = (
        outcomes(cls(failing_at(3, error), None, num_workers=2))
        for cls in (DataLoader, torch.utils.data.DataLoader)
    )
    assert kinds(ours) == kinds(stock) == [0, 1, 2, type(error), 4, 5, 6, 7]
    assert str(ours[3]).splitlines()[:2] == str(stock[3]).splitlines()[:2]
    assert "in load" in str(ours[3])


def test_it_keeps_its_attributes_and_names_the_index():
    error = outcomes(DataLoader(failing_at(6, NeedsArguments("a.png", line=7)), 4, num_workers=1))[
        1
    ]
    assert (type(error), error.path, error.line) == (NeedsArguments, "a.png", 7)
    assert "dataset index 6" in str(error)


@pytest.mark.parametrize(
    ("error", "attribute"),
    [
        (FileNotFoundError(errno.ENOENT, "gone", "a.png"), "filename"),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad byte"), "reason"),
        (ModuleNotFoundError("no cv2", name="cv2"), "name"),
    ],
)
def test_built_in_exceptions_keep_their_fields(error, attribute):
    got = outcomes(DataLoader(failing_at(0, error), None, num_workers=1))[0]
    assert (type(got), getattr(got, attribute)) == (type(error), getattr(error, attribute))
    assert "in DataLoader worker process 0" in "".join(traceback.format_exception(got))


def test_a_local_exception_class_keeps_its_type():
    class Local(LookupError):
        pass

    assert type(outcomes(DataLoader(failing_at(0, Local()), num_workers=1))[0]) is Local


@pytest.mark.parametrize(("make", "kind"), [(threading.Lock, TypeError), (FailsToLoad, ValueError)])
def test_a_batch_that_cannot_travel_raises_at_its_position(make, kind):
    dataset = Computed(4, lambda index: make() if index == 1 else index)
    assert kinds(outcomes(DataLoader(dataset, None, num_workers=2))) == [0, kind, 2, 3]


@pytest.mark.parametrize("in_order", [True, False])
def test_a_samplers_error_loses_no_good_batch(in_order):
    sampler = (index if index < 6 else 1 // 0 for index in range(9))
    loader = DataLoader(range(9), None, sampler=sampler, num_workers=1, in_order=in_order)
    assert kinds(outcomes(loader)) == [*range(6), ZeroDivisionError]


def test_an_index_that_cannot_travel_raises_at_its_position():
    sampler = [0, threading.Lock(), FailsToLoad(), 3]
    loader = DataLoader(Computed(4, identity), None, sampler=sampler, num_workers=2)
    assert kinds(outcomes(loader)) == [0, TypeError, ValueError, 3]


@pytest.mark.parametrize("dataset", [range(2), Sharded(4, identity)])
def test_a_failed_init_function_stays_that_error(dataset):
    loader = DataLoader(dataset, num_workers=1, worker_init_fn=lambda _: 1 // 0)
    assert set(kinds(outcomes(loader))) == {ZeroDivisionError}


def test_a_device_that_workers_cannot_use_gets_the_cure():
    error = RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    assert "on the CPU" in str(outcomes(DataLoader(failing_at(0, error), num_workers=1))[0])


@pytest.mark.parametrize("text", ["no column TIMESTAMPS", "database initialization error", "MPS"])
def test_other_errors_get_no_advice_about_devices(text):
    (error, *_) = outcomes(DataLoader(failing_at(0, RuntimeError(text)), num_workers=1))
    assert text in str(error)
    assert "CPU" not in str(error)


class ShowsItsLock(Exception):
    def __init__(self):
        self.lock = threading.Lock()

    def __str__(self):
        return f"404 while {self.lock.locked()}"


class NeverPrintable(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


@pytest.mark.parametrize(
    ("make", "kind", "text"),
    [
        (
            lambda: urllib.error.HTTPError("url", 404, "Gone", {}, io.BufferedReader(io.BytesIO())),
            urllib.error.HTTPError,
            "404",
        ),
        (
            lambda: urllib.error.HTTPError("url", 404, "Gone", {}, None),
            urllib.error.HTTPError,
            "404",
        ),
        (ShowsItsLock, RuntimeError, "404 while False"),
        (NeverPrintable, RuntimeError, "Caught NeverPrintable"),
    ],
)
def test_every_rebuilt_exception_can_be_printed(make, kind, text):
    (error, *_) = outcomes(DataLoader(failing_at(0, make()), num_workers=1))
    assert type(error) is kind
    assert text in "".join(traceback.format_exception(error))
    assert str(error) and repr(error)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batch_size", [None, 2])
def test_stop_iteration_ends_the_epoch_as_in_stock_and_is_warned_of(workers, batch_size):
    options = {"dataset": failing_at(5, StopIteration()), "batch_size": batch_size}
    with pytest.warns(RuntimeWarning, match="(?s)raised StopIteration.*dataset index 5"):
        ours = list(DataLoader(**options, num_workers=workers))
    with iterating(torch.utils.data.DataLoader(**options, num_workers=workers)) as stock:
        assert len(ours) == len(list(stock))


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"num_workers": "2"},
        {"timeout": -1},
        {"timeout": 1},
        {"timeout": "1"},
        {"prefetch_factor": 2},
        {"prefetch_factor": -1, "num_workers": 1},
        {"prefetch_factor": 0, "num_workers": 1},
        {"persistent_workers": True},
        {"batch_size": 0},
        {"sampler": [0], "shuffle": True},
        {"multiprocessing_context": "thread", "num_workers": 1},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_bad_argument_has_stocks_type_and_words(options):
    def refusal(cls):
        with pytest.raises((ValueError, TypeError, AssertionError)) as caught:
            iter(cls(range(2), **options))
        return type(caught.value), str(caught.value)

    (our_type, ours), (stocks_type, stock) = map(refusal, (DataLoader, torch.utils.data.DataLoader))
    gc.collect()  # Stock's half-made iterator raises as it goes.
    assert issubclass(our_type, stocks_type)
    assert ours.startswith(stock)
