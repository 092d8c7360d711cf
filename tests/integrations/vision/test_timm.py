import numpy as np
import pytest
import timm.data
import torch
import torchvision
from PIL import Image
from torchvision.transforms import v2

import shmloader
from support.compare import assert_same, seed_everything
from support.docs import ROOT, python_in
from support.proof import carried_by_our_pool


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for number in range(24):
        (label := folder / f"class-{number % 3}").mkdir(exist_ok=True)
        Image.fromarray(rng.integers(256, size=(80, 90, 3), dtype="u1")).save(
            label / f"{number}.png"
        )
    return folder


@pytest.mark.parametrize("prefetcher", [False, True])
def test_create_loader(photos, prefetcher):
    def load():
        seed_everything(0)
        loader = timm.data.create_loader(
            timm.data.create_dataset("", str(photos)),
            (3, 64, 64),
            4,
            is_training=True,
            use_prefetcher=prefetcher,
            num_workers=2,
            device=torch.device("cpu"),
        )
        return [[leaf.clone() for leaf in batch] for _ in range(2) for batch in loader], loader

    stock = load()[0]
    shmloader.install()
    try:
        with carried_by_our_pool():
            ours, loader = load()
    finally:
        shmloader.uninstall()
    assert_same(ours, stock)
    assert shmloader.stats(loader).batches == 6


def test_the_manuals_recipe(photos, monkeypatch):
    monkeypatch.chdir(photos.parent)
    (photos.parent / "photos").symlink_to(photos)
    try:
        exec(python_in(ROOT / "docs" / "integrations.md", "python vision"), names := {})
    finally:
        shmloader.uninstall()
    assert shmloader.stats(names.pop("loader")).batches == 3
    names.clear()


@pytest.mark.parametrize("workers", [0, 2])
def test_check_is_quiet_on_torchvisions_datasets(photos, workers):
    steps = [v2.RandomResizedCrop(32), v2.RandomHorizontalFlip(), v2.RandAugment(), v2.ToImage()]
    transform = v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True)])
    folder = torchvision.datasets.ImageFolder(photos, transform)
    fake = torchvision.datasets.FakeData(24, (3, 40, 40), transform=transform)
    for dataset in (folder, fake, torch.utils.data.random_split(folder, [0.5, 0.5])[0]):
        options = {"num_workers": workers, "persistent_workers": workers > 0}
        with shmloader.DataLoader(dataset, 4, True, **options) as loader:
            list(loader), list(loader)
            assert shmloader.check(loader).findings == ()
