"""Equal datasets share a file, and others never do."""

import abc
import base64
import json
import os
import zlib
from pathlib import Path

import pytest

from shmloader import CachedDataset, DataLoader
from support import released_caches
from support.compare import assert_same
from support.datasets import Computed
from support.processes import run, script
from support.released_caches import installed


def hits_of(dataset, folder, version, caches):
    """Reads every sample through a new cache, which lives on in `caches`."""
    caches.append(cached := CachedDataset(dataset, 1e6, directory=folder, version=version))
    loader = DataLoader(cached, collate_fn=lambda samples: samples[0])
    assert_same(list(loader), [dataset[index] for index in range(len(dataset))])
    return loader.stats().cache.hits


PROJECT = """
NOISY = set()
CLEAN = lambda index: index
FLIPPED = lambda index: -index if index == 7 else index

def labels(noisy):
    def label(index, noisy=noisy):
        return -index if index == noisy else index
    return label

def dataset(noisy):
    class Made:
        __len__ = lambda self: 20
        __getitem__ = lambda self, index: -index if index == noisy else index
    return Made()

class Rows:
    def __len__(self):
        return 20
    def __getitem__(self, index):
        return -index if index in NOISY or index == EDITED else index

EDITED = None
"""


@pytest.mark.parametrize("version", [None, "1"])
@pytest.mark.filterwarnings("ignore:The dataset's code or samples differ")
def test_installed_code_with_no_name_of_its_own_counts(tmp_path, version):
    project, caches = installed(tmp_path, "installed_project", PROJECT), []
    functions = project.CLEAN, project.FLIPPED, project.labels(8), project.labels(9)
    datasets = [*(Computed(20, each) for each in functions), *map(project.dataset, (8, 9))]
    for hits in (0, 20):
        assert {hits_of(each, tmp_path / "cache", version, caches) for each in datasets} == {hits}


def test_a_datasets_own_package_is_the_users_wherever_it_lies(tmp_path):
    project, caches = installed(tmp_path, "installed_project", PROJECT), []
    assert [hits_of(project.Rows(), tmp_path / "cache", None, caches) for _ in range(2)] == [0, 20]
    project.NOISY.add(7)
    assert hits_of(project.Rows(), tmp_path / "cache", None, caches) == 0


def test_an_upgrade_of_that_package_starts_a_kept_cache_afresh(tmp_path):
    def hits(edited):
        project = installed(tmp_path, "installed_project", PROJECT.replace("== EDITED", edited))
        return hits_of(project.Rows(), tmp_path / "cache", "1", [])

    assert [hits("== 7"), hits("== 7")] == [0, 20]
    with pytest.warns(RuntimeWarning, match="starts afresh"):
        assert hits("== 8") == 0


@pytest.mark.long
def test_sets_give_each_process_the_same_file(tmp_path):
    source = """
        KINDS = {"endings": {".jpg", ".jpeg", ".png", ".bmp"}, "pairs": {("a", 1), ("b", 2)}}

        class Files:
            splits = frozenset({"train", "val", "test"})
            def __init__(self):
                self.tags = [{"cat", "dog", str(number)} for number in range(100)]
            def __len__(self):
                return 100
            def __getitem__(self, index):
                return KINDS, self.tags[index]

        cached = shmloader.CachedDataset(Files(), 1e6, directory=sys.argv[1])
        print(sorted(os.listdir(sys.argv[1])))
    """
    command = [*script(tmp_path, source), tmp_path / "cache"]
    assert len({run(command, PYTHONHASHSEED=seed).stdout for seed in "12"}) == 1


class Abstract(abc.ABC):
    length: int

    def __len__(self):
        return 6

    @abc.abstractmethod
    def __getitem__(self, index): ...


class Annotated(Abstract):
    scale: int = 2

    def __getitem__(self, index):
        return index * self.scale


def test_an_annotated_abstract_class_has_a_name(tmp_path):
    caches = []
    assert [hits_of(Annotated(), tmp_path, None, caches) for _ in range(2)] == [0, 6]


RELEASED = json.loads((Path(__file__).parents[1] / "fixtures/kept-caches.json").read_text())


@pytest.mark.parametrize("name", RELEASED)
@pytest.mark.filterwarnings("error")
def test_a_kept_cache_of_the_release_is_found_by_its_real_name(tmp_path, name):
    dataset, folder = released_caches.datasets(tmp_path)[name], tmp_path / "cache"
    folder.mkdir(0o700)
    path = folder / RELEASED[name]["name"]
    path.write_bytes(zlib.decompress(base64.b64decode(RELEASED[name]["zlib"])))
    path.chmod(0o600)
    assert [hits_of(dataset, folder, "1", []) for _ in range(2)] == [len(dataset)] * 2
    assert os.listdir(folder) == [path.name]
