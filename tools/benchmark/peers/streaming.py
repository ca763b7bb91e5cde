"""The loaders of WebDataset and of Hugging Face's `datasets`, with torchvision's steps."""

from __future__ import annotations

import functools
import glob
from typing import Any

import torch

from ..jobs import Job
from . import CPUS, Epochs, pytorch


def shards(root: str, job: Job, files: int) -> Any:
    """It resamples the shards, so that each worker has work until the epoch's end."""
    import webdataset

    samples = (
        webdataset.WebDataset(sorted(glob.glob(root)), resampled=True, shardshuffle=False)
        .shuffle(1000)
        .decode("pil")
        .to_tuple("jpg;png", "cls")
        .map_tuple(pytorch.steps(job))
        .batched(job.batch_size)
    )
    batches = webdataset.WebLoader(samples, batch_size=None, num_workers=CPUS)
    return Epochs(iter(batches), files, job.batch_size)


def _transform(steps: Any, rows: dict[str, Any]) -> dict[str, Any]:
    return rows | {"image": [steps(image.convert("RGB")) for image in rows["image"]]}


def _collate(rows: list[dict[str, Any]]) -> Any:
    return torch.utils.data.default_collate([(row["image"], row["label"]) for row in rows])


def table(root: str, job: Job, cache_dir: str) -> Any:
    """It converts the Parquet files to Arrow once, and maps those."""
    import datasets

    rows = datasets.Dataset.from_parquet(sorted(glob.glob(root)), cache_dir=cache_dir)
    rows.set_transform(functools.partial(_transform, pytorch.steps(job)))
    kind = functools.partial(torch.utils.data.DataLoader, collate_fn=_collate)
    return pytorch.loader(rows, job, kind=kind)
