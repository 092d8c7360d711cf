"""How a fused transform behaves, apart from its arithmetic."""

import concurrent.futures
import copy
import gc
import io
import pickle
import sys
import weakref

import cloudpickle
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

import shmloader
from shmloader import fuse
from shmloader._base import native
from shmloader._transforms import call_on_stored, pillow, probes
from support.compare import assert_same, random_streams, seed_everything
from support.docs import PAGES, ROOT, needs_torchvision, run_page
from support.images import assert_same_outcome, counting_passes, noise, stored
from support.processes import run

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
PIXELS = noise(75, 100, 3)
PIXELS.flags.writeable = False
PHOTO = Image.fromarray(PIXELS)


@pytest.fixture(params=[transforms, v2], ids=["v1", "v2"])
def api(request):
    return request.param


def training(api, *more):
    floats = [api.PILToTensor(), api.ConvertImageDtype(torch.float32), api.Normalize(MEAN[:], STD)]
    return api.Compose([api.RandomResizedCrop(32), api.RandomHorizontalFlip(1), *more, *floats])


def passes_of(fused, image=PHOTO):
    assert_same_outcome(fused, fused.__wrapped__, image)
    with counting_passes() as passes:
        fused(image)
    return passes


@pytest.fixture
def fresh_probes():
    yield [cache.cache_clear() for cache in (probes.is_exact, pillow.pass_order)]
    probes.is_exact.cache_clear()
    pillow.pass_order.cache_clear()


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_every_known_step_joins_one_pass(api, mode):
    steps = [api.Pad(2, 9), api.Resize(60), api.CenterCrop(50), api.RandomCrop(48, 2)]
    steps += [api.RandomApply([api.ColorJitter(0.4)], 1), api.RandomVerticalFlip(1)]
    pipeline = training(api, *steps)
    pipeline.transforms[-1] = (
        api.Normalize(0.5, 0.2) if api is transforms else api.Normalize([1], [2])
    )
    (edits,) = passes_of(fuse(pipeline), PHOTO.convert(mode))
    assert edits[:3] == ["crop", "resize", "flip_left_right"]
    assert edits[3:] == ["pad", "resize", "pad", "crop", "brightness", "flip_top_bottom"]


@pytest.mark.parametrize(
    "image",
    [PHOTO, PIXELS.copy(), v2.ToImage()(PHOTO), v2.PILToTensor()(PHOTO).contiguous()],
    ids=type,
)
def test_the_v2_recipe_on_tensors_is_one_pass(image):
    steps = [v2.ToImage(), v2.RandomCrop(70, 4), v2.RandomResizedCrop(32)]
    steps += [v2.RandomHorizontalFlip(1), v2.ToDtype(torch.float32, True), v2.Normalize(MEAN, STD)]
    assert passes_of(fuse(v2.Compose(steps)), image) == [
        ["pad", "crop", "crop", "resize", "flip_left_right"]
    ]


def test_other_steps_run_once_between_the_passes(api):
    seen = []
    pipeline = training(api, api.RandAugment(), lambda image: seen.append(image) or image)
    assert passes_of(fuse(pipeline)) == [["crop", "resize", "flip_left_right"], []]
    assert [type(image) for image in seen] == [Image.Image] * 3


def test_repr_says_what_is_fused_and_why_the_rest_is_not():
    class Blurry(transforms.Resize):
        pass

    steps = [
        transforms.RandomCrop(9),
        Blurry(8),
        transforms.Resize(8, transforms.InterpolationMode.LANCZOS),
        transforms.RandomApply([transforms.ColorJitter(0.1), transforms.AugMix()]),
        transforms.ToTensor(),
        transforms.RandomVerticalFlip(),
    ]
    assert repr(fuse(transforms.Compose(steps))).splitlines() == [
        "fuse(",
        "    RandomCrop: as it is (no faster unless next to a step that gains)",
        "    Blurry: as it is (a subclass may do anything)",
        "    Resize: as it is (its interpolation is not nearest, bilinear or bicubic)",
        "    RandomApply",
        "        ColorJitter: fused",
        "        AugMix: as it is (no kernel)",
        "    ToTensor: fused",
        "    RandomVerticalFlip: as it is (its input is no longer an 8-bit image)",
        ")",
    ]


