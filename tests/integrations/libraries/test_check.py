"""`check` on real libraries: quiet on their datasets, and not on their handles."""

import datasets
import h5py
import lmdb
import pytest
import requests
import torch
from torch_geometric.data import Data, InMemoryDataset
from torch_geometric.datasets import FakeDataset
from torch_geometric.loader import DataLoader as GraphLoader

import shmloader


def kinds(loader):
    return [finding.kind for finding in shmloader.check(loader).findings]


class Graphs(InMemoryDataset):
    def __init__(self):
        super().__init__()
        graphs = [Data(torch.rand(5, 2), torch.randint(5, (2, 4))) for _ in range(48)]
        self.data, self.slices = self.collate(graphs)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("make", [Graphs, lambda: FakeDataset(48, 8)])
def test_quiet_on_pyg(installed, make, persistent):
    installed()
    loader = GraphLoader(make(), 4, True, num_workers=2, persistent_workers=persistent)
    list(loader), loader.dataset[0]
    assert kinds(loader) == []


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("kind", ["table", "on disk", "transformed", "stream"])
def test_quiet_on_hugging_face(tmp_path, kind, persistent):
    table = datasets.Dataset.from_dict({"n": range(96), "text": [f"row {n}" for n in range(96)]})
    table.save_to_disk(str(tmp_path))
    dataset = {
        "table": table.with_format("torch"),
        "on disk": datasets.load_from_disk(str(tmp_path)).shuffle(seed=0),
        "transformed": table.with_transform(lambda rows: {"n": [n + 1 for n in rows["n"]]}),
        "stream": table.to_iterable_dataset(num_shards=4).shuffle(seed=1, buffer_size=5),
    }[kind]
    with shmloader.DataLoader(dataset, 4, num_workers=2, persistent_workers=persistent) as loader:
        list(loader)
        getattr(dataset, "set_epoch", int)(1)
        assert kinds(loader) == []


class Holds:
    def __init__(self, handle):
        self.handle = handle

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index if self.handle else -1


@pytest.mark.parametrize("kind", ["HDF5", "LMDB", "session"])
def test_a_handle_from_before_the_fork(tmp_path, kind):
    open_handle = {
        "HDF5": lambda: h5py.File(tmp_path / "data.h5", "w"),
        "LMDB": lambda: lmdb.open(str(tmp_path / "data")),
        "session": requests.Session,
    }[kind]
    with open_handle() as handle:
        assert kinds(shmloader.DataLoader(Holds(handle), 2, num_workers=2)) == ["unsafe_handle"]
