"""The usual mistakes, made on purpose. Each error is stock's, and adds its cause and its cure."""

import ctypes
import dataclasses
import io
import multiprocessing
import os
import pathlib
import pickle
import signal

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import default_collate

from shmloader import DataLoader, WorkerDiedError, numpy_collate
from support.compare import iterating
from support.datasets import Computed, Sharded
from support.processes import run, script

ONE = torch.ones(2)


@pytest.fixture(params=[0, 1], ids=["no workers", "a worker"])
def workers(request):
    return request.param


@dataclasses.dataclass
class Pair:
    x: int


def raised(dataset, workers, cls=DataLoader, **options):
    """The error's type, its text, and that text with its notes."""
    loader = cls(dataset, 4, num_workers=workers, **options)
    with pytest.raises(Exception) as caught, iterating(loader) as batches:
        list(batches)
    error = caught.value.with_traceback(None)
    return type(error), str(error), "\n".join([str(error), *getattr(error, "__notes__", [])])


def but_at(index, odd, usual=ONE):
    return Computed(8, lambda at: odd() if at == index else usual)


def halved(save):
    save(file := io.BytesIO())
    return io.BytesIO(file.getvalue()[: file.tell() // 2])


def photo():
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64), dtype=np.uint8))


SKIP = "set max_bad_samples"
DAMAGED = "dataset index 6", "damaged", SKIP
MISTAKES = {
    "None first": (but_at(4, lambda: None), "dataset index 4 is None", SKIP),
    "None later": (but_at(6, lambda: None), "dataset index 6 is None", SKIP),
    "None among dicts": (but_at(6, lambda: None, {"x": 1}), "dataset index 6 is None", SKIP),
    "None among pairs": (but_at(6, lambda: None, (ONE, 1)), "dataset index 6 is None", SKIP),
    "no return": (Computed(8, lambda _: None), "lack a return"),
    "None in a stream": (Sharded(8, lambda i: i or None), "position 0", "in __iter__"),
    "None as a label": (
        but_at(6, lambda: {"y": None}, {"y": 1}),
        "index 6, sample['y'] is None",
        "placeholder",
    ),
    "PIL image": (Computed(8, lambda i: (photo(), i)), "sample[0] is a PIL image", "ToTensor"),
    "path": (Computed(8, lambda _: (ONE, pathlib.Path("a"))), "sample[1] is a path", "str(path)"),
    "dataclass": (Computed(8, Pair), "of the class Pair", "collate_fn"),
    "missing key": (but_at(6, lambda: {"x": 1}, {"x": 1, "y": 2}), "sample['y']", "not at dataset"),
    "array among tensors": (but_at(6, lambda: np.ones(2)), "index 6", "ndarray, not a tensor"),
    "text among numbers": (but_at(6, lambda: "n/a", 1), "index 6", "the string 'n/a'"),
    "array of text": (Computed(8, lambda _: np.array(["a"])), "dtype <U1", ".tolist()"),
    "flipped array": (Computed(8, lambda _: np.arange(3)[::-1]), "flipped", ".copy()"),
    "unequal sizes": (but_at(6, lambda: torch.ones(3)), "[3] at dataset index 6", "pad"),
    "no image": (but_at(6, lambda: Image.open(io.BytesIO(b"<html>"))), *DAMAGED),
    "half a JPEG": (
        but_at(6, lambda: Image.open(halved(lambda file: photo().save(file, "JPEG"))).load()),
        *DAMAGED,
    ),
    "half an npz": (but_at(6, lambda: np.load(halved(lambda f: np.savez(f, [1])))), *DAMAGED),
    "half a pickle": (
        but_at(6, lambda: pickle.load(halved(lambda f: pickle.dump([1], f)))),
        *DAMAGED,
    ),
    "half a tensor": (
        but_at(6, lambda: torch.load(halved(lambda f: torch.save(ONE, f)))),
        *DAMAGED,
    ),
    "missing file": (but_at(6, lambda: np.load(f"{__file__}.npy")), "index 6", SKIP),
    "wrong folder": (
        but_at(0, lambda: np.load("no-such/0.npy")),
        f"{os.path.abspath('no-such')!r} does not exist",
    ),
    "huge sample": (but_at(6, lambda: bytes(1 << 60)), "index 6", "Memory has run out"),
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_has_stocks_error_and_a_cure(mistake, workers):
    dataset, *words = mistake
    kind, text, whole = raised(dataset, workers)
    stocks_kind, stocks_text, _ = raised(dataset, 0, torch.utils.data.DataLoader)
    assert [each for each in words if each not in whole] == [], whole
    if not workers:
        assert kind is stocks_kind
        assert text.partition(" at 0x")[0] == stocks_text.partition(" at 0x")[0]
    elif "file" not in stocks_text:  # Stock cannot rebuild every class that readers raise.
        stocks_kind, stocks_text, _ = raised(dataset, workers, torch.utils.data.DataLoader)
        assert issubclass(kind, stocks_kind)
        assert stocks_text.strip().splitlines()[-1] in text


@pytest.mark.filterwarnings("ignore:A bad sample")
@pytest.mark.parametrize("name", ["None first", "None among dicts", "half a JPEG", "missing file"])
def test_the_option_that_is_named_helps(name, workers):
    loader = DataLoader(MISTAKES[name][0], 4, num_workers=workers, max_bad_samples=1)
    assert len(list(loader)) == 2


def test_numpy_collate_explains_too(workers):
    whole = raised(Computed(8, lambda _: photo()), workers, collate_fn=numpy_collate)[2]
    assert "sample is a PIL image" in whole


def test_another_collate_is_blamed_on_a_sample_only_if_its_error_agrees(workers):
    images = Computed(8, lambda _: photo())
    assert "PIL image" in raised(images, workers, collate_fn=lambda s: default_collate(s))[2]
    whole = raised(images, workers, collate_fn=lambda s: s[9])[2]
    assert "PIL image" not in whole


@pytest.mark.parametrize("error", [NameError("trnsform"), KeyError(6), ConnectionResetError()])
def test_an_error_of_unknown_cause_gets_no_cure(error, workers):
    def fail():
        raise error

    _, text, whole = raised(but_at(6, fail), workers)
    assert whole == text
    assert text.endswith("While loading dataset index 6." if workers else str(error))


def test_a_stream_is_not_told_of_an_option_that_it_cannot_have(workers):
    whole = raised(Sharded(8, lambda _: pickle.loads(b"")), workers)[2]
    assert "skip them in __iter__" in whole
    assert "max_bad_samples" not in whole


def test_files_that_are_left_open(workers, tmp_path):
    source = f"""
    import resource
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    kept = []
    try:
        dataset = Computed(200, lambda index: kept.append(open(os.devnull)) or index)
        list(DataLoader(dataset, num_workers={workers}))
    except OSError as error:
        print(error, getattr(error, "__notes__", ""))
    """
    assert "Close each file" in run(script(tmp_path, source)).stdout


def test_a_tensor_that_requires_grad():
    whole = raised(Computed(8, lambda _: torch.ones(2, requires_grad=True) * 2), 1)[2]
    assert "automatic differentiation" in whole
    assert ".detach()" in whole


def test_a_dataset_that_starts_processes():
    whole = raised(Computed(8, lambda _: multiprocessing.Process().start()), 1)[2]
    assert "Use threads" in whole


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_worker_that_is_killed_as_for_memory():
    kind, text, _ = raised(but_at(6, kill), 1)
    assert kind is WorkerDiedError
    for words in ("killed by signal: Killed", "memory", "lower num_workers", "max_worker_restarts"):
        assert words in text
    assert "max_bad_samples" not in text
    assert "max_worker_restarts" not in raised(Sharded(8, lambda _: kill()), 1)[1]


def test_a_sample_that_crashes_its_decoder():
    text = raised(but_at(6, lambda: ctypes.string_at(0)), 1)[1]
    assert "set max_worker_restarts" in text
    assert "max_bad_samples" in text
    assert "memory runs out" not in text


def test_a_script_with_no_main_guard(tmp_path):
    source = 'list(DataLoader(range(2), num_workers=1, multiprocessing_context="spawn"))'
    error = run(script(tmp_path, source), code=1).stderr.rsplit("WorkerDiedError", 1)[1]
    assert "exited unexpectedly" in error
    assert error.endswith("iterates the loader under `if __name__ == '__main__':`.\n")
    assert "max_worker_restarts" not in error
