"""Workers fuse a Compose unasked."""

import gc
import itertools
import random
import sys
import time
import weakref

import numpy as np
import pytest
import timm.data
import torch
from PIL import Image
from torchvision import datasets, models, transforms, tv_tensors
from torchvision.transforms import v2

import shmloader
from shmloader._transforms import in_workers
from support.compare import assert_same
from support.images import noise
from support.processes import run

pytestmark = pytest.mark.patches
STOCK = torch.utils.data.DataLoader


class Photos:
    def __init__(self, transform, count=48, has_mask=False):
        self.transform, self.count, self.has_mask = transform, count, has_mask

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        photo = Image.fromarray(noise(60, 80, 3, index))
        if self.has_mask:
            result = self.transform(photo, tv_tensors.Mask(noise(60, 80, 1, index)))
        else:
            result = self.transform(photo)
        return result, torch.rand(1), random.random(), np.random.rand()


def slow(*inputs):
    """So that fusing is worth it from the first samples on."""
    time.sleep(0.01)
    return inputs if len(inputs) > 1 else inputs[0]


def training(api=transforms, *more):
    floats = [api.PILToTensor(), api.ConvertImageDtype(torch.float32)]
    return api.Compose(
        [slow, api.RandomResizedCrop(32), api.RandomHorizontalFlip(), *more, *floats]
    )


def batches(cls, dataset, **options):
    torch.manual_seed(0)
    loader = cls(dataset, 8, **{"num_workers": 1, "timeout": 60, **options})
    return list(loader), loader


def fused_steps(dataset, **options):
    """Also compares the batches with stock's."""
    ours, loader = batches(shmloader.DataLoader, dataset, **options)
    assert_same(ours, batches(STOCK, dataset, **options)[0])
    return {step.name for each in loader.stats().transforms for step in each.steps if step.fused}


@pytest.mark.parametrize("api", [transforms, v2], ids=["v1", "v2"])
def test_a_compose_is_fused_in_the_workers_only(api):
    before = dict(vars(api.Compose))
    assert {"RandomResizedCrop", "ConvertImageDtype"} <= fused_steps(Photos(training(api)))
    assert vars(api.Compose) == before


def test_under_spawn():
    dataset = Photos(training(v2), has_mask=True)
    assert "RandomResizedCrop" in fused_steps(dataset, multiprocessing_context="spawn")


def test_a_preset():
    preset = models.ResNet50_Weights.IMAGENET1K_V2.transforms(resize_size=900)
    assert fused_steps(Photos(preset)) == {"ImageClassification"}


def test_timms_recipe():
    recipe = timm.data.create_transform(32, is_training=True, interpolation="random")
    recipe.transforms.insert(0, slow)
    assert {"RandomResizedCropAndInterpolation", "Normalize"} <= fused_steps(Photos(recipe))


def test_threads_are_not_taken_for_a_dataset_that_seeds():
    recipe = timm.data.create_transform(32, is_training=True, color_jitter=None)
    recipe.transforms.insert(0, slow)
    options = {"fetch_concurrency": 4, "persistent_workers": True}
    _, loader = batches(shmloader.DataLoader, Photos(recipe, 16), **options)
    for _ in range(8):
        assert len(list(loader)) == 2
    assert loader.stats().transforms[0].steps[-1].fused


def test_a_cached_image_folder(tmp_path):
    (tmp_path / "a").mkdir()
    for number in range(32):
        Image.fromarray(noise(60, 80, 3, number)).save(tmp_path / f"a/{number}.png")
    folder = datasets.ImageFolder(tmp_path, training())
    cached = shmloader.CachedDataset(folder, max_bytes=1 << 24)
    for _ in range(2):
        ours, loader = batches(shmloader.DataLoader, cached)
        assert_same(ours, batches(STOCK, folder)[0])
    assert loader.stats().cache.hits == 32
    assert loader.stats().transforms[0].steps[1].fused


def patch_pillow(_):
    resize = Image.Image.resize
    Image.Image.resize = lambda image, size, *rest, **named: resize(image, size, 0)


def patch_to_draw(_):
    resize = transforms.functional.resize

    def drawing(*arguments, **named):
        np.random.rand()
        return resize(*arguments, **named)

    transforms.functional.resize = drawing


def patch_parameters(_):
    calls = itertools.count()
    transforms.RandomResizedCrop.get_params = staticmethod(lambda *_: (next(calls) % 9, 0, 40, 40))


def patch_call(_):
    call, calls = transforms.Compose.__call__, itertools.count()
    transforms.Compose.__call__ = lambda self, image: call(self, image) + next(calls)


@pytest.mark.parametrize("patch", [patch_pillow, patch_to_draw, patch_parameters, patch_call])
def test_what_the_program_has_patched_runs_as_it_is(patch):
    assert "RandomResizedCrop" not in fused_steps(Photos(training()), worker_init_fn=patch)


class Counting:
    calls = 0

    def __call__(self, image):
        self.calls += 1
        return image.rotate(self.calls)


def test_a_step_of_the_users_runs_once_for_each_sample():
    assert "RandomResizedCrop" in fused_steps(Photos(training(transforms, Counting())))


def test_a_step_may_change_the_list_that_it_is_in():
    calls = itertools.count()

    def lengthen(image):
        if next(calls) == 35:
            pipeline.transforms.insert(-2, transforms.RandomVerticalFlip(1))
            pipeline.transforms.append(torch.neg)
        return image

    pipeline = training(transforms, transforms.Compose([lengthen]))
    assert "RandomResizedCrop" in fused_steps(Photos(pipeline))


