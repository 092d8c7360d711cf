import asyncio
import base64
import contextlib
import copy
import io
import json
import pickle
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from torch.utils.data import ConcatDataset, Subset

from shmloader import CachedDataset, DataLoader, WorkerDiedError
from shmloader._base import digest
from shmloader._datasets import begin_read, begin_reads
from support.compare import assert_same
from support.datasets import LARGE, Computed, Later, Sharded, filled, identity, is_filled
from support.processes import baseline, descriptors, shared_file_bytes

SAMPLE_BYTES = LARGE * 4


class Counted(Computed):
    """Counts its loads in memory that every worker shares."""

    def __init__(self, length, function):
        super().__init__(length, function)
        self.loads = torch.zeros(length, dtype=torch.int32).share_memory_()

    def __getitem__(self, index):
        self.loads[index] += 1
        return self.function(index)


def is_right(batches):
    return all(is_filled(batch, n) for n, batch in enumerate(batches))


def test_one_copy_serves_every_worker_epoch_and_loader(any_workers, transport):
    cached = CachedDataset(source := Counted(12, filled), 1 << 30)
    ours = DataLoader(cached, 2, **any_workers)
    assert is_right(ours)
    first, loads = ours.stats().cache, source.loads.tolist()
    assert set(loads) == {1, 2} and loads.count(2) <= 6  # Each process checks three misses.
    assert is_right(torch.utils.data.DataLoader(cached, 2, **any_workers))
    assert is_right(again := DataLoader(ConcatDataset([Subset(cached, range(12))]), 2))
    checked_hits = source.loads.sum() - sum(loads)
    assert 2 <= checked_hits <= 12  # From one to four for each epoch of each process.
    assert (first.hit_rate, first.misses, first.samples, ours.stats().cache) == (0, 12, 12, first)
    assert 12 * SAMPLE_BYTES < first.bytes < 1.01 * 12 * SAMPLE_BYTES
    assert "100% of 12 reads were hits" in str(again.stats())
    assert DataLoader(source).stats().cache is None


def test_when_full_it_keeps_what_it_has_and_commits_no_more(transport):
    before = baseline(shared_file_bytes)
    cached = CachedDataset(source := Counted(40, filled), 11 * SAMPLE_BYTES)
    assert shared_file_bytes() - before <= 8192
    for _ in range(3):
        assert is_right(loader := DataLoader(cached, 2))
    assert source.loads.tolist()[4:] == [1] * 6 + [3] * 30  # The first are checked.
    assert loader.stats().cache.hit_rate == 0.25
    assert "is full" in str(loader.stats())
    assert shared_file_bytes() - before <= 11 * SAMPLE_BYTES + 8192


def test_a_transform_runs_at_every_read_and_may_work_in_place():
    table, array = torch.zeros(4, LARGE), np.zeros((4, 3))

    def transform(sample):
        sample[0].add_(1), sample[2].append(0)
        sample[1][:] += 1
        return sample[0].max().item(), sample[1].max(), len(sample[2]), torch.rand(1).item()

    cached = CachedDataset(Computed(4, lambda i: (table[i], array[i], [])), 1e9, transform)
    reads = [cached[index] for index in (1, 1, -3, np.int64(1), torch.tensor(1))]
    assert {read[:3] for read in reads} == {(1, 1, 1)}
    assert len(set(reads)) == 5
    assert not table.any() and not array.any()


def test_a_cache_that_is_too_small_for_one_sample_says_that_it_is_full():
    assert is_right(loader := DataLoader(CachedDataset(Computed(4, filled), 1000), 2))
    assert loader.stats().cache.is_full


def is_hit(cached, index):
    list(loader := DataLoader(cached, sampler=[index], collate_fn=len))
    return loader.stats().cache.hits == 1


def gradient(mode="RGB"):
    return Image.linear_gradient("L").convert(mode)


def reopened(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return Image.open(file)


def tags():
    (exif := Image.Exif())[270] = "a description"
    return exif


def with_alpha():
    return Image.new("RGBA", (4, 4), (200, 0, 0, 90)).quantize()


IMAGES = {
    **{mode: lambda mode=mode: gradient(mode) for mode in ("1", "L", "P", "F", "I;16", "CMYK")},
    "palette with alpha": with_alpha,
    "PNG with alpha": lambda: reopened(with_alpha(), "PNG"),
    "GIF": lambda: reopened(gradient("P"), "GIF", transparency=3),
    **{
        kind: lambda kind=kind: reopened(gradient(), kind, exif=tags())
        for kind in ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "PPM")
    },
}


