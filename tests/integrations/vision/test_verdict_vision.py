"""The verdict on a torchvision dataset."""

import numpy as np
from PIL import Image
from torchvision import datasets, transforms

from shmloader import DataLoader


def test_the_verdict_names_fuse_and_a_cache_for_decoded_photos(tmp_path):
    (tmp_path / "a").mkdir()
    pixels = np.random.default_rng(0).integers(256, size=(375, 500, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a/photo.jpg")
    crop = transforms.Compose([transforms.RandomResizedCrop(32), transforms.ToTensor()])
    list(loader := DataLoader(datasets.ImageFolder(tmp_path, crop), 8, sampler=[0] * 96))
    verdict = loader.stats().verdict
    assert "If the dataset has torchvision transforms" in verdict
    assert "`shmloader.fuse(...)`" in verdict
    assert "cache the fixed part" in verdict
