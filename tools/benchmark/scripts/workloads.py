"""The pipelines. Nothing here knows of shmloader.

Each takes a folder of images and a scratch folder, and returns a dataset with the arguments for
its loader. Each imports its own libraries, so that it has only the memory of a real script.
"""

from __future__ import annotations

import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.transforms import InterpolationMode

from ..jobs import MEAN, STD
from ..peers import CPUS
from . import user_code

Script = tuple[Any, dict[str, Any]]

_BUCKETS = [(384, 640), (448, 576), (512, 512), (576, 448), (640, 384)]


def _shuffled(batch_size: int = 32, **more: Any) -> dict[str, Any]:
    return {"batch_size": batch_size, "shuffle": True, **more}


def _augment(first: Any, *more: Any) -> Any:
    """The step `first`, a random flip, any more steps, and then a normalised tensor."""
    to_floats = transforms.ToTensor(), transforms.Normalize(MEAN, STD)
    return transforms.Compose([first, transforms.RandomHorizontalFlip(), *more, *to_floats])


def classic_steps(side: int = 224) -> Any:
    return _augment(transforms.RandomResizedCrop(side))


def csv(root: Path, scratch: Path) -> Script:
    import pandas

    path = scratch / "labels.csv"
    pandas.DataFrame(ImageFolder(root).samples, columns=["path", "label"]).to_csv(path, index=False)
    transform = classic_steps()
    return user_code.TableDataset(pandas.read_csv(path), transform), _shuffled()


def dit(root: Path, scratch: Path) -> Script:
    return ImageFolder(root, _augment(transforms.Lambda(user_code.diffusion_crop))), _shuffled()


def timm(root: Path, scratch: Path) -> Script:
    from timm.data import create_dataset, create_transform

    dataset = create_dataset("", str(root), is_training=True)
    dataset.transform = create_transform(
        224,
        is_training=True,
        interpolation="bicubic",
        auto_augment="rand-m9-mstd0.5-inc1",
        re_prob=0.25,
    )
    return dataset, _shuffled()


def dino(root: Path, scratch: Path) -> Script:
    def view(side: int, area: tuple[float, float], blur_chance: float, *more: Any) -> Any:
        return _augment(
            transforms.RandomResizedCrop(side, area, interpolation=InterpolationMode.BICUBIC),
            transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8),
            transforms.RandomGrayscale(p=0.2),
            transforms.RandomApply([user_code.random_blur], p=blur_chance),
            *more,
        )

    solarize = transforms.RandomSolarize(128, p=0.2)
    large = [view(224, (0.4, 1.0), 1.0), view(224, (0.4, 1.0), 0.1, solarize)]
    small = [view(96, (0.05, 0.4), 0.5)] * 8
    return ImageFolder(root, user_code.Views(large + small)), _shuffled()