@pytest.mark.parametrize("name", IMAGES)
def test_a_pil_image_is_kept_whole(name):
    def look(image):
        pixels = image.tobytes(), image.convert("RGBA").tobytes(), image.getpalette(None)
        details = [dict(getattr(image, name, {})) for name in ("tag_v2", "quantization", "text")]
        image.copy().save(io.BytesIO(), "TIFF")
        form = type(image), image.format, image.mode, getattr(image, "n_frames", None)
        return form, pixels, details, dict(image.getexif()), image.info

    cached = CachedDataset(Computed(1, lambda _: IMAGES[name]()), 1 << 20)
    copying = CachedDataset(cached.dataset, 1 << 20, look)
    assert [look(cached[0]), look(cached[0]), copying[0]] == [look(IMAGES[name]())] * 3
    assert is_hit(cached, 0)


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "PNG", "WEBP"])
def test_an_image_with_several_frames_is_loaded_each_time(kind):
    def shades(image):
        return [frame.convert("L").getpixel((0, 0)) for frame in ImageSequence.Iterator(image)]

    first, *others = (Image.new("L", (4, 4), shade) for shade in (0, 100, 200))
    options = {"save_all": True, "append_images": others, "lossless": True}
    cached = CachedDataset(Computed(1, lambda _: reopened(first, kind, **options)), 1e6, shades)
    with pytest.warns(RuntimeWarning, match="several frames"):
        assert [cached[0], cached[0]] == [[0, 100, 200]] * 2


class Labelled(torch.Tensor):
    pass


@pytest.mark.parametrize("size", [4, 256])
@pytest.mark.parametrize("in_file", [False, True])
def test_a_hit_has_the_strides_and_attributes_of_a_miss_and_is_its_own(size, in_file, tmp_path):
    def make(_):
        cube = torch.arange(3.0 * size * size).view(3, size, size)
        labelled, noted = cube[0].clone().as_subclass(Labelled), cube[1].clone()
        labelled.note = noted.note = "kept"
        array = cube.numpy()
        dense = cube.permute(1, 2, 0), array.transpose(1, 2, 0), np.asfortranarray(array)
        others = cube[:, ::2], array[::-1], array.astype(">i4"), array.astype("M8[s]"), cube[:0]
        return dense, others, (labelled, noted), np.zeros(size, "i1,f4"), np.array(2.5)

    cached = CachedDataset(Computed(1, make), 1e8, directory=tmp_path if in_file else None)
    cached[0]
    for _ in range(2):
        assert_same(hit := cached[0], want := make(0))
        assert hit[0][0].stride() == want[0][0].stride()
        assert [each.strides for each in hit[0][1:]] == [each.strides for each in want[0][1:]]
        assert [each.note for each in hit[2]] == ["kept"] * 2
        for each in hit[0]:
            each += 1
    assert is_hit(cached, 0)


def test_whatever_a_batch_can_hold():
    def make(_):
        grid = torch.arange(16.0).view(4, 4)
        return {
            "a": [grid.t(), grid.to_sparse(), grid.bfloat16()],
            1: (np.array(["x"]), b"y" * 99_999, None),
        }

    cached = CachedDataset(Computed(1, make), 1 << 20)
    assert_same([cached[0], cached[0]], [make(0)] * 2)
    assert is_hit(cached, 0)


def test_classes_that_spawned_workers_got_by_value():
    class Row:
        pass

    cached = CachedDataset(Computed(2, lambda _: Row()), 1 << 20)
    options = {"num_workers": 2, "multiprocessing_context": "forkserver"}
    for order in ([0, 1], [1, 0]):
        assert [type(row) for row in DataLoader(cached, None, sampler=order, **options)] == [
            Row
        ] * 2
    assert type(cached[0]) is Row
    assert is_hit(cached, 1)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Computed, Later])
def test_with_concurrency(kind, workers):
    cached = CachedDataset(kind(60, filled), 1 << 30)
    loader = DataLoader(cached, 2, num_workers=workers, fetch_concurrency=8)
    assert is_right(loader) and is_right(loader)
    assert loader.stats().cache.hit_rate == 1


def test_what_cannot_be_kept_is_loaded_each_time_with_a_warning():
    for dataset, index in (([threading.Lock()], 0), ({"key": 1}, "key")):
        cached = CachedDataset(dataset, 1 << 20)
        with pytest.warns(RuntimeWarning, match="loads a sample each time") as caught:
            assert [cached[index], cached[index]] == [dataset[index]] * 2
        assert len(caught) == 1
    for index in (1, -2, 2**70):
        with pytest.raises(IndexError):
            CachedDataset([0], 1 << 20)[index]


