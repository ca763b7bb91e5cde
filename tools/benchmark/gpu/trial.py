"""One trial of `make bench-gpu`, in a process of its own. It prints its result as JSON.

`train` is an ordinary PyTorch script, so that `shmloader run` can be put before it.
"""

from __future__ import annotations

import itertools
import json
import sys
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils import data
from torchvision import datasets, io, models

from ..jobs import MEAN, STD
from ..scripts import workloads

SIDE = 224


class Setting(NamedTuple):
    root: str
    device: str
    batch_size: int
    workers: int
    seconds: float
    warm_up: int  # batches


def _speed(steps: Iterable[Any], given: Setting) -> float:
    """Return the images per second of an endless loop, in which each step takes one batch."""

    def now() -> float:
        if given.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    steps, count = iter(steps), 0
    sum(1 for _ in itertools.islice(steps, given.warm_up))
    started = now()
    while not count or time.perf_counter() < started + given.seconds:
        next(steps)
        count += 1
    return count * given.batch_size / (now() - started)


def _loader(kind: Any, dataset: Any, given: Setting, **options: Any) -> Any:
    """One epoch outlasts the trial, as that of a large dataset would."""
    order = data.RandomSampler(dataset, True, 10**7)
    return kind(dataset, given.batch_size, sampler=order, num_workers=given.workers, **options)


def load(given: Setting, loader: str, options: dict[str, Any]) -> float:
    """Bring a stock folder to the device."""
    kind = data.DataLoader
    if loader == "drop-in":
        from shmloader.torch import DataLoader as kind
    dataset = datasets.ImageFolder(given.root, workloads.classic_steps(SIDE))
    batches = _loader(kind, dataset, given, **options)
    return _speed((images.to(given.device, non_blocking=True) for images, _ in batches), given)


def nvjpeg(given: Setting) -> float:
    """Only decode, from files that are in memory already. Nothing is resized."""
    paths = [path for path, _ in datasets.ImageFolder(given.root).samples[: given.batch_size]]
    files = list(map(io.read_file, paths))
    batches = (io.decode_jpeg(files, "RGB", device=given.device) for _ in itertools.count())
    return _speed(batches, given)


def dali(given: Setting) -> float:
    """The pipeline of DALI's own ImageNet example."""
    from nvidia.dali import fn, pipeline_def, types

    def steps() -> Any:
        files, labels = fn.readers.file(file_root=given.root, random_shuffle=True)
        images = fn.decoders.image_random_crop(
            files, device="mixed", random_area=[0.08, 1.0], random_aspect_ratio=[3 / 4, 4 / 3]
        )
        images = fn.resize(images, size=(SIDE, SIDE), interp_type=types.INTERP_TRIANGULAR)
        mean, std = ([255 * value for value in values] for values in (MEAN, STD))
        flips = fn.random.coin_flip()
        return fn.crop_mirror_normalize(images, mean=mean, std=std, mirror=flips), labels

    options = {"batch_size": given.batch_size, "num_threads": given.workers, "device_id": 0}
    (pipeline := pipeline_def(steps, **options)()).build()
    return _speed((pipeline.run() for _ in itertools.count()), given)


def _training(network: Any, batches: Iterable[Any], device: str) -> Iterator[None]:
    network.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(network.parameters(), 0.01, 0.9)
    for images, labels in batches:
        images, labels = (each.to(device, non_blocking=True) for each in (images, labels))
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            scores = network(images.contiguous(memory_format=torch.channels_last))
            loss = torch.nn.functional.cross_entropy(scores, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield


def _own_loader(given: Setting) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        dataset, _ = workloads.csv(Path(given.root), Path(scratch))
    return _loader(data.DataLoader, dataset, given, pin_memory=given.device == "cuda")


def train(given: Setting, model: str, has_loader: bool) -> float:
    torch.backends.cudnn.benchmark = True
    batches = _own_loader(given)
    if not has_loader:
        batches = itertools.repeat([each.to(given.device) for each in next(iter(batches))])
    return _speed(_training(models.get_model(model), batches, given.device), given)


def weights(given: Setting) -> int:
    """Return a checksum of the weights after a few deterministic steps."""
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    network = models.resnet18()
    steps = _training(network, _own_loader(given), given.device)
    sum(1 for _ in itertools.islice(steps, given.warm_up))
    flat = torch.cat([each.detach().flatten() for each in network.parameters()])
    return zlib.crc32(flat.cpu().numpy())


if __name__ == "__main__":
    name, setting, *arguments = json.loads(sys.argv[1])
    print(json.dumps(globals()[name](Setting(*setting), *arguments)))
