"""The image recipes that people train with, each in a dataset such as they write.

To profile one, call `write_files(folder)` once, and then:

    recipe = RECIPES["timm"]
    dataset = recipe.dataset(folder)
    batch = recipe.collate([dataset[index] for index in range(recipe.batch_size)])
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import timm.data
import torch
from PIL import Image, ImageDraw
from torch.utils.data import Dataset, default_collate
from torchvision import datasets, io, models, transforms, tv_tensors
from torchvision.transforms import InterpolationMode, v2

from bench import real_workloads
from shmloader import CachedDataset

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or importing it asks the internet for news.

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
JITTER = 0.4, 0.4, 0.4, 0.1
CLASSES, PER_CLASS = 1000, 16
_SIZE = 500, 375
_VIEWS = [(224, (0.4, 1.0))] * 2 + [(96, (0.05, 0.4))] * 8  # A side and a range of areas.

Transform = Callable[..., Any]


def _boxes(seed: int) -> list[list[int]]:
    """Seven objects, as in an average photo of COCO."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(30, 250, (7, 2))
    corners = rng.integers(_SIZE - sizes)
    return np.hstack([corners, corners + sizes]).tolist()


def _ellipses(boxes: list[list[int]]) -> Image.Image:
    mask = Image.new("L", _SIZE)
    for label, box in enumerate(boxes, 1):
        ImageDraw.Draw(mask).ellipse(box, label)
    return mask


def write_files(folder: Path) -> None:
    """Writes the JPEG photos, with a PNG mask beside each, and links to them by class."""
    for index, path in enumerate(real_workloads.photos(folder).paths):
        _ellipses(_boxes(index)).save(path.with_suffix(".png"))
    for index, path in enumerate(sorted(folder.glob("*.jpg"))):
        (label := folder / "classes" / f"{index // PER_CLASS:04}").mkdir(
            parents=True, exist_ok=True
        )
        (label / path.name).symlink_to(path)


class Photos(Dataset[Any]):
    def __init__(self, folder: Path, transform: Transform) -> None:
        self.paths, self.transform = sorted(folder.glob("*.jpg")), transform

    def __len__(self) -> int:
        return len(self.paths)

    def decode(self, index: int) -> Any:
        return Image.open(self.paths[index]).convert("RGB")

    def __getitem__(self, index: int) -> Any:
        return self.transform(self.decode(index)), index // PER_CLASS


class Segmentation(Photos):
    def decode(self, index: int) -> Any:
        mask = Image.open(self.paths[index].with_suffix(".png"))
        return super().decode(index), tv_tensors.Mask(mask)

    def __getitem__(self, index: int) -> Any:
        return self.transform(*self.decode(index))


class Detection(Photos):
    """Draws the instance masks at each read, as COCO's are drawn from polygons."""

    def decode(self, index: int) -> Any:
        return tv_tensors.Image(io.decode_image(str(self.paths[index]), io.ImageReadMode.RGB))

    def __getitem__(self, index: int) -> Any:
        image, boxes = self.decode(index), _boxes(index)
        target = {
            "boxes": tv_tensors.BoundingBoxes(
                boxes, format="XYXY", canvas_size=image.shape[-2:], dtype=torch.float32
            ),
            "labels": torch.arange(1, len(boxes) + 1),
            "masks": tv_tensors.Mask(np.stack([_ellipses([box]) for box in boxes])),
        }
        return self.transform(image, target)


class OpenCvPhotos(Photos):
    """Decodes with OpenCV, which is the fastest way to the arrays that albumentations takes."""

    def decode(self, index: int) -> Any:
        import cv2

        return cv2.imread(str(self.paths[index]), cv2.IMREAD_COLOR_RGB)


class OpenCvSegmentation(OpenCvPhotos):
    def __getitem__(self, index: int) -> Any:
        mask = np.array(Image.open(self.paths[index].with_suffix(".png")))
        sample = self.transform(image=self.decode(index), mask=mask)
        return sample["image"], sample["mask"].long()


class DecodingAlone(Dataset[int]):
    def __init__(self, dataset: Photos) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> int:
        self.dataset.decode(index)
        return index


class MultiCrop:
    def __init__(self, views: list[Transform]) -> None:
        self.views = views

    def __call__(self, image: Any) -> list[Any]:
        return [view(image) for view in self.views]


def _to_normalized() -> list[Transform]:
    return [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]


def _imagenet_train(folder: Path) -> Photos:
    steps = [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(MEAN, STD),
    ]
    return Photos(folder, transforms.Compose(steps))


def _cached(folder: Path) -> CachedDataset:
    transform = _imagenet_train(folder).transform
    decoded = Photos(folder, lambda image: image)
    return CachedDataset(decoded, 1 << 30, lambda sample: (transform(sample[0]), sample[1]))


def _cached_folder(folder: Path) -> CachedDataset:
    photos = _imagenet_train(folder)
    same = datasets.ImageFolder(folder / "classes", photos.transform)
    return CachedDataset(same, 1 << 30)


def _timm(folder: Path) -> Photos:
    transform = timm.data.create_transform(
        224, is_training=True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.25
    )
    return Photos(folder, transform)


