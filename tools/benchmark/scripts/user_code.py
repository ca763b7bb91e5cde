"""The datasets, samplers and transforms that a training script would define for itself."""

from __future__ import annotations

import os
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFilter
from torchvision import transforms
from torchvision.transforms import InterpolationMode, functional

from ..jobs import MEAN, STD

Size = tuple[int, int]


@dataclass
class RowDataset:
    """A dataset with one row for each sample."""

    rows: Any
    transform: Any = None

    def __len__(self) -> int:
        return len(self.rows)


class TableDataset(RowDataset):
    def __getitem__(self, index: int) -> tuple[Any, int]:
        row = self.rows.iloc[index]
        image = Image.open(row["path"]).convert("RGB")
        return self.transform(image), int(row["label"])


class OpenCvDataset(RowDataset):
    def __getitem__(self, index: int) -> tuple[Any, int]:
        import cv2  # here, so that the other workloads do not load it

        path, label = self.rows[index]
        pixels = cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB)
        return self.transform(image=pixels)["image"], label


@dataclass
class NamedFileDataset(RowDataset):
    """Its rows are a dict of names below a folder. A sample is one array, with channels last."""

    folder: str = "."

    def __getitem__(self, index: int) -> Any:
        import cv2

        pixels = np.array(cv2.imread(os.path.join(self.folder, self.rows[index])))
        return self.transform(image=pixels)["image"]


class DecodedTensorDataset(RowDataset):
    def __getitem__(self, index: int) -> tuple[Any, int]:
        from torchvision.io import decode_image

        path, label = self.rows[index]
        return self.transform(decode_image(path, mode="RGB")), label


class ArrayDataset(RowDataset):
    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.transform(Image.fromarray(self.rows[index])), index % 10


class ProcessorDataset(RowDataset):
    def __getitem__(self, index: int) -> dict[str, Any]:
        path, label = self.rows[index]
        image = Image.open(path).convert("RGB")
        processed = self.transform(images=image, return_tensors="pt")
        return {"pixel_values": processed["pixel_values"][0], "labels": label}


class SegmentationDataset(RowDataset):
    """Gives an image and its mask the same random scale, crop and flip."""

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        image_path, mask_path = self.rows[index]
        short_side = random.randint(320, 640)
        image = functional.resize(Image.open(image_path).convert("RGB"), short_side)
        mask = functional.resize(Image.open(mask_path), short_side, InterpolationMode.NEAREST)
        region = transforms.RandomCrop.get_params(image, (320, 320))
        image, mask = (functional.crop(each, *region) for each in (image, mask))
        if random.random() < 0.5:
            image, mask = functional.hflip(image), functional.hflip(mask)
        inputs = functional.normalize(functional.to_tensor(image), MEAN, STD)
        return inputs, functional.pil_to_tensor(mask)[0].long()


class BucketDataset(RowDataset):
    """Scales an image until it covers the size of its bucket, and crops it to that at random."""

    def __getitem__(self, index: int) -> dict[str, Any]:
        path, (width, height) = self.rows[index]
        image = Image.open(path).convert("RGB")
        factor = max(width / image.width, height / image.height)
        image = image.resize(_scaled(image.size, factor), Image.Resampling.LANCZOS)
        x, y = random.randint(0, image.width - width), random.randint(0, image.height - height)
        pixels = self.transform(image.crop((x, y, x + width, y + height)))
        return {"pixel_values": pixels, "caption": f"picture number {Path(path).stem}"}


class BucketBatchSampler:
    """Yields shuffled batches, each from one bucket."""

    def __init__(self, sizes: list[Size], batch_size: int) -> None:
        self._batch_size = batch_size
        self._buckets: dict[Size, list[int]] = {}
        for index, size in enumerate(sizes):
            self._buckets.setdefault(size, []).append(index)

    def __len__(self) -> int:
        return sum(len(self._starts(bucket)) for bucket in self._buckets.values())

    def __iter__(self) -> Iterator[list[int]]:
        batches = []
        for bucket in self._buckets.values():
            random.shuffle(bucket)
            batches += [bucket[start : start + self._batch_size] for start in self._starts(bucket)]
        random.shuffle(batches)
        yield from batches

    def _starts(self, bucket: list[int]) -> range:
        return range(0, len(bucket), self._batch_size)


@dataclass
class Views:
    """Applies each of several transforms to the same image."""

    transforms: list[Any]

    def __call__(self, image: Image.Image) -> list[Any]:
        return [transform(image) for transform in self.transforms]


def random_blur(image: Image.Image) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(radius=random.uniform(0.1, 2.0)))


def diffusion_crop(image: Image.Image, side: int = 256) -> Image.Image:
    """The centre crop of diffusion models: halve while that is possible, resize, cut an array."""
    while min(image.size) >= 2 * side:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    image = image.resize(_scaled(image.size, side / min(image.size)), Image.Resampling.BICUBIC)
    x, y = (image.width - side) // 2, (image.height - side) // 2
    return Image.fromarray(np.array(image)[y : y + side, x : x + side])


def _scaled(size: Size, factor: float) -> Size:
    return round(size[0] * factor), round(size[1] * factor)
