"""`make bench-scripts`: the drop-in against PyTorch's loader, on real training pipelines."""

from __future__ import annotations

from typing import NamedTuple

PYTORCH, DROP_IN, EXACT = "PyTorch", "Drop-in", "Drop-in, exact=True"


class Workload(NamedTuple):
    """Describes the function of the same name in workloads.py, which is slow to import."""

    summary: str
    files_per_worker: int = 500  # 16 batches of 32
    in_mean: bool = True  # whether the geometric mean includes it
    levels: int = 0  # by how many of the 255 levels a pixel may differ without `exact`


WORKLOADS = {
    "csv": Workload("own dataset over a pandas table"),
    "dit": Workload("centre crop in Pillow and NumPy"),
    "timm": Workload("RandAugment and random erasing"),
    "dino": Workload("ten crops, colour jitter and blur", 125),  # 4 batches, as it is so slow
    "references": Workload("TrivialAugment, MixUp and CutMix"),
    "albumentations": Workload("OpenCV, with no Pillow"),
    "segmentation": Workload("images with PNG masks", 250),  # 16 batches of 16
    "huggingface": Workload("Parquet, with a collate_fn"),
    "webdataset": Workload("a stream from tar shards"),
    "buckets": Workload("aspect-ratio buckets, Lanczos", 125),  # 16 batches of 8
    "clip": Workload("CLIPImageProcessor"),
    "simclr": Workload("two views, torchvision's blur", 128, in_mean=False, levels=1),  # 4 batches
}
