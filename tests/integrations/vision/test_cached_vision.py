"""The cache keeps what a torchvision dataset loads, and its transforms stay random."""

import collections
import multiprocessing
import pickle
import re

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torchvision import datasets, transforms
from torchvision.transforms import v2

import shmloader  # noqa: F401
from shmloader import CachedDataset, DataLoader, fuse, get_batch_info
from shmloader._base import machine
from shmloader._datasets import begin_read, estimate_cache_bytes, threaded_parts
from support.compare import assert_same, random_streams, seed_everything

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
    assert_same(got, epochs(dataset, **options)[0])
    assert cache.hit_rate == 1
    return cache


def test_the_advised_line_gives_the_batches_of_the_dataset(root, any_workers):
    dataset = datasets.ImageFolder(root, CROP, target_transform=float)
    before = pickle.dumps(dataset)
    cache = check_against_uncached(dataset, **any_workers)
    assert pickle.dumps(dataset) == before
    assert cache.bytes <= estimate_cache_bytes(dataset) < 1.1 * COUNT * SIDE * SIDE * 3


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


def test_a_hit_gives_a_fused_transform_the_stored_pixels(root):
    class Fused:
        def __call__(self, image):
            return "image", np.array(image), torch.rand(1)

        def _from_pixels(self, pixels):
            assert not pixels.flags.writeable and not pixels.flags.owndata
            return "pixels", pixels.copy(), torch.rand(1)

    cached = CachedDataset(datasets.ImageFolder(root, Fused()), 1e8)
    (miss, _), (hit, _) = cached[2], cached[2]
    assert (miss[0], hit[0]) == ("image", "pixels")
    assert_same(hit[1], miss[1])


def test_the_verdict_names_a_caches_transform_until_it_is_fused(root):
    def verdict():
        list(loader := DataLoader(cached, 8, sampler=[*range(COUNT)] * 8))
        return loader.stats().verdict

    cached = CachedDataset(datasets.ImageFolder(root, CROP), 1 << 30)
    assert "around `dataset.dataset.transform`" in verdict()
    cached.dataset.transform = fuse(CROP)  # Its `transforms` still holds the original.
    assert "fuse" not in verdict()


def test_the_verdict_names_fuse_and_a_cache_that_can_be_pasted(root, monkeypatch):
    def verdict(transform):
        dataset = Subset(datasets.ImageFolder(root, transform), [*range(COUNT)] * 8)
        list(loader := DataLoader(dataset, 8))
        return dataset, loader.stats().verdict

    monkeypatch.setattr(machine, "cores", lambda: 1)
    dataset, text = verdict(CROP)
    assert "`shmloader.fuse(...)` around `dataset.dataset.transform`" in text
    assert "fuse" not in verdict(fuse(CROP))[1]
    cached = eval(re.search(r"`(shmloader.CachedDataset.*?)`", text)[1], globals(), locals())
    got, cache = epochs(cached)
    assert_same(got, epochs(dataset)[0])
    assert (cache.hit_rate, cache.is_full) == (1, False)


def test_a_fused_and_cached_folder_under_spawn(root):
    options = {"num_workers": 1, "persistent_workers": True}
    cached = CachedDataset(datasets.ImageFolder(root, fuse(CROP)), 1 << 30)
    got, _ = epochs(cached, multiprocessing_context="spawn", **options)
    assert_same(got, epochs(datasets.ImageFolder(root, CROP), **options)[0])
