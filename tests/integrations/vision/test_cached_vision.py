"""The cache keeps what a torchvision dataset loads, and its transforms stay random."""

import collections
import multiprocessing
import pickle
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.utils.data import ConcatDataset, Subset
from torchvision import datasets, transforms
from torchvision.transforms import v2

from shmloader import CachedDataset, DataLoader, fuse, get_batch_info
from shmloader._datasets import begin_read, threaded_parts
from support.compare import assert_same, random_streams, seed_everything
from support.images import counting_passes

COUNT, SIDE = 12, 128
CROP = transforms.Compose([transforms.RandomCrop(16), transforms.ToTensor()])
CENTRE = transforms.Compose([transforms.CenterCrop(16), transforms.ToTensor()])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for number in range(COUNT):
        (root / "ab"[number % 2]).mkdir(exist_ok=True)
        pixels = rng.integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(root / "ab"[number % 2] / f"{number}.jpg")
    return root


def epochs(dataset, between=lambda epoch: None, **options):
    seed_everything(0)
    loader, batches = DataLoader(dataset, 4, shuffle=True, **options), []
    for epoch in range(3):
        between(epoch)
        batches.append(list(loader))
    return (batches, random_streams()), loader.stats().cache


def check_against_uncached(dataset, directory=None, **options):
    got, cache = epochs(CachedDataset(dataset, 1e8, directory=directory), **options)
    options.pop("multiprocessing_context", None)  # Forks give the same batches, with no imports.
    assert_same(got, epochs(dataset, **options)[0])
    assert cache.hit_rate == 1
    return cache


def test_the_advised_line_gives_the_batches_of_the_dataset(root, any_workers):
    dataset = datasets.ImageFolder(root, CROP, target_transform=float)
    before = pickle.dumps(dataset)
    cache = check_against_uncached(dataset, **any_workers)
    assert pickle.dumps(dataset) == before
    assert cache.bytes < 1.1 * COUNT * SIDE * SIDE * 3


@pytest.mark.parametrize("in_file", [False, True])
def test_behind_subset_and_concat(root, in_file, tmp_path):
    rare = transforms.Compose([transforms.RandomHorizontalFlip(0.05), CENTRE])
    parts = [datasets.ImageFolder(root, each) for each in (CROP, CENTRE, rare)]
    mixture = ConcatDataset([Subset(parts[0], [5, 1, 9]), *parts[1:]])
    check_against_uncached(Subset(mixture, range(1, 26)), tmp_path if in_file else None)


def test_a_transform_that_is_not_random_is_cached_whole(root):
    assert check_against_uncached(datasets.ImageFolder(root, CENTRE)).bytes < COUNT * 4000


Views = collections.namedtuple("Views", "first second")


class TwoViews(datasets.ImageFolder):
    def __getitem__(self, index):
        image = self.loader(self.samples[index][0])
        return {"views": Views(self.transform(image), self.transform(image)), "index": index}


