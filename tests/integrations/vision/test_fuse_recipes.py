"""v2 samples, presets and timm's steps."""

import random

import pytest
import timm.data
import torch
from PIL import Image
from timm.data import transforms as timm_steps
from torchvision import models, transforms, tv_tensors
from torchvision.transforms import v2

from shmloader import fuse
from support.compare import assert_same, random_streams, seed_everything
from support.images import assert_same_outcome, counting_passes, noise

PHOTO = Image.fromarray(noise(75, 100, 3))
MASK = tv_tensors.Mask(torch.tensor(noise(75, 100, 1)))
BOXES = tv_tensors.BoundingBoxes([[5, 5, 60, 60]], format="XYXY", canvas_size=(75, 100))
TARGET = {"boxes": BOXES, "masks": MASK[None].as_subclass(tv_tensors.Mask), "labels": torch.ones(1)}
if hasattr(tv_tensors, "KeyPoints"):
    TARGET["points"] = tv_tensors.KeyPoints([[7.0, 9.0], [50.0, 30.0]], canvas_size=(75, 100))


def outcome(transform, inputs, seed):
    seed_everything(seed)
    try:
        result = transform(*inputs)
    except Exception as error:
        return type(error).__name__, str(error)
    leaves, spec = torch.utils._pytree.tree_flatten(result)
    for at, leaf in enumerate(leaves):
        if torch.is_tensor(leaf):
            leaves[at] = repr(type(leaf)), leaf, leaf.stride(), repr(vars(leaf))
        elif isinstance(leaf, Image.Image):
            leaves[at] = leaf.size, leaf.mode, leaf.tobytes()
    return leaves, repr(spec), result is inputs[0], random_streams()


def passes_of(pipeline, *inputs, seeds=range(4)):
    fused = fuse(pipeline)
    for seed in seeds:
        assert_same(outcome(fused, inputs, seed), outcome(pipeline, inputs, seed), repr(pipeline))
    with counting_passes() as passes:
        outcome(fused, inputs, 0)
    return [edits for edits in passes if edits]


def segmenting():
    dtypes = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
    crop = v2.RandomCrop(40, 3, fill={tv_tensors.Mask: 255, "others": 7})
    steps = [v2.RandomResizedCrop(48), crop, v2.RandomApply([v2.RandomHorizontalFlip(1)], 1)]
    floats = v2.Compose([v2.ToImage(), v2.ToDtype(dtypes, scale=True)])
    return v2.Compose([*steps, floats, v2.Normalize([0.5] * 3, [0.2] * 3)])


@pytest.mark.parametrize(
    "inputs",
    [
        (PHOTO, MASK),
        ((PHOTO, 3),),
        (PHOTO, TARGET),
        ({"name": "a", "target": TARGET, "image": PHOTO},),
        (v2.ToImage()(PHOTO), TARGET),
    ],
    ids=range(5),
)
def test_the_image_of_a_sample_takes_one_pass(inputs):
    (edits,) = passes_of(segmenting(), *inputs)
    assert edits[:2] == ["crop", "resize"]
    assert "flip_left_right" in edits


@pytest.mark.parametrize(
    "inputs", [(MASK,), (PHOTO, PHOTO), (PHOTO, tv_tensors.Video(torch.zeros(2, 3, 75, 100)))]
)
def test_repr_says_that_other_samples_ran_as_they_are(inputs):
    fused = fuse(pipeline := v2.Compose([v2.Resize(20), v2.ToImage()]))
    assert_same(outcome(fused, inputs, 0), outcome(pipeline, inputs, 0))
    assert "Resize: as it is (no kernel for this input)" in repr(fused)
    assert "fused" not in repr(fused)


def test_repr_counts_the_samples_that_a_step_could_not_take():
    fused = fuse(transforms.Resize(20))
    fused(PHOTO), fused(PHOTO.convert("CMYK"))
    assert "as it is for 1 of 2 samples" in repr(fused)
    fused(img=PHOTO)
    assert "as it is (it was called with a keyword)" in repr(fused)


def reverse(*inputs):
    return list(inputs)[::-1] if len(inputs) > 1 else inputs[0]


STEPS = [
    lambda: v2.Resize(random.randint(20, 90)),
    lambda: v2.RandomResizedCrop(random.randint(20, 90)),
    lambda: v2.CenterCrop(random.randint(20, 90)),
    lambda: v2.RandomCrop(30, random.choice([None, 4]), pad_if_needed=True),
    lambda: v2.Pad(3, padding_mode=random.choice(["constant", "reflect"])),
    lambda: v2.RandomApply([some_step(), some_step()]),
    lambda: v2.Compose([some_step(), some_step()]),
    lambda: v2.ColorJitter(0.4, 0.4, 0.4, 0.1),
    lambda: v2.ToDtype(torch.float32, scale=True),
    lambda: v2.RandomRotation(30, v2.InterpolationMode.BILINEAR),
    lambda: reverse,
    v2.RandomHorizontalFlip,
    v2.RandomVerticalFlip,
    v2.RandomGrayscale,
    v2.RandomPhotometricDistort,
    v2.TrivialAugmentWide,
    v2.ToImage,
    v2.PILToTensor,
    v2.ToPureTensor,
]


def some_step():
    return random.choice(STEPS)()


@pytest.mark.parametrize("block", range(4))
def test_seeded_pipelines_on_samples_are_exact(block):
    count = 0
    for seed in range(block * 50, block * 50 + 50):
        random.seed(seed)
        pipeline = v2.Compose([some_step() for _ in range(random.randint(1, 5))])
        image = random.choice([PHOTO, v2.ToImage()(PHOTO), v2.PILToTensor()(PHOTO)])
        parts = [image, *random.sample([MASK, TARGET, 3, torch.arange(3), noise(75, 100, 3)], 2)]
        random.shuffle(parts)
        inputs = random.choice([parts, [parts], [dict(enumerate(parts))]])
        count += len(passes_of(pipeline, *inputs, seeds=[seed]))
    assert count > 5


@pytest.mark.parametrize(
    "weights",
    [
        models.ResNet50_Weights.IMAGENET1K_V2,
        models.EfficientNet_B0_Weights.DEFAULT,
        models.segmentation.FCN_ResNet50_Weights.DEFAULT,
    ],
    ids=str,
)
def test_a_preset_is_one_pass(weights):
    preset = weights.transforms()
    assert passes_of(preset, PHOTO) == [["resize"]]
    for other in (PHOTO.convert("L"), PHOTO.convert("RGBA"), v2.PILToTensor()(PHOTO)):
        assert_same_outcome(fuse(preset), preset, other)


def test_a_presets_later_change_takes_effect():
    fused = fuse(preset := models.ResNet18_Weights.DEFAULT.transforms())
    fused(PHOTO)
    preset.crop_size[0], preset.mean[1] = 300, 0.1
    assert_same_outcome(fused, preset, PHOTO)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"crop_mode": "border", "crop_pct": 1.0},
        {"use_prefetcher": True},
        {"is_training": True, "interpolation": "random"},
        {"is_training": True, "auto_augment": "rand-m9", "re_prob": 0.5},
    ],
    ids=str,
)
def test_timms_recipes(options):
    assert "resize" in passes_of(timm.data.create_transform(32, **options), PHOTO)[0]


def test_timms_steps_leave_pythons_generator_alone_until_they_are_called():
    before = random_streams()
    assert "as it is" not in repr(fuse(timm_steps.RandomResizedCropAndInterpolation(9)))
    assert_same(random_streams(), before)
