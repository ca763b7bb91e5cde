"""`make bench-scripts`: shmloader against PyTorch's loader, on real training pipelines."""

from __future__ import annotations

from typing import NamedTuple

PYTORCH, RUN, DROP_IN = "PyTorch", "shmloader run", "Drop-in"
ROUTES = {"run": RUN, "drop-in": DROP_IN}  # by their names on the command line


class Workload(NamedTuple):
    """Describes the function of the same name in workloads.py, which is slow to import."""

    summary: str
    files_per_worker: int = 500  # 16 batches of 32; the slow workloads have as few as 4
    images: str | None = "jpeg"  # the job whose files it reads, if it reads any


WORKLOADS = {
    "csv": Workload("own dataset over a pandas table"),
    "dit": Workload("centre crop in Pillow and NumPy"),
    "timm": Workload("RandAugment and random erasing"),
    "dino": Workload("ten crops, colour jitter and blur", 125),
    "references": Workload("TrivialAugment, MixUp and CutMix"),
    "albumentations": Workload("OpenCV, with no Pillow"),
    "albumentations_png": Workload("OpenCV, on large PNGs", 128, "png"),
    "segmentation": Workload("images with PNG masks", 250),  # 16 batches of 16
    "huggingface": Workload("Parquet, with a collate_fn"),
    "webdataset": Workload("a stream from tar shards"),
    "buckets": Workload("aspect-ratio buckets, Lanczos", 125),  # 16 batches of 8
    "clip": Workload("CLIPImageProcessor"),
    "landmarks": Workload("OpenCV, Resize and Rotate", 512),  # 8 batches of 64
    "kaggle": Workload("a heavy albumentations recipe", 256),
    "tensors": Workload("decode_image, and v2 on tensors"),
    "collating_processor": Workload("ViTImageProcessor in a collate_fn"),
    "simclr": Workload("two views, torchvision's blur", 128),
    "cifar": Workload("32-pixel images in an array", images=None),
    "no_workers": Workload("512 pixels, num_workers=0", 64),  # batches of 16
}
