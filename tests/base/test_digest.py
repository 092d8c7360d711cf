import dataclasses
import enum
import functools
import multiprocessing
import random
import threading
from random import random as uniform

import numpy as np
import pytest
import torch

from shmloader._base import Incomparable, digest
from support import training
from support.processes import run, script

SETTINGS = {"scale": 1}


class Kind(enum.Enum):
    A = 1


@dataclasses.dataclass(slots=True)
class Row:
    kind: Kind


@functools.cache
def scale():
    return SETTINGS["scale"] * training.WIDTH * uniform()


@functools.lru_cache(maxsize=1)
def options():
    return {}


class Everything:
    level = 0

    def __init__(self):
        self.steps = [Row(Kind.A) for _ in range(1000)]
        self.labels = np.zeros(3_000_000, np.int32)
        self.view = torch.from_numpy(self.labels)[1::2]
        self.value, self.lock = multiprocessing.Value("i"), threading.Lock()
        self.generator, self.itself = torch.Generator(), self

    @property
    def factor(self):
        return options()

    @functools.cache  # noqa: B019
    def __getitem__(self, index):
        return scale()


CHANGES = {
    "an item": lambda data, patch: setattr(data.steps[717], "kind", None),
    "an array": lambda data, patch: data.labels.put(2_999_998, 1),
    "a shared value": lambda data, patch: setattr(data.value, "value", 1),
    "a generator": lambda data, patch: torch.rand(1, generator=data.generator),
    "the class": lambda data, patch: patch.setattr(Everything, "level", 1),
    "a cached result": lambda data, patch: options().update(scale=uniform()),
    "a global": lambda data, patch: patch.setitem(SETTINGS, "scale", 2),
    "another module": lambda data, patch: patch.setattr(training, "WIDTH", 1),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_any_change_shows(change, monkeypatch):
    before = digest(data := Everything())
    random.random()
    assert digest(data) == digest(Everything()) == before
    change(data, monkeypatch)
    assert digest(data) != before


def test_views_count_by_their_values():
    grid = torch.arange(12.0).view(3, 4)
    assert digest(grid.t()) == digest(grid.t().contiguous()) != digest(grid.view(4, 3))
    assert grid.resize_(99).numel() == 99


def test_a_mapped_file_counts_by_the_place_in_it(tmp_path):
    (path := tmp_path / "large").touch()
    with path.open("wb") as file:
        file.truncate(1 << 36)
    first, second = (np.memmap(path, mode="r") for _ in range(2))
    assert digest(first[5:], 1) == digest(second[5:], 1) != digest(second[:-5], 1)


def test_what_cannot_be_compared_says_why():
    with open(__file__) as file, pytest.raises(Incomparable, match="kept elsewhere"):
        digest([file])
    with pytest.raises(Incomparable, match="cannot be pickled"):
        digest(index for index in range(3))
    with pytest.raises(Incomparable, match=r"more than 0\.01 s"):
        digest(torch.zeros(1).expand(1 << 40), 0.01)


@pytest.mark.long
def test_another_process_agrees(tmp_path):
    source = """
        from shmloader._base import digest
        print(digest(Computed(3, lambda index: filled(index) * (index in {"a", "b", "c"}))).hex())
    """
    assert len({run(script(tmp_path, source), PYTHONHASHSEED=n).stdout for n in "12"}) == 1