def _reference(folder: Path) -> Photos:
    steps = [
        v2.RandomResizedCrop(176),
        v2.RandomHorizontalFlip(),
        v2.TrivialAugmentWide(interpolation=InterpolationMode.BILINEAR),
        *_to_normalized(),
        v2.RandomErasing(0.1),
        v2.ToPureTensor(),
    ]
    return Photos(folder, v2.Compose(steps))


_MIX = v2.RandomChoice([v2.MixUp(alpha=0.2, num_classes=CLASSES), v2.CutMix(num_classes=CLASSES)])


def _collate_and_mix(samples: list[Any]) -> Any:
    return _MIX(*default_collate(samples))


def _preset(folder: Path) -> Photos:
    return Photos(folder, models.ResNet50_Weights.IMAGENET1K_V2.transforms())


def _multi_crop(folder: Path) -> Photos:
    def view(side: int, scale: tuple[float, float]) -> Transform:
        steps = [
            v2.RandomResizedCrop(side, scale, interpolation=InterpolationMode.BICUBIC),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            v2.RandomGrayscale(0.2),
            v2.RandomApply([v2.GaussianBlur(9, (0.1, 2.0))], 0.5),
            v2.RandomSolarize(128, 0.2),
        ]
        return v2.Compose([*steps, *_to_normalized()])

    return Photos(folder, MultiCrop([view(*each) for each in _VIEWS]))


def _segmentation(folder: Path) -> Photos:
    steps = [
        v2.RandomResizedCrop(384),
        v2.RandomHorizontalFlip(),
        v2.ColorJitter(*JITTER),
        v2.ToImage(),
        v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}, scale=True),
        v2.Normalize(MEAN, STD),
        v2.ToPureTensor(),
    ]
    return Segmentation(folder, v2.Compose(steps))


def _detection(folder: Path) -> Photos:
    steps = [
        v2.RandomPhotometricDistort(),
        v2.RandomZoomOut(fill={tv_tensors.Image: (123, 117, 104), "others": 0}),
        v2.RandomIoUCrop(),
        v2.RandomHorizontalFlip(),
        v2.SanitizeBoundingBoxes(),
        v2.ToDtype(torch.float32, scale=True),
        v2.ToPureTensor(),
    ]
    return Detection(folder, v2.Compose(steps))


def _collate_as_tuples(samples: list[Any]) -> Any:
    return tuple(zip(*samples, strict=True))


def _pipeline(api: Any, *steps: Any) -> Transform:
    return api.Compose([*steps, api.Normalize(MEAN, STD), api.ToTensorV2()])


def _image_pipeline(api: Any, *steps: Any) -> Transform:
    pipeline = _pipeline(api, *steps)
    return lambda pixels: pipeline(image=pixels)["image"]


def _imagenet_train_peer(folder: Path, api: Any) -> Photos:
    steps = api.RandomResizedCrop((224, 224)), api.HorizontalFlip()
    return OpenCvPhotos(folder, _image_pipeline(api, *steps))


def _preset_peer(folder: Path, api: Any) -> Photos:
    steps = api.SmallestMaxSize(232), api.CenterCrop(224, 224)
    return OpenCvPhotos(folder, _image_pipeline(api, *steps))


def _multi_crop_peer(folder: Path, api: Any) -> Photos:
    import cv2

    def view(side: int, scale: tuple[float, float]) -> Transform:
        return _image_pipeline(
            api,
            api.RandomResizedCrop((side, side), scale, interpolation=cv2.INTER_CUBIC),
            api.HorizontalFlip(),
            api.ColorJitter(0.4, 0.4, 0.2, 0.1, p=0.8),
            api.ToGray(p=0.2),
            api.GaussianBlur((9, 9), (0.1, 2.0), p=0.5),
            api.Solarize(p=0.2),
        )

    return OpenCvPhotos(folder, MultiCrop([view(*each) for each in _VIEWS]))


def _segmentation_peer(folder: Path, api: Any) -> Photos:
    steps = api.RandomResizedCrop((384, 384)), api.HorizontalFlip(), api.ColorJitter(*JITTER, p=1)
    return OpenCvSegmentation(folder, _pipeline(api, *steps))


@dataclass(frozen=True)
class Recipe:
    dataset: Callable[[Path], Photos]
    target: float  # Our throughput over that of stock's best setting.
    batch_size: int = 32
    collate: Callable[[list[Any]], Any] = default_collate
    albumentations: Callable[[Path, Any], Photos] | None = None  # It also gets that module.
    cached: Callable[[Path], CachedDataset] | None = None  # What our loader reads instead.


RECIPES = {
    "imagenet-train": Recipe(_imagenet_train, 2.2, albumentations=_imagenet_train_peer),
    "cached-folder": Recipe(_imagenet_train, 7, cached=_cached_folder),
    "cached-custom": Recipe(_imagenet_train, 7, cached=_cached),
    "timm": Recipe(_timm, 2),
    "reference": Recipe(_reference, 2.1, collate=_collate_and_mix),
    "preset": Recipe(_preset, 2.2, albumentations=_preset_peer),
    "multi-crop": Recipe(_multi_crop, 1.8, batch_size=4, albumentations=_multi_crop_peer),
    "segmentation": Recipe(_segmentation, 2.8, batch_size=4, albumentations=_segmentation_peer),
    "detection": Recipe(_detection, 1.4, batch_size=2, collate=_collate_as_tuples),
}