def hook(pipeline):
    pipeline.transforms[0].register_forward_hook(lambda step, inputs, out: out.rotate(90))


CHANGES = {
    "size": lambda pipeline: setattr(pipeline.transforms[0], "size", (20, 24)),
    "bad size": lambda pipeline: setattr(pipeline.transforms[0], "size", (32.0, 32.0)),
    "p": lambda pipeline: setattr(pipeline.transforms[1], "p", 0),
    "mean": lambda pipeline: setattr(pipeline.transforms[-1], "mean", [0, 0, 0]),
    "one of the means": lambda pipeline: pipeline.transforms[-1].mean.__setitem__(1, 9.0),
    "zero std": lambda pipeline: setattr(pipeline.transforms[-1], "std", [1, 0, 1]),
    "insert": lambda pipeline: pipeline.transforms.insert(1, transforms.Pad(3)),
    "append": lambda pipeline: pipeline.transforms.append(torch.neg),
    "pop": lambda pipeline: pipeline.transforms.pop(),
    "new list": lambda pipeline: setattr(pipeline, "transforms", [transforms.ToTensor()]),
    "hook": hook,
    "forward": lambda pipeline: setattr(pipeline.transforms[1], "forward", lambda image: image),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_takes_effect(api, change):
    fused, changed = fuse(training(api)), training(api)
    fused(PHOTO)
    CHANGES[change](fused)
    CHANGES[change](changed)
    assert_same_outcome(fused, changed, PHOTO)
    with pytest.raises(AssertionError):
        assert_same_outcome(fused, training(api), PHOTO)


@pytest.mark.parametrize("holder", [np.array, torch.tensor])
def test_a_change_within_an_array_takes_effect(holder):
    mean = holder(MEAN)
    fused = fuse(transforms.Compose([transforms.ToTensor(), transforms.Normalize(mean, STD)]))
    assert passes_of(fused)
    mean += 1
    assert passes_of(fused)


def test_a_step_may_change_a_later_one(api):
    def choose_size(image):
        resize.size = [int(torch.randint(10, 60, ()))]
        return image

    resize = api.Resize(5)
    pipeline = api.Compose([choose_size, api.RandomVerticalFlip(), resize, api.PILToTensor()])
    fused = fuse(pipeline)
    for seed in range(5):
        assert_same_outcome(fused, pipeline, PHOTO, seed)


def test_the_default_dtype_is_followed():
    fused = fuse(transforms.Compose([transforms.RandomHorizontalFlip(0.3), transforms.ToTensor()]))
    try:
        for dtype in (torch.float32, torch.float64, torch.bfloat16):
            torch.set_default_dtype(dtype)
            assert passes_of(fused)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_draw_next_to_p_is_decided_as_torchvision_does(api):
    torch.manual_seed(0)
    draw = torch.rand(1).item()
    for p in (draw, draw + 1e-12, draw - 1e-12, draw + 1e-6, draw - 1e-6):
        for step in (api.RandomVerticalFlip(p), api.RandomApply([api.Pad(1)], p)):
            assert passes_of(fuse(api.Compose([step, api.Resize(9)])))


def test_modes_and_global_hooks_see_the_original(api):
    fused, called = fuse(training(api)), []
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: called.append(1)):
        assert passes_of(fused) == []
    with torch.device("cpu"):
        assert passes_of(fused) == []
    assert called
    assert passes_of(fused)


@pytest.mark.parametrize(
    "bad",
    [None, "a.jpg", Image.new("RGB", (0, 5)), np.zeros(4), torch.zeros(3, dtype=torch.uint8)],
    ids=type,
)
def test_bad_input_raises_what_the_original_raises(api, bad):
    assert_same_outcome(fuse(training(api)), training(api), bad)


@pytest.mark.parametrize("kept", [1, 0.5])
def test_a_file_is_read_when_the_original_would_read_it(api, kept):
    file = io.BytesIO()
    PHOTO.save(file, "JPEG")
    data = file.getvalue()[: int(kept * file.tell())]

    def opening(transform):
        return lambda _: transform(Image.open(io.BytesIO(data)))

    assert_same_outcome(opening(fuse(training(api))), opening(training(api)), PHOTO)


