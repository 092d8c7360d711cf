"""Random pipelines on random images, against torchvision, with each set of kernels."""

import random
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms, tv_tensors
from torchvision.transforms import InterpolationMode, v2

from shmloader import fuse
from shmloader._base import native
from shmloader._transforms import call_on_stored
from support.depth import examples
from support.images import assert_same_outcome, counting_passes, noise, stored

pytestmark = pytest.mark.filterwarnings("ignore:The transform `ToTensor", "ignore:Anti-alias")
FILTERS = [InterpolationMode.BILINEAR, InterpolationMode.BICUBIC] * 4 + list(InterpolationMode)
BORDERS = ["constant", "constant", "edge", "reflect", "symmetric"]
FLOATS = [torch.float32] * 4 + [torch.float64, torch.float16, torch.bfloat16]


@pytest.fixture(params=native.image_kernels())
def kernels(request):
    native.use_image_kernels(request.param)
    yield request.param
    native.use_image_kernels(native.image_kernels()[0])


def any_side(rng):
    return rng.choice([rng.randint(1, 4), *(rng.randint(5, 70) for _ in range(5)), 300])


def any_size(rng):
    return rng.choice([rng.randint(1, 40), (any_side(rng), any_side(rng))])


def any_border(rng):
    padding = [rng.randint(0, 6) for _ in range(rng.choice([1, 2, 4]))]
    return {
        "padding": rng.choice([padding, tuple(padding), 4, 0, rng.randint(-2, 40)]),
        "fill": rng.choice([0, 0, 0, 200, 17.9, (9,), (1, 2, 3), [255, 0, 7.5], 300]),
        "padding_mode": rng.choice(BORDERS),
    }


def any_edit(rng, api):
    resizing = {"interpolation": rng.choice(FILTERS), "antialias": rng.random() < 0.95}
    amounts = [rng.choice([0, 0.4, 3.0, (1.0, 1.0), (0.0, 0.0), (0.7, 0.7)]) for _ in range(3)]
    makers = [
        lambda: api.Resize(any_size(rng), **resizing),
        lambda: api.Resize(rng.randint(1, 40), max_size=rng.randint(30, 60), **resizing),
        lambda: api.RandomResizedCrop(any_size(rng), **resizing),
        lambda: api.RandomResizedCrop(any_size(rng), (0.001, 1), (0.02, 50), **resizing),
        lambda: api.CenterCrop(any_size(rng)),
        lambda: api.RandomCrop(rng.randint(1, 12)),
        lambda: api.RandomCrop(any_size(rng), pad_if_needed=rng.random() < 0.8, **any_border(rng)),
        lambda: api.Pad(**any_border(rng)),
        lambda: api.RandomHorizontalFlip(rng.choice([0.5, 1])),
        lambda: api.RandomVerticalFlip(rng.choice([0.5, 1])),
        lambda: api.ColorJitter(*amounts, hue=rng.choice([0, 0.1, 0.5])),
        lambda: api.RandomApply([any_edit(rng, api), any_edit(rng, api)], 0.6),
        lambda: api.Compose([any_edit(rng, api)]),
        lambda: rng.choice([api.RandomInvert(), api.Grayscale(), api.RandomRotation(20)]),
    ]
    return rng.choice(makers)()


def any_pipeline(rng, channels, is_tensor):
    api = rng.choice([transforms, v2, v2] if is_tensor else [transforms, v2])
    mean, std = ([rng.uniform(0.1, 1) for _ in range(channels)] for _ in range(2))
    wrap = rng.choice([list, list, tuple, np.array, torch.tensor, lambda values: values[:1]])
    normalize = api.Normalize(wrap(mean), wrap(std), inplace=rng.random() < 0.2)
    dtype = rng.choice([*FLOATS, torch.int16])
    to_dtype = rng.choice([api.ConvertImageDtype(dtype), v2.ToDtype(dtype, rng.random() < 0.8)])
    to_bytes = v2.ToImage() if is_tensor else rng.choice([api.PILToTensor(), v2.ToImage()])

    def edits(most):
        return [any_edit(rng, api) for _ in range(rng.randint(0, most))]

    shapes = [
        lambda: [*edits(3), to_bytes, to_dtype, normalize],
        lambda: [*edits(1), to_bytes, *edits(3), to_dtype, normalize],
        lambda: [*edits(1), to_bytes, *edits(3), to_dtype, v2.ToPureTensor()],
        lambda: [*edits(1), to_bytes, *edits(3)],
        lambda: [any_edit(rng, api), *edits(3)],
        lambda: [*edits(3), to_dtype if is_tensor else api.ToTensor(), normalize],
        lambda: [*edits(2), to_dtype if is_tensor else api.ToTensor(), *edits(1), normalize],
    ]
    return api.Compose(rng.choice(shapes)())


