"""Libraries with loaders, datasets or batch types of their own. Stock is the oracle."""

import monai
import numpy as np
import pytest
import tensordict
import torch
import webdataset

import shmloader
from support.compare import assert_same, seed_everything
from support.datasets import LARGE, Computed
from support.proof import carried_by_our_pool
from support.training import ours_and_stock


@pytest.fixture
def before_and_after(installed):
    def both(load):
        seed_everything(0)
        stock = load()
        installed()
        seed_everything(0)
        with carried_by_our_pool():
            return stock, load()

    return both


def test_webdatasets_loader(tmp_path, before_and_after):
    for shard in range(4):
        with webdataset.TarWriter(str(tmp_path / f"{shard}.tar")) as writer:
            for key in range(6 * shard, 6 * shard + 6):
                writer.write({"__key__": f"{key}", "npy": np.full(LARGE, key), "cls": key})

    def make():
        shards = webdataset.WebDataset(str(tmp_path / "{0..3}.tar"), shardshuffle=False)
        samples = shards.decode().to_tuple("npy", "cls").batched(3)
        return webdataset.WebLoader(samples, batch_size=None, num_workers=2).unbatched().batched(4)

    loaders = []
    stock, ours = before_and_after(lambda: loaders.append(make()) or list(loaders[-1]))
    assert_same(ours, stock)
    assert sorted(int(label) for _, labels in ours for label in labels) == list(range(24))
    assert shmloader.stats(loaders[-1].pipeline[0]).batches == 8


def scans():
    def scan(index):
        affine = torch.diag(torch.tensor([index + 1.0, 1, 1, 1]))
        volume = torch.arange(32.0**3).view(1, 32, 32, 32) + index
        return {"image": monai.data.MetaTensor(volume, affine, {"patient": f"no. {index}"})}

    crop = monai.transforms.RandSpatialCropd("image", 24, random_size=False)
    transform = monai.transforms.Compose([crop, monai.transforms.Flipd("image", 0)])
    return monai.data.Dataset([*map(scan, range(8))], transform.set_random_state(0))


def metadata(loader):
    images = [scan["image"] for batch in loader for scan in monai.data.decollate_batch(batch)]
    assert {type(image) for image in images} == {monai.data.MetaTensor}
    assert [image.meta["patient"] for image in images] == [f"no. {n}" for n in range(8)]
    return [
        (image.as_tensor(), image.affine, [step["class"] for step in image.applied_operations])
        for image in images
    ]


def test_monais_loader_keeps_the_metadata(before_and_after):
    stock, ours = before_and_after(
        lambda: metadata(monai.data.DataLoader(scans(), 2, batch_size=2))
    )
    assert_same(ours, stock)
    assert len(ours[0][2]) == 2


def test_monais_tensors_through_our_loader():
    options = {"collate_fn": monai.data.list_data_collate}
    options["worker_init_fn"] = monai.data.utils.worker_init_fn
    assert_same(*ours_and_stock(lambda cls: metadata(cls(scans(), 2, num_workers=2, **options))))


def table():
    fields = {"pixels": torch.rand(12, LARGE), "next": {"reward": torch.arange(12)}}
    return tensordict.TensorDict(fields, batch_size=[12])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stacks", [False, True])
def test_tensordict(workers, stacks):
    def load(cls):
        dataset = Computed(12, table().__getitem__) if stacks else table()
        collate = torch.stack if stacks else lambda batch: batch
        seed_everything(0)
        return list(cls(dataset, 4, True, num_workers=workers, collate_fn=collate))

    seed_everything(0)
    ours = load(shmloader.DataLoader)
    seed_everything(0)
    for our, stocks in zip(ours, load(torch.utils.data.DataLoader), strict=True):
        assert (type(our), our.batch_size) == (type(stocks), (4,))
        assert_same(our.to_dict(), stocks.to_dict())
        our["pixels"] += 1
        our["new"] = torch.ones(4)


def test_a_tensordict_moves_itself_to_the_device():
    loader = shmloader.DataLoader(table(), 4, num_workers=1, collate_fn=lambda b: b, device="meta")
    assert [batch["next", "reward"].is_meta for batch in loader] == [True] * 3


def random_crops():
    from monai.data import Dataset
    from monai.transforms import Compose, RandSpatialCrop

    return Dataset([torch.arange(999.0)[None]] * 12, Compose([RandSpatialCrop([4])]))


@pytest.mark.parametrize("workers", [0, 2])
def test_monais_augmentation_resumes(workers):
    loader, resumed = (
        shmloader.StatefulDataLoader(random_crops(), 2, num_workers=workers) for _ in range(2)
    )
    next(batches := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    want = torch.cat([*batches, *loader])
    assert torch.cat([*resumed, *resumed]).tolist() == want.tolist()
    assert len(want.unique(dim=0)) > 15


def test_threads_for_all_loaders_leave_out_one_that_monai_marks_as_unsafe(installed):
    installed(fetch_concurrency=4)
    with pytest.warns(UserWarning, match="without the fetch_concurrency.*RandSpatialCrop"):
        assert len(list(torch.utils.data.DataLoader(random_crops(), 2))) == 6