def test_a_compose_that_is_built_for_each_sample_is_left_alone():
    _, loader = batches(shmloader.DataLoader, Photos(lambda image: training()(image)))
    assert loader.stats().transforms == ()


def test_stats_list_the_steps_with_their_times():
    _, loader = batches(shmloader.DataLoader, Photos(training()))
    stats = loader.stats()
    (transform,) = stats.transforms
    assert [step.name for step in transform.steps][:2] == ["slow", "RandomResizedCrop"]
    assert transform.steps[0].seconds >= 0.01
    assert not transform.steps[0].fused
    assert "RandomResizedCrop" in str(stats)


PROGRAM = """
import sys, torch, shmloader

class Late:
    def __len__(self):
        return 64

    def __getitem__(self, index):
        if sys.argv[1] == "late":
            from PIL import Image
            from torchvision import transforms
            steps = transforms.Compose([transforms.Resize(1500), transforms.CenterCrop(8)])
            vars(self).setdefault("steps", steps)(Image.new("RGB", (99, 99)))
        return "torchvision" in sys.modules

loader = shmloader.DataLoader(Late(), 8, num_workers=1)
has_it = any(batch.any() for batch in list(loader))
fused = [step.fused for each in loader.stats().transforms for step in each.steps]
print(has_it, "torchvision" in sys.modules, fused)
"""


@pytest.mark.parametrize(
    ("when", "patch", "printed"),
    [
        ("never", "1", "False False []"),
        ("late", "1", "True False [True, True]"),
        ("late", "0", "True False []"),
    ],
)
def test_torchvision_is_never_imported_and_may_come_late(when, patch, printed, monkeypatch):
    monkeypatch.setenv("SHMLOADER_PATCH", patch)
    assert run([sys.executable, "-c", PROGRAM, when]).stdout.strip() == printed


def test_a_step_that_lacks_an_attribute_runs_as_it_is():
    crop = timm.data.transforms.CenterCropOrPad(24)
    recipe = training(transforms, transforms.RandomApply([crop], p=0))
    del crop.padding_mode  # As in older versions of timm.
    assert "RandomResizedCrop" in fused_steps(Photos(recipe))


def test_a_step_whose_class_names_no_module():
    nameless = type("Nameless", (Counting,), {"__module__": None})
    assert "RandomResizedCrop" in fused_steps(Photos(training(transforms, nameless())))


def patch_filter_to_be_drawn(_):
    resize = Image.Image.resize
    Image.Image.resize = lambda image, size, *rest: resize(image, size, random.choice([2, 3]))


def patch_warp_to_draw(_):
    warp = Image.Image.transform

    def drawing(*arguments, **named):
        random.random()
        return warp(*arguments, **named)

    Image.Image.transform = drawing


def patch_conversion_to_add_noise(_):
    normalize = transforms.functional.normalize
    transforms.functional.normalize = lambda *given: normalize(*given) + np.random.rand()


@pytest.mark.parametrize(
    "patch", [patch_filter_to_be_drawn, patch_warp_to_draw, patch_conversion_to_add_noise]
)
def test_a_patch_that_draws_is_not_run_on_examples(patch):
    recipe = timm.data.create_transform(32, is_training=True, color_jitter=None)
    recipe.transforms[:0] = slow, transforms.RandomRotation(9, Image.Resampling.BILINEAR)
    fused_steps(Photos(recipe), worker_init_fn=patch)


CLIPS = weakref.WeakSet()


class Clip:
    """Its Compose refers to it, and is called for each frame."""

    def __init__(self):
        CLIPS.add(self)
        self.steps = transforms.Compose([self.frame])

    def frame(self, image):
        time.sleep(0.01)
        return image


def clips_alive_after_one_more(image):
    clip = Clip()
    for _ in range(6):
        clip.steps(image)
    gc.collect()
    return len(CLIPS)


def test_composes_that_are_out_of_use_are_let_go(monkeypatch):
    monkeypatch.setattr(in_workers, "_OUT_OF_USE_S", 0.03)
    found, _ = batches(shmloader.DataLoader, Photos(clips_alive_after_one_more, 16))
    assert found[-1][0].max() <= 3


def test_torchs_own_loader_under_install():
    wanted, _ = batches(STOCK, dataset := Photos(training()))
    shmloader.install()
    try:
        ours, loader = batches(STOCK, dataset)
        assert shmloader.stats(loader).transforms[0].steps[1].fused
    finally:
        shmloader.uninstall()
    assert_same(ours, wanted)


def test_a_resume_is_exact_although_its_new_worker_fuses_later():
    def make():
        return shmloader.StatefulDataLoader(Photos(training()), 8, num_workers=1, batch_seed=3)

    rest = iter(loader := make())
    list(itertools.islice(rest, 4))
    (resumed := make()).load_state_dict(loader.state_dict())
    assert_same(list(resumed), list(rest))
    assert loader.stats().transforms[0].steps[1].fused


def test_a_compose_that_is_dropped_frees_its_steps():
    def load(_):
        pipeline = training(transforms, step := Counting())
        list(map(Photos(pipeline).__getitem__, range(30)))
        alive = weakref.ref(step)
        del pipeline, step
        gc.collect()
        return alive() is None

    assert list(shmloader.DataLoader(range(1), num_workers=1, collate_fn=load)) == [True]
