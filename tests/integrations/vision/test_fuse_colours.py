"""Fused colour steps give torchvision's bits, layout and draws."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms, tv_tensors
from torchvision.transforms import v2

from shmloader import fuse
from shmloader._base import native
from shmloader._transforms import colours
from support.images import assert_same_outcome, counting_passes, noise

TENSOR_EDITS = {"brightness", "tensor_contrast", "tensor_saturation", "tensor_hue"}
PIL_EDITS = {"brightness", "contrast", "saturation", "hue"}


@pytest.fixture(params=native.image_kernels())
def kernels(request):
    native.use_image_kernels(request.param)
    yield
    native.use_image_kernels(native.image_kernels()[0])


def tensor(height, width, is_planar=False):
    pixels = torch.from_numpy(noise(height, width, 3)).permute(2, 0, 1)
    return pixels.contiguous() if is_planar else pixels


def photo(channels):
    image = Image.fromarray(noise(37, 45, channels))
    image.info["dpi"] = 72, 72
    return image


def edits_in_comparison(transform, image, seeds=1):
    """Compares it with the original, and returns the names of the edits that the kernels made."""
    fused = fuse(transform)
    fused(image)  # The probes use the kernels too.
    with counting_passes() as passes:
        for seed in range(seeds):
            assert_same_outcome(fused, transform, image, seed)
    return {name for edits in passes for name in edits}


@pytest.mark.parametrize("kind", [torch.Tensor, tv_tensors.Image])
@pytest.mark.parametrize("is_planar", [False, True])
def test_tensors(kernels, kind, is_planar):
    image = tensor(37, 45, is_planar).as_subclass(kind)
    distort, jitter = v2.RandomPhotometricDistort(), v2.ColorJitter(0.9, 2, 3, 0.5)
    assert edits_in_comparison(distort, image, 40) == {*TENSOR_EDITS, "channels"}
    assert edits_in_comparison(jitter, image, 10) == TENSOR_EDITS


@pytest.mark.parametrize("channels", [1, 3])
def test_distorting_pil_images(kernels, channels):
    edits = edits_in_comparison(v2.RandomPhotometricDistort(), photo(channels), 40)
    assert edits | {"hue"} == {*PIL_EDITS, "channels"}


@pytest.mark.parametrize("is_planar", [False, True])
def test_between_other_edits_of_a_tensor(is_planar):
    before = [v2.RandomCrop((30, 33)), v2.RandomApply([v2.Resize(35)]), v2.RandomHorizontalFlip()]
    steps = [v2.RandomPhotometricDistort(), v2.RandomSolarize(90), v2.ColorJitter(contrast=0.5)]
    after = [v2.RandomApply([v2.RandomCrop(20)]), v2.RandomApply([v2.Resize(17)])]
    for last in ([], [v2.ToDtype(torch.float32, scale=True)]):
        pipeline = v2.Compose([v2.ToImage(), *before, *steps, *after, *last])
        for image in (tensor(37, 45, is_planar), photo(3)):
            assert edits_in_comparison(pipeline, image, 30) > {*TENSOR_EDITS, "solarize"}


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
def test_factors_whose_rounding_shows(kernels, name):
    image = tensor(90, 101)
    for factor in (0, 1e-30, 0.1, 0.2, 0.6, 0.9, 1.1, 1.2, 1.8, 255.5, 300, 1e30):
        assert edits_in_comparison(v2.ColorJitter(**{name: (factor, factor)}), image)


def test_hue_shifts(kernels):
    levels = torch.tensor([0, 1, 2, 3, 51, 85, 127, 128, 170, 204, 253, 254, 255])
    ties = torch.cartesian_prod(levels, levels, levels).T.reshape(3, 13, 169)
    image = torch.cat([ties.byte(), tensor(100, 169)], 1).contiguous()
    for shift in (-0.5, -1 / 3, -1 / 6, -0.03, -1e-9, 1e-9, 0.05, 1 / 6, 1 / 3, 0.5):
        assert edits_in_comparison(v2.ColorJitter(hue=(shift, shift)), image) == {"tensor_hue"}


@pytest.mark.parametrize("is_planar", [False, True])
def test_a_contrast_that_depends_on_torchs_loops(is_planar):
    """With a whole mean and a round factor, many results are nearly whole numbers."""
    for width in (5, 10, 13):
        steps = [v2.CenterCrop((2, width)), v2.ColorJitter(contrast=(0.6, 0.6))]
        pipeline = v2.Compose([*steps, v2.RandomApply([v2.CenterCrop((2, width - 2))])])
        fused = fuse(pipeline)
        for seed, colour in enumerate(torch.from_numpy(noise(1, 200, 3)[0])):
            image = tensor(4, width + 2, is_planar).copy_(colour[:, None, None])
            assert_same_outcome(fused, pipeline, image, seed)


def test_the_mean_is_torchs_where_a_float_sum_rounds():
    image = tensor(500, 601) | 128
    assert "tensor_contrast" in edits_in_comparison(v2.ColorJitter(contrast=0.9), image, 3)


@pytest.mark.parametrize("api", [transforms, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("channels", [1, 3])
def test_grey_and_solarize(kernels, api, channels):
    steps = [api.RandomSolarize(threshold) for threshold in (0, 0.5, 128, 254.5, 255)]
    for step, edit in [(api.RandomGrayscale(0.5), "saturation"), *((s, "solarize") for s in steps)]:
        pipeline = api.Compose([api.Resize(30), step])
        assert edits_in_comparison(pipeline, photo(channels), 6) == {"resize", edit}


@pytest.mark.parametrize("threshold", [-1, 256, 128 + 1e-9, float("nan"), np.float32(3), None])
def test_an_unusual_threshold_is_left_to_torchvision(threshold):
    pipeline = v2.Compose([v2.Resize(30), v2.RandomSolarize(threshold, 1)])
    for image in (photo(3), tensor(37, 45)):
        assert_same_outcome(fuse(pipeline), pipeline, image)


def test_tensors_that_run_as_they_are():
    image = tensor(37, 45)
    assert not edits_in_comparison(transforms.ColorJitter(0.4, 0.4), image)
    assert not edits_in_comparison(v2.RandomPhotometricDistort(p=1), image[:1].contiguous())
    grey = v2.Compose([v2.Resize(30), v2.RandomGrayscale(1), v2.ColorJitter(0.4)])
    assert edits_in_comparison(grey, image) == {"resize"}


def test_another_default_dtype_has_other_arithmetic():
    pipeline = v2.Compose([v2.RandomPhotometricDistort(p=1), v2.RandomSolarize(128.01, 1)])
    image = tensor(37, 45)
    assert edits_in_comparison(pipeline, image)
    torch.set_default_dtype(torch.float64)
    try:
        assert not edits_in_comparison(pipeline, image)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_torch_that_rounds_both_ways_runs_the_step(monkeypatch):
    step, image = v2.ColorJitter(saturation=0.5), tensor(37, 45)
    assert edits_in_comparison(step, image)
    monkeypatch.setattr(colours, "_torch_has_fma", lambda: None)
    assert not edits_in_comparison(step, image)


def test_torchs_build_for_the_oldest_processors():
    """On x86 it has no fused multiply-add."""
    test = f"{__file__}::test_factors_whose_rounding_shows"
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    subprocess.run([sys.executable, "-m", "pytest", "-q", test], env=environment, check=True)


@pytest.mark.parametrize("edit", [("channels", 0, 1, 3), ("tensor_hue", 0.6)])
def test_the_kernels_refuse_a_setting_out_of_range(edit):
    with pytest.raises(ValueError, match="must"):
        native.render_bytes(noise(4, 4, 3), [edit], 4, 4)