def references(root: Path, scratch: Path) -> Script:
    """The recipe of torchvision's reference scripts for classification."""
    from torchvision.transforms import v2

    steps = [
        v2.RandomResizedCrop(224, antialias=True),
        v2.RandomHorizontalFlip(),
        v2.TrivialAugmentWide(interpolation=InterpolationMode.BILINEAR),
        v2.PILToTensor(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(MEAN, STD),
        v2.RandomErasing(p=0.1),
    ]
    dataset = ImageFolder(root, v2.Compose(steps))
    classes = {"num_classes": len(dataset.classes)}
    mix = v2.RandomChoice([v2.MixUp(alpha=0.2, **classes), v2.CutMix(alpha=1.0, **classes)])

    def collate(samples: list[Any]) -> Any:
        return mix(*torch.utils.data.default_collate(samples))

    return dataset, _shuffled(collate_fn=collate)


def albumentations(root: Path, scratch: Path) -> Script:
    import cv2
    from albumentations import Compose, HorizontalFlip, Normalize, RandomResizedCrop, ToTensorV2

    cv2.setNumThreads(0)
    steps = [RandomResizedCrop((224, 224)), HorizontalFlip(), Normalize(), ToTensorV2()]
    return user_code.OpenCvDataset(ImageFolder(root).samples, Compose(steps)), _shuffled()


albumentations_png = albumentations  # only the files differ


def landmarks(root: Path, scratch: Path) -> Script:
    import cv2
    from albumentations import ChannelDropout, Compose, Normalize, Resize, Rotate

    cv2.setNumThreads(0)
    transform = Compose([Resize(400, 400), Rotate(limit=15), ChannelDropout(p=0.1), Normalize()])
    names = (str(Path(path).relative_to(root)) for path, _ in ImageFolder(root).samples)
    return user_code.NamedFileDataset(dict(enumerate(names)), transform, str(root)), _shuffled(64)


def kaggle(root: Path, scratch: Path) -> Script:
    import albumentations as A
    import cv2

    cv2.setNumThreads(0)
    steps = [
        A.RandomResizedCrop((384, 384)),
        A.Transpose(),
        A.HorizontalFlip(),
        A.VerticalFlip(),
        A.Affine(scale=(0.9, 1.1), rotate=(-45, 45), p=0.5),
        A.HueSaturationValue(),
        A.RandomBrightnessContrast(),
        A.Normalize(),
        A.CoarseDropout(),
        A.ToTensorV2(),
    ]
    return user_code.OpenCvDataset(ImageFolder(root).samples, A.Compose(steps)), _shuffled()


def tensors(root: Path, scratch: Path) -> Script:
    from torchvision.transforms import v2

    steps = [
        v2.RandomResizedCrop(224, antialias=True),
        v2.RandomHorizontalFlip(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(MEAN, STD),
    ]
    return user_code.DecodedTensorDataset(ImageFolder(root).samples, v2.Compose(steps)), _shuffled()


def segmentation(root: Path, scratch: Path) -> Script:
    rows = []
    for number, (path, _) in enumerate(ImageFolder(root).samples):
        # Enlarged noise, cut into four classes, has large smooth regions like a real mask.
        with Image.open(path) as image:
            noise = Image.frombytes("L", (4, 4), random.randbytes(16)).resize(image.size)
        mask = noise.point([level // 64 for level in range(256)])
        mask.putpalette(3 * bytes(range(256)))
        mask.save(mask_path := scratch / f"mask-{number}.png", compress_level=1)
        rows.append((path, mask_path))
    return user_code.SegmentationDataset(rows), _shuffled(16)


def huggingface(root: Path, scratch: Path) -> Script:
    import datasets

    paths, labels = zip(*ImageFolder(root).samples, strict=True)
    images = [{"bytes": Path(path).read_bytes()} for path in paths]
    table = datasets.Dataset.from_dict({"image": images, "label": list(labels)})
    table.cast_column("image", datasets.Image()).to_parquet(file := str(scratch / "data.parquet"))
    transform = classic_steps()

    def add_pixels(rows: dict[str, Any]) -> dict[str, Any]:
        pixels = [transform(image.convert("RGB")) for image in rows["image"]]
        return {**rows, "pixel_values": pixels}

    def collate(rows: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "pixel_values": torch.stack([row["pixel_values"] for row in rows]),
            "labels": torch.tensor([row["label"] for row in rows]),
        }

    dataset = datasets.Dataset.from_parquet(file, cache_dir=str(scratch))
    return dataset.with_transform(add_pixels), _shuffled(collate_fn=collate)


def webdataset(root: Path, scratch: Path) -> Script:
    from webdataset import TarWriter, WebDataset

    samples = ImageFolder(root).samples
    shards = [str(scratch / f"shard-{number}.tar") for number in range(2 * CPUS)]
    for number, shard in enumerate(shards):
        with TarWriter(shard) as writer:
            for name, label in samples[number :: len(shards)]:
                path = Path(name)
                writer.write({"__key__": path.stem, "jpg": path.read_bytes(), "cls": label})
    stream = WebDataset(shards, shardshuffle=len(shards)).shuffle(1000).decode("pil")
    transform = classic_steps()
    return stream.to_tuple("jpg", "cls").map_tuple(transform, int), {"batch_size": 32}


def buckets(root: Path, scratch: Path) -> Script:
    def bucket_of(path: str) -> user_code.Size:
        with Image.open(path) as image:
            aspect = image.width / image.height
        return min(_BUCKETS, key=lambda size: abs(size[0] / size[1] - aspect))

    sizes = {path: bucket_of(path) for path, _ in ImageFolder(root).samples}
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5], [0.5])])
    sampler = user_code.BucketBatchSampler(list(sizes.values()), batch_size=8)
    return user_code.BucketDataset(list(sizes.items()), transform), {"batch_sampler": sampler}


def clip(root: Path, scratch: Path) -> Script:
    from transformers import CLIPImageProcessor

    return user_code.ProcessorDataset(ImageFolder(root).samples, CLIPImageProcessor()), _shuffled()


def collating_processor(root: Path, scratch: Path) -> Script:
    from transformers import ViTImageProcessor

    processor = ViTImageProcessor()

    def collate(samples: list[Any]) -> dict[str, Any]:
        images = [image for image, _ in samples]
        return dict(processor(images=images, return_tensors="pt"))

    return ImageFolder(root), _shuffled(collate_fn=collate)


def simclr(root: Path, scratch: Path) -> Script:
    view = _augment(
        transforms.RandomResizedCrop(224),
        transforms.RandomApply([transforms.ColorJitter(0.8, 0.8, 0.8, 0.2)], p=0.8),
        transforms.RandomGrayscale(p=0.2),
        transforms.RandomApply([transforms.GaussianBlur(kernel_size=23)], p=0.5),
    )
    return ImageFolder(root, user_code.Views([view, view])), _shuffled()


def cifar(root: Path, scratch: Path) -> Script:
    pixels = np.random.default_rng(0).integers(256, size=(10_000, 32, 32, 3), dtype=np.uint8)
    transform = _augment(transforms.RandomCrop(32, padding=4))
    return user_code.ArrayDataset(pixels, transform), _shuffled(128)


def no_workers(root: Path, scratch: Path) -> Script:
    """A text-to-image script that keeps PyTorch's default of no workers."""

    def collate(samples: list[Any]) -> dict[str, Any]:
        images = torch.stack([image for image, _ in samples])
        return {"pixel_values": images.to(memory_format=torch.contiguous_format).float()}

    resize = transforms.Resize(512, InterpolationMode.LANCZOS)
    transform = transforms.Compose([resize, *_augment(transforms.RandomCrop(512)).transforms])
    return ImageFolder(root, transform), _shuffled(16, num_workers=0, collate_fn=collate)
