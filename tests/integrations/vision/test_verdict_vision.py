"""The verdict on a torchvision dataset."""

import time

import numpy as np
import pytest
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


def blur(image):
    until = time.thread_time() + 0.02
    while time.thread_time() < until:
        pass
    return image


@pytest.mark.patches
def test_with_workers_it_names_the_slowest_step_and_not_fuse():
    steps = transforms.Compose([transforms.Resize(8), blur, transforms.ToTensor()])
    list(loader := DataLoader(datasets.FakeData(48, (3, 9, 9), transform=steps), 4, num_workers=1))
    assert "blur is the slowest" in loader.stats().verdict
    assert "fuse(" not in loader.stats().verdict