def test_workers_that_are_killed_while_they_write_leave_no_torn_entry():
    cached = CachedDataset(
        Computed(300, lambda index: torch.full((1 << 18,), index + 1.0)), 1 << 30
    )
    for attempt in range(12):
        batches = iter(
            DataLoader(cached, 8, sampler=range(attempt * 24, 300), num_workers=2, collate_fn=len)
        )
        next(batches), time.sleep(attempt / 4000)
        for worker in batches._workers:
            worker.kill()
        with contextlib.suppress(WorkerDiedError):
            list(batches)
    assert all(cached[index].eq(index + 1).all() for index in range(300))


def test_copies_start_empty_and_nothing_is_left():
    before = baseline(descriptors)
    cached = CachedDataset([[1], [2]], 1 << 20, tuple)
    assert list(DataLoader(cached, None)) == [[1], [2]]
    for twin in (copy.deepcopy(cached), pickle.loads(pickle.dumps(cached))):
        twin.dataset[0] = [5]
        assert (twin[0], cached[0]) == ((5,), (1,))
    assert descriptors() == before + 2
    del cached, twin
    assert descriptors() == before


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ((range(2), -1), "max_bytes"),
        ((range(2), "1G"), "max_bytes"),
        ((range(2), 0.5), "max_bytes"),
        ((range(2), 9, 3), "transform"),
        ((Sharded(2, identity), 9), "IterableDataset"),
        ((iter(()), 9), "__getitem__"),
    ],
)
def test_bad_arguments_are_refused(arguments, name):
    with pytest.raises((TypeError, ValueError), match=name):
        CachedDataset(*arguments)


def test_a_cache_of_an_async_dataset_is_async_on_a_hit_too():
    cached = CachedDataset(Later(2, identity), 1 << 20, str)
    assert [asyncio.run(cached[1]) for _ in range(2)] == ["1", "1"]


@pytest.mark.parametrize("max_bytes", [0, 13_000])
def test_a_transform_in_place_leaves_the_source_alone_when_the_cache_is_full(max_bytes):
    cached = CachedDataset(source := torch.zeros(8, 1000), max_bytes, lambda row: row.add_(1))
    assert [cached[index][0].item() for index in [*range(8)] * 3] == [1] * 24
    assert not source.any()


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"freeze": "no"}, "freeze"),
        ({"directory": 3}, "directory"),
        ({"directory": ""}, "directory"),
        ({"version": "1"}, "needs a directory"),
        ({"directory": "unused", "version": 1}, "version"),
    ],
)
def test_bad_options_are_refused(options, name):
    with pytest.raises((TypeError, ValueError), match=name):
        CachedDataset(range(2), 9, **options)


def test_released_pickles_open_and_read():
    stored = json.loads((Path(__file__).parents[1] / "fixtures/cached-dataset-1.json").read_text())
    opened = {name: pickle.loads(base64.b64decode(text)) for name, text in stored.items()}
    for _ in range(2):
        assert list(opened["with a transform"]) == [(1, 2), (3,), (4, 5, 6)]
        assert [asyncio.run(opened["async"][index]) for index in range(3)] == [0, 1, 2]
        assert [batch.tolist() for batch in opened["in a loader"]] == [[0, 1], [2, 3]]
    assert opened["in a loader"].stats().cache.hit_rate == 1


def test_reading_does_not_change_its_pickle():
    cached = CachedDataset(Computed(4, float), 1 << 20)
    before = digest(cached), pickle.dumps(cached)
    assert [cached[index] for index in (0, 1, 0)] == [0, 1, 0]
    assert (digest(cached), pickle.dumps(cached)) == before


def test_public_attributes_read_through():
    dataset = Computed(4, float)
    dataset.classes, dataset._private, dataset.state_dict = ["cat"], 1, dict
    cached = CachedDataset(dataset, 1 << 20)
    assert cached.classes is dataset.classes
    for name in ("_private", "missing", "state_dict", "__getitems__"):
        assert not hasattr(cached, name)


def test_attributes_write_through_as_they_read_through():
    dataset = Computed(4, float)
    dataset.classes, dataset._private, dataset.transform = ["cat"], 1, "the dataset's"
    plain, transforming = CachedDataset(dataset, 1e6), CachedDataset(dataset, 1e6, str)
    assert (plain.transform, transforming.transform) == ("the dataset's", str)
    plain.classes, plain._private, plain.note, plain.transform = ["dog"], 2, "new", "replaced"
    transforming.transform = int
    assert (dataset.classes, dataset._private, dataset.transform) == (["dog"], 1, "replaced")
    assert (plain.note, hasattr(dataset, "note")) == ("new", False)
    assert [type(each[1]) for each in (plain, copy.deepcopy(plain), transforming)] == [
        float,
        float,
        int,
    ]


def test_the_transform_is_the_caches_own_if_the_dataset_has_none():
    cached = CachedDataset(range(4), 1e6)
    assert cached.transform is None
    cached.transform = str
    assert cached[1] == "1"