def opened(kind, image=PHOTO, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return Image.open(file)


def halved_jpeg_2000():
    image = opened("JPEG2000", PHOTO.crop((0, 0, 100, 72)))
    image.reduce = 1
    return image


def smaller_icon():
    image = opened("ICO", PHOTO.crop((0, 0, 64, 64)), sizes=[(32, 32), (64, 64)])
    image.size = 32, 32
    return image


def later_page():
    image = opened("TIFF", save_all=True, append_images=[PHOTO.convert("L").resize((60, 90))])
    image.load()
    image.seek(1)
    return image


def closed_png():
    image = opened("PNG")
    image.load()
    image.close()
    return image


FILES = {
    "halved JPEG 2000": halved_jpeg_2000,
    "rotated TIFF": lambda: opened("TIFF", tiffinfo={0x0112: 6}),
    "rotated, compressed TIFF": lambda: opened(
        "TIFF", tiffinfo={0x0112: 8}, compression="tiff_lzw"
    ),
    "smaller icon": smaller_icon,
    "later page": later_page,
    "closed PNG": closed_png,
    "WebP": lambda: opened("WEBP"),
}


@pytest.mark.filterwarnings("ignore:The transform `ToTensor")
@pytest.mark.parametrize("make", FILES.values(), ids=FILES)
def test_a_file_may_change_its_size_or_mode_as_it_loads(api, make):
    def opening(transform):
        return lambda _: transform(make())

    firsts = [api.RandomResizedCrop(16), api.Resize(20), api.CenterCrop(24), api.RandomCrop(24, 2)]
    firsts += [api.Pad(3), api.ColorJitter(0.4), api.RandomHorizontalFlip(0)]
    for steps in [[], *([first] for first in firsts), [firsts[-1], firsts[0]]]:
        original = api.Compose([*steps, api.ToTensor()])
        assert_same_outcome(opening(fuse(original)), opening(original), PHOTO)


@pytest.mark.parametrize(
    ("kind", "is_loaded", "first_edit"),
    [("JPEG", False, "crop"), ("PNG", True, "crop"), ("PNG", False, "flip_left_right")],
)
def test_only_the_step_that_loads_such_a_file_runs_as_it_is(api, kind, is_loaded, first_edit):
    fused, image = fuse(training(api)), opened(kind)
    fused(PHOTO)  # It makes its tables.
    if is_loaded:
        image.load()
    with counting_passes() as passes:
        fused(image)
    assert [edits[0] for edits in passes] == [first_edit]


def test_pillows_limit_still_holds(api, monkeypatch):
    fused = fuse(training(api))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(Image.DecompressionBombError):
        fused(PHOTO)


@pytest.mark.parametrize("side", [2**31 - 1, 2**31, 2**64])
def test_huge_sizes_raise_what_the_original_raises(api, side):
    for step in (api.Resize((side, side)), api.Pad(side)):
        pipeline = api.Compose([step, api.Resize(4)])
        assert_same_outcome(fuse(pipeline), pipeline, PHOTO)


@pytest.mark.parametrize(
    "edit",
    [
        ("crop", 0, 0, 76, 1),
        ("crop", -1, 0, 1, 1),
        ("crop", 2**31 - 1, 0, 2**31 - 1, 1),
        ("pad", *[2**31 - 1] * 4, "constant", (0, 0, 0)),
        ("pad", 100, 0, 0, 0, "reflect", (0, 0, 0)),
        ("resize", 2**31 - 1, 2**31 - 1, "bilinear", "pillow", False, 0, 0, 1, 1),
        ("resize", 0, 1, "bilinear", "pillow", False, 0, 0, 1, 1),
        ("flip_left_right",),  # The output is too small for it.
    ],
    ids=str,
)
def test_the_kernels_refuse_sizes_that_do_not_fit(edit):
    with pytest.raises(ValueError, match=r"must|too wide"):
        native.render_bytes(PIXELS, [edit], 1, 1)


def test_a_modules_chained_calls_keep_it_fused():
    original = v2.Compose([v2.Resize(8), v2.ToImage()])
    fused = fuse(original)
    assert fused.eval().to("cpu") is fused
    assert not original.training
    assert fused.state_dict() == original.state_dict()


def test_only_a_transform_can_be_fused():
    for wrong in (None, [transforms.ToTensor()], transforms.ToTensor):
        with pytest.raises(TypeError, match="fuse takes a transform"):
            fuse(wrong)
    fused = fuse(abs)
    assert fused(-2) == 2
    assert fuse(fused) is fused


def test_fusing_and_probing_draw_nothing(api, fresh_probes):
    before = random_streams()
    fused = fuse(training(api, api.RandomApply([api.ColorJitter(0.1)]), api.RandomCrop(9)))
    assert "as it is" not in repr(fused)
    assert random_streams() == before


def test_a_step_that_torchvision_does_differently_runs_as_it_is(fresh_probes, monkeypatch):
    monkeypatch.setattr(transforms.functional, "hflip", transforms.functional.vflip)
    fused = fuse(training(transforms))
    assert passes_of(fused) == [["crop", "resize"], []]
    assert "RandomHorizontalFlip: as it is (the installed Pillow or torchvision" in repr(fused)


def test_a_pillow_that_resizes_tall_images_differently_is_found_out(api, fresh_probes, monkeypatch):
    resize = Image.Image.resize

    def other_order(image, size, resample):
        if image.height > 2 * image.width:
            image = resize(image, (size[0], image.height), resample)
            return resize(image, size, resample)
        return resize(resize(image, (image.width, size[1]), resample), size, resample)

    monkeypatch.setattr(Image.Image, "resize", other_order)
    assert passes_of(fuse(training(api))) == [["flip_left_right"]]


@pytest.mark.parametrize("dumps", [pickle.dumps, cloudpickle.dumps])
def test_use_does_not_change_its_pickle(api, dumps):
    fused = fuse(training(api))
    before = dumps(fused)
    assert passes_of(fused)
    assert dumps(fused) == before
    for other in (pickle.loads(before), copy.deepcopy(fused)):
        assert other.__wrapped__ is not fused.__wrapped__
        assert passes_of(other)


def test_it_is_collected_with_a_dataset_that_it_leads_to():
    class Dataset:
        def step(self, image):
            return image

    dataset = Dataset()
    dataset.transform = fuse(training(transforms, dataset.step))
    dataset.transform(PHOTO)
    alive = weakref.ref(dataset)
    del dataset
    gc.collect()
    assert alive() is None


def test_threads_share_one(api, fresh_probes):
    pipeline = api.Compose([api.Resize(150), *training(api).transforms[1:]])
    images = [Image.fromarray(noise(90 + n, 200 - n, 3, seed=n)) for n in range(60)]
    unprobed = pickle.loads(pickle.dumps(fuse(pipeline)))
    probes.is_exact.cache_clear()
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert_same(list(threads.map(unprobed, images)), [pipeline(image) for image in images])


class Photos(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.transform(Image.fromarray(noise(50, 60, 3, seed=index))), index


@pytest.mark.parametrize("loader", [torch.utils.data.DataLoader, shmloader.DataLoader], ids=str)
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_stocks(loader, workers):
    def load(loader, transform):
        seed_everything(0)
        return list(loader(Photos(transform), 4, True, num_workers=workers)), random_streams()

    assert_same(load(loader, fuse(training(v2))), load(torch.utils.data.DataLoader, training(v2)))


@pytest.mark.parametrize("pixels", [PIXELS, PIXELS[..., 0].copy()], ids=["RGB", "L"])
def test_a_stored_image_is_read_in_place_and_not_aliased(api, pixels):
    steps = [api.RandomHorizontalFlip(0), api.PILToTensor(), api.ConvertImageDtype(torch.uint8)]
    fused, image = fuse(api.Compose(steps)), stored(Image.fromarray(pixels))
    call_on_stored(fused, image)
    with counting_passes() as passes:
        result = call_on_stored(fused, image)
    assert passes == [[]]
    assert_same(result, fused.__wrapped__(Image.fromarray(pixels)))
    assert not np.shares_memory(result.numpy(), image.as_array())


@pytest.mark.parametrize("page", list(filter(needs_torchvision, PAGES)), ids=lambda page: page.name)
def test_the_pages_that_need_torchvision_run(page, tmp_path):
    (tmp_path / "photos" / "cats").mkdir(parents=True)
    PHOTO.save(tmp_path / "photos" / "cats" / "0.jpg")
    run_page(page, tmp_path)


def test_the_example_gets_stocks_batches():
    out = run([sys.executable, ROOT / "examples" / "image_folder.py", "--photos", "16"]).stdout
    assert out.count("same batches") == 2
