"""Measures how long a training loop waits for its batches to reach a GPU."""

from __future__ import annotations

import argparse
import itertools
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torchvision import datasets, transforms

from shmloader.torch import DataLoader

from .synthetic import make_folder

REPO = Path(__file__).parent.parent
WARM_UP = 3  # batches


def measure(loader: Any, device: Any, step_seconds: float) -> tuple[list[float], float]:
    """Return the seconds until each batch was on the device, and the last batch's mean."""
    waits, asked, mean = [], time.perf_counter(), 0.0
    for images, _ in loader:
        mean = images.to(device, non_blocking=True).mean().item()  # this waits for the copy
        waits.append(time.perf_counter() - asked)
        time.sleep(step_seconds)
        asked = time.perf_counter()
    return waits[WARM_UP:], mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="default: a synthetic dataset")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--batches", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--step-ms", type=float, default=150, help="long enough to load a batch")
    given = parser.parse_args()
    is_cuda = given.device.type == "cuda"
    if is_cuda and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU.")
    root = given.data or make_folder(REPO / "data" / "synthetic", 300, (500, 375), ".jpg")
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    dataset = datasets.ImageFolder(root, transforms.Compose(steps))
    samples = (WARM_UP + given.batches) * given.batch_size
    order = list(itertools.islice(itertools.cycle(range(len(dataset))), samples))
    runs = {
        "PyTorch, pin_memory": (torch.utils.data.DataLoader, {"pin_memory": is_cuda}),
        "shmloader": (DataLoader, {}),
        "shmloader, pin_memory": (DataLoader, {"pin_memory": is_cuda}),
        "shmloader, device": (DataLoader, {"device": given.device}),
        "shmloader, device, native=False": (DataLoader, {"device": given.device, "native": False}),
    }
    where = torch.cuda.get_device_name(given.device) if is_cuda else f"{given.device}, not pinned"
    print(f"Wait for {given.batch_size} images of 224 x 224, in ms ({where})")
    print(f"{'':<34}{'median':>8}{'longest':>9}")
    means = []
    for name, (kind, options) in runs.items():
        loader = kind(
            dataset, given.batch_size, sampler=order, num_workers=given.workers, **options
        )
        waits, mean = measure(loader, given.device, given.step_ms / 1000)
        print(f"{name:<34}{statistics.median(waits) * 1000:8.2f}{max(waits) * 1000:9.2f}")
        means.append(mean)
    if max(means) - min(means) > 1e-4:
        sys.exit(f"The loaders gave different batches. Their means are {means}.")


if __name__ == "__main__":
    main()