class Masks(datasets.VisionDataset):
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        image = Image.effect_mandelbrot((SIDE, SIDE), (-2, -2, 2, 2), index + 2)
        image, mask = self.transforms(image, image.point(lambda value: value // 2))
        return image, mask


class ByKeyword(datasets.ImageFolder):
    def __getitem__(self, index):
        return self.transform(image=np.array(self.loader(self.samples[index][0])))["image"]


def darken_in_place(image):
    image //= np.random.randint(1, 9)
    return {"image": image}


def test_subclasses_that_only_call_their_transforms(root):
    check_against_uncached(TwoViews(root, CROP))
    check_against_uncached(ByKeyword(root, darken_in_place))
    check_against_uncached(Masks(transforms=v2.Compose([v2.RandomCrop(9), v2.PILToTensor()])))
    check_against_uncached(Masks(transform=CROP, target_transform=CENTRE))


def after(change):
    class Changed(datasets.ImageFolder):
        def __getitem__(self, index):
            return change(self, *super().__getitem__(index))

    return Changed


@pytest.mark.parametrize(
    "change",
    [
        lambda _, image, label: (image * 2, label),
        lambda _, image, label: (image, image.shape[0]),
        lambda _, image, label: (image, isinstance(image, torch.Tensor)),
        lambda _, image, label: (image, type(image).__name__),
        lambda _, image, label: collections.OrderedDict(image=image),
        lambda self, image, label: (image, len(self.transform.transforms)),
    ],
)
@pytest.mark.filterwarnings("ignore:CachedDataset loads a sample each time")
def test_a_subclass_that_uses_the_result_is_refused_if_it_is_random(root, change):
    with pytest.raises(ValueError, match="freeze=True"):
        epochs(CachedDataset(after(change)(root, CROP), 1e8))
    check_against_uncached(after(change)(root, CENTRE))


def test_a_sample_whose_result_is_used_is_loaded_each_time(root):
    dataset = after(lambda _, image, label: (image * 2 if label else image, label))(root, CROP)
    (cached := CachedDataset(dataset, 1e8))[0]
    with pytest.warns(RuntimeWarning, match="uses the result"):
        assert_same(epochs(cached)[0], epochs(dataset)[0])


def test_a_transform_with_fresh_entropy_stays_random(root):
    cached = CachedDataset(
        datasets.ImageFolder(root, lambda _: np.random.default_rng().random()), 1e8
    )
    assert len({cached[0] for _ in range(5)}) == 5


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_transform_that_changes_between_epochs_is_followed(root, workers, in_place):
    def run(wrap):
        resize = transforms.Resize(8)
        steps = [*(transforms.CenterCrop(64) for _ in range(20)), resize, transforms.ToTensor()]
        dataset = datasets.ImageFolder(root, transforms.Compose(steps))

        def change(epoch):
            if epoch and in_place:
                resize.size = 8 + epoch
            elif epoch:
                dataset.transform = CROP

        return epochs(wrap(dataset), change, num_workers=workers)[0]

    assert_same(run(lambda dataset: CachedDataset(dataset, 1e8)), run(lambda dataset: dataset))


def test_a_transform_that_follows_a_shared_value_is_followed(root):
    def run(wrap):
        side = multiprocessing.Value("i", 8)
        resize = transforms.Lambda(lambda image: image.resize((side.value, side.value)))
        dataset = datasets.ImageFolder(root, transforms.Compose([resize, transforms.ToTensor()]))

        def change(epoch):
            side.value = 8 + epoch

        return epochs(wrap(dataset), change, num_workers=1, persistent_workers=True)[0]

    assert_same(run(lambda dataset: CachedDataset(dataset, 1e8)), run(lambda dataset: dataset))


def test_a_subclass_that_follows_its_batch_is_refused_with_a_fixed_transform_too(root):
    class Turned(datasets.ImageFolder):
        def __getitem__(self, index):
            image = self.loader(self.samples[index][0])
            return self.transform(image.rotate(90 * get_batch_info().epoch))

    with pytest.raises(ValueError, match="now gives another sample"):
        epochs(CachedDataset(Turned(root, CENTRE), 1e8), num_workers=1)


def test_a_transform_that_counts_its_calls_is_applied_at_each_read(root):
    class WarmUp:
        calls = 0

        def __call__(self, image):
            self.calls += 1
            return CENTRE(image) * (self.calls > 2 * COUNT)

    batches, _ = epochs(CachedDataset(datasets.ImageFolder(root, WarmUp()), 1e8))[0]
    assert all(image.any() for images, _ in batches[-1] for image in images)


def test_a_full_cache_and_a_frozen_one(root):
    dataset = datasets.ImageFolder(root, CROP)
    got, cache = epochs(CachedDataset(dataset, 200_000))
    assert_same(got, epochs(dataset)[0])
    assert cache.is_full and 0 < cache.hit_rate < 1
    frozen = CachedDataset(dataset, 1e8, freeze=True)
    assert_same(frozen[3], frozen[3])
    assert frozen.classes == ["a", "b"]


def test_the_first_step_of_a_read_runs_no_transform(root):
    cached = CachedDataset(datasets.ImageFolder(root, CROP), 1e8)
    before = random_streams()
    begun = [begin_read(cached, index) for index in range(COUNT)]
    assert random_streams() == before
    assert [each.finish()[0].shape for each in begun] == [(3, 16, 16)] * COUNT
    assert all(each is not CROP for each in vars(*threaded_parts(cached)).values())


@pytest.mark.parametrize("options", [{}, {"fetch_concurrency": 4}, {"num_workers": 2}], ids=str)
@pytest.mark.parametrize("in_file", [False, True])
def test_with_fuse_and_on_threads(root, options, in_file, tmp_path):
    directory = tmp_path if in_file else None
    cached = CachedDataset(datasets.ImageFolder(root, fuse(CROP)), 1e8, directory=directory)
    got, cache = epochs(cached, **options)
    want, _ = epochs(datasets.ImageFolder(root, CROP), num_workers=options.get("num_workers", 0))
    assert_same(got, want)
    assert cache.hit_rate == 1


def test_a_hit_gives_a_fused_transform_the_stored_pixels(root, monkeypatch):
    cached = CachedDataset(datasets.ImageFolder(root, fuse(CROP)), 1e8)
    for _ in range(9):  # The first hits are checked.
        cached[2]
    monkeypatch.setattr(Image.Image, "frombytes", None)  # No image is made.
    with counting_passes() as passes:
        cached[2]
    assert passes == [["crop"]]


def upright_photos(folder):
    (folder / "class").mkdir()
    (exif := Image.Exif())[0x0112] = 6
    for number in range(4):
        Image.effect_noise((80, 40), 50).convert("RGB").save(
            folder / f"class/{number}.jpg", exif=exif
        )
    return folder


@pytest.mark.parametrize(
    "first", [transforms.Resize(20), transforms.Resize(40), transforms.RandomApply([CENTRE], 0)]
)
def test_a_fused_hit_keeps_a_photos_info(tmp_path, first):
    steps = [first, ImageOps.exif_transpose, transforms.RandomVerticalFlip(), transforms.ToTensor()]
    dataset = datasets.ImageFolder(upright_photos(tmp_path), fuse(transforms.Compose(steps)))
    assert dataset[0][0].shape[1] == 2 * dataset[0][0].shape[2]
    check_against_uncached(dataset)


def test_a_hit_goes_through_a_wrapper_that_passes_attributes_on(root):
    class Doubled:
        def __call__(self, image):
            return torch.stack([fused(image), fused(image)])

        def __getattr__(self, name):
            return getattr(fused, name)

    fused = fuse(CROP)
    check_against_uncached(datasets.ImageFolder(root, Doubled()))


@pytest.mark.parametrize("in_file", [False, True])
def test_a_transform_may_ask_for_a_smaller_decoding(root, in_file, tmp_path):
    def smaller(image):
        image.draft("RGB", (side := random.choice([16, 32, 64]), side))
        return image

    dataset = datasets.ImageFolder(root, transforms.Compose([smaller, CROP]), loader=Image.open)
    check_against_uncached(dataset, tmp_path if in_file else None)


def test_transforms_are_set_through_the_cache(root):
    cached = CachedDataset(dataset := datasets.ImageFolder(root, CENTRE), 1e8)
    epochs(cached)
    assert cached.transform is CENTRE
    cached.transform, cached.target_transform = CROP, lambda label: label + 10
    assert dataset.transform is CROP
    assert_same(epochs(cached)[0], epochs(dataset)[0])


def test_a_new_attribute_reaches_the_copy_that_loads(root):
    cached = CachedDataset(dataset := datasets.ImageFolder(root, CROP), 1e8)
    epochs(cached)
    dataset.loader = lambda path: Image.open(path).convert("L")
    with pytest.raises(ValueError, match="now gives another sample"):
        epochs(cached)


def test_a_subclass_that_substitutes_its_first_sample_stays_split(root):
    class Substitutes(datasets.ImageFolder):
        def __getitem__(self, index):
            return super().__getitem__(index or random.randrange(1, COUNT))

    dataset = Substitutes(root, CROP)
    with pytest.warns(RuntimeWarning, match="drew random numbers"):
        (cached := CachedDataset(dataset, 1e8))[0]
    got, cache = epochs(cached)
    assert_same(got, epochs(dataset)[0])
    assert cache.hits == COUNT - 1


@pytest.mark.parametrize("is_training", [False, True])
def test_timm_builds_its_loader_on_a_cache(root, is_training):
    from timm.data import ImageDataset, create_loader

    def batches(dataset):
        seed_everything(0)
        options = {"use_prefetcher": False, "num_workers": 0, "persistent_workers": False}
        loader = create_loader(dataset, (3, 32, 32), 4, is_training, **options)
        return [list(loader) for _ in range(3)]

    cached = CachedDataset(ImageDataset(str(root)), 1e8)
    assert_same(batches(cached), batches(ImageDataset(str(root))))
    assert epochs(cached)[1].hit_rate == 1
    check_against_uncached(ImageDataset(str(root), transform=CROP))


@pytest.mark.parametrize("version", [None, "1"])
def test_equal_folders_share_a_file(root, version, tmp_path):
    from timm.data import ImageDataset

    for make in (datasets.ImageFolder, ImageDataset):
        first = CachedDataset(
            make(str(root), transform=CROP), 1e8, directory=tmp_path, version=version
        )
        epochs(first, num_workers=1)
        second = CachedDataset(
            make(str(root), transform=CROP), 1e8, directory=tmp_path, version=version
        )
        list(loader := DataLoader(second, 4))
        assert loader.stats().cache.hit_rate == 1


def test_an_edited_file_of_timms_dataset_is_loaded_again(tmp_path):
    from timm.data import ImageDataset

    (folder := tmp_path / "photos/class").mkdir(parents=True)
    for number in range(9):
        Image.new("RGB", (4, 4)).save(folder / f"{number}.png")
    cached = CachedDataset(ImageDataset(str(folder.parent)), 1e6, directory=tmp_path / "cache")
    list(DataLoader(cached, collate_fn=len))
    Image.new("RGB", (5, 5)).save(folder / "7.png")
    assert cached[7][0].size == (5, 5)


def test_a_fused_and_cached_folder_under_spawn(root):
    options = {"num_workers": 1, "persistent_workers": True}
    cached = CachedDataset(datasets.ImageFolder(root, fuse(CROP)), 1 << 30)
    got, _ = epochs(cached, multiprocessing_context="spawn", **options)
    assert_same(got, epochs(datasets.ImageFolder(root, CROP), **options)[0])