def test_a_subset_whose_indices_change_gives_its_new_samples():
    cached = CachedDataset(subset := Subset(Computed(9, float), [0, 1, 2]), 1 << 20)
    assert [cached[index] for index in range(3)] == [0, 1, 2]
    subset.indices = [7, 1, 8, 3]
    with pytest.warns(RuntimeWarning, match="range"):
        assert [cached[index] for index in range(4)] == [7, 1, 8, 3]


class Table(Computed):
    def __init__(self, length, function):
        super().__init__(length, function)
        self.asked = []

    def __getitems__(self, indices):
        self.asked.append(list(indices))
        return self.function(indices)

    def __getitem__(self, index):
        return self.function([index])[0]


def test_a_bulk_read_asks_for_the_missing_samples_at_once():
    cached = CachedDataset(Subset(table := Table(40, list), range(10, 40)), 1 << 20, str)
    list(DataLoader(cached, 5, sampler=range(0, 30, 2)))
    table.asked.clear()
    batches = list(DataLoader(Subset(cached, range(20)), 10))
    assert batches == [list(map(str, range(at, at + 10))) for at in (10, 20)]
    unchecked = [indices for indices in table.asked if len(indices) > 1]
    assert unchecked == [list(range(11, 20, 2)), list(range(21, 30, 2))]


def test_a_bulk_read_that_is_no_list_of_samples_is_passed_on():
    cached = CachedDataset(Table(4, lambda indices: {"x": indices}), 1 << 20)
    with pytest.warns(RuntimeWarning, match="__getitems__"):
        for _ in range(2):
            batches = list(DataLoader(cached, 2, collate_fn=identity))
            assert batches == [{"x": [0, 1]}, {"x": [2, 3]}]


def test_a_bulk_read_into_one_buffer_survives_its_second_load():
    buffer = np.zeros((4, 1))

    def fill(indices):
        buffer[: len(indices), 0] = indices
        return list(buffer[: len(indices)])

    loader = DataLoader(CachedDataset(Table(8, fill), 1 << 20), 4)
    assert [torch.cat(list(loader)).flatten().tolist() for _ in range(2)] == [list(range(8))] * 2


def test_a_bulk_read_that_pads_to_the_longest_is_refused():
    table = Table(4, lambda indices: [[index] * max(indices) for index in indices])
    with pytest.raises(ValueError, match="transform="):
        list(DataLoader(CachedDataset(table, 1 << 20), 4, sampler=[3, 2, 1, 0]))


def test_a_read_in_two_steps_transforms_in_the_second():
    seen = []

    def note(sample):
        seen.append(sample)
        return -sample

    cached = CachedDataset(Table(6, list), 1 << 20, note)
    one = begin_read(ConcatDataset([[9], Subset(cached, [4, 5])]), 2)
    many = begin_reads(Subset(cached, [3, 2, 1]), [0, 2])
    later = asyncio.run(begin_read(CachedDataset(Later(3, identity), 1 << 20, note), 2))
    assert seen == []
    assert (many.finish(), one.finish(), later.finish()) == ([-3, -1], -5, -2)
    assert begin_read(ConcatDataset([[9], cached]), 0) == 9


def damaged(kind):
    pixels = np.random.default_rng(0).integers(256, size=(96, 96, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    data, middle = file.getvalue(), file.tell() // 2
    is_cut = kind != "PNG"
    return data[:middle] if is_cut else data[:middle] + bytes(400) + data[middle + 400 :]


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "BMP"])
@pytest.mark.parametrize("max_bytes", [0, 1e6])
@pytest.mark.filterwarnings("ignore:CachedDataset loads a sample each time")
def test_a_damaged_image_raises_where_it_would_without_the_cache(kind, max_bytes):
    dataset = Computed(1, lambda _: Image.open(io.BytesIO(damaged(kind))))
    with pytest.raises(OSError) as uncached:
        dataset[0].load()
    plain, decoding = (CachedDataset(dataset, max_bytes, each) for each in (None, np.array))
    for _ in range(3):
        for read in (plain[0].load, lambda: decoding[0]):
            with pytest.raises(OSError) as caught:
                read()
            assert str(caught.value) == str(uncached.value)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_jpeg_is_decoded_when_it_would_be_without_the_cache(is_loaded):
    def load(_):
        image = reopened(gradient(), "JPEG")
        if is_loaded:
            image.load()
        return image

    def shrink(image):
        image.draft("L", (64, 64))
        return image.mode, image.size, image.tobytes()

    cached = CachedDataset(Computed(1, load), 1e6, shrink)
    assert [cached[0] for _ in range(9)] == [shrink(load(0))] * 9
    assert is_hit(cached, 0)