def any_pixels(rng, channels):
    height, width = rng.choice(
        [(any_side(rng), any_side(rng))] * 9 + [(1, 1), (700, 3), (3, 700), (130, 170)]
    )
    pixels = noise(height, width, channels, seed=rng.randrange(99))
    return pixels if rng.random() < 0.7 else pixels // 128 * 255  # Bicubic overshoots on this.


def as_image(rng, pixels):
    image = Image.fromarray(pixels)
    image.info["dpi"] = (72, 72)
    return image.convert(rng.choice(["RGBA", "P", "1", "F"])) if rng.random() < 0.05 else image


def as_tensor(rng, pixels):
    tensor = torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)
    tensor = rng.choice([tensor, tensor.clone(memory_format=torch.contiguous_format)])
    if rng.random() < 0.1:
        # torch reads past the end of one strided column as it resizes it, so no two calls agree.
        strided = tensor[:, :, ::2] if tensor.shape[2] > 2 else tensor[:, ::2]
        tensor = rng.choice([strided, tensor[None], tensor.float()])
    return rng.choice([tensor, tv_tensors.Image(tensor)])


HOLDERS = {"PIL": as_image, "tensor": as_tensor, "array": lambda rng, pixels: pixels}


@pytest.mark.parametrize(("holder", "count"), [("PIL", 8000), ("tensor", 5000), ("array", 2000)])
def test_random_pipelines(kernels, holder, count):
    count = examples(count)
    with counting_passes() as passes, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for number in range(count):
            rng = random.Random(f"{kernels} {holder} {number}")
            channels = rng.choice([3, 3, 1])
            pipeline = any_pipeline(rng, channels, holder == "tensor")
            pixels = any_pixels(rng, channels)
            image = HOLDERS[holder](rng, pixels)
            fused = fuse(pipeline)
            assert_same_outcome(fused, pipeline, image, number)
            if holder == "PIL":
                assert_same_from_a_cache(fused, pipeline, pixels, number)
    assert len(passes) > count / 6


def assert_same_from_a_cache(fused, pipeline, pixels, seed):
    image = Image.fromarray(pixels).copy()
    image.info["dpi"] = 72, 72
    assert_same_outcome(
        lambda each: call_on_stored(fused, stored(each)), pipeline, image, seed, aliasing=False
    )


@pytest.mark.parametrize("interpolation", [*FILTERS[:2], InterpolationMode.NEAREST])
@pytest.mark.parametrize("as_bytes", [[], [v2.ToImage()]], ids=["PIL", "tensor"])
def test_photo_sizes(kernels, interpolation, as_bytes):
    for seed, size in enumerate([(375, 500), (1500, 333), (40, 3000), (2100, 2200)]):
        image = Image.fromarray(noise(*size, 3))
        for resize in (
            [v2.RandomResizedCrop(224, interpolation=interpolation)],
            [v2.Resize((256, 300), interpolation), v2.CenterCrop(224)],
            [v2.Resize((2, 3), interpolation)],
        ):
            pipeline = v2.Compose([*as_bytes, *resize, v2.ToImage(), v2.ToDtype(torch.float32)])
            assert_same_outcome(fuse(pipeline), pipeline, image, seed)


@pytest.mark.parametrize("is_planar", [False, True])
def test_a_tensors_strides_after_crops_of_one_row_or_column(is_planar):
    image = torch.from_numpy(noise(3, 4, 3)).permute(2, 0, 1)
    image = image.contiguous() if is_planar else image
    for first in (v2.RandomHorizontalFlip(), v2.Pad(0), v2.CenterCrop(3), v2.CenterCrop((2, 4))):
        pipeline = v2.Compose([first, v2.RandomResizedCrop(3, (0.01, 1), (0.2, 5))])
        fused = fuse(pipeline)
        for seed in range(150):
            assert_same_outcome(fused, pipeline, image, seed)


@pytest.fixture(scope="module")
def every_colour():
    colours = np.arange(1 << 24, dtype="<u4").view(np.uint8).reshape(4096, 4096, 4)
    image = Image.fromarray(np.ascontiguousarray(colours[..., :3]))
    jitters = [{"hue": (0.25, 0.25)}, {"saturation": (1.3, 1.3)}]
    steps = [transforms.ColorJitter(**jitter) for jitter in jitters]
    return image, [(step, step(image).tobytes()) for step in steps]


def test_every_colour(kernels, every_colour):
    image, results = every_colour
    for step, want in results:
        fused = fuse(step)
        with counting_passes() as passes:
            is_same = fused(image).tobytes() == want
        assert is_same and passes


def test_every_hue_shift(kernels):
    image = Image.fromarray(noise(64, 64, 3))
    for shift in range(-127, 128):
        step = transforms.ColorJitter(hue=(shift / 254.9, shift / 254.9))
        assert_same_outcome(fuse(step), step, image, 0)
