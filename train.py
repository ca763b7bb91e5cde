"""A stand-in training loop that reports how fast its loader is.

python train.py data/imagenette2/train --loader shm
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from shmloader import (
    DataLoader,
    ImageFolder,
    ImageList,
    SequentialLoader,
    ShmLoaderError,
    Stats,
)
from shmloader import transforms as T

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IMAGE_SIZES = {"imagenet": 224, "ffhq": 256}
WORKER_OPTIONS = ("n_readers", "n_decoders", "read_slots", "batch_slots")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def milliseconds(text: str) -> float:
    if not 0 <= float(text) < float("inf"):
        raise argparse.ArgumentTypeError("must be 0 or more")
    return float(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("data", metavar="DATA", help="a folder of images, with a subfolder for each class")
    add("--loader", choices=["shm", "sequential"], default="shm", help="default: shm")
    add("--epochs", type=positive, default=1, help="default: 1")
    add("--batch-size", type=positive, default=64, help="default: 64")
    add("--image-size", type=positive, help="default: 224 for imagenet, 256 for ffhq")
    add(
        "--recipe",
        choices=list(IMAGE_SIZES),
        default="imagenet",
        help="imagenet (default): a random resized crop; ffhq: a resize. Both flip and normalise",
    )
    add("--engine", choices=["auto", "native", "pillow"], default="auto", help="default: auto")
    for name in WORKER_OPTIONS:
        add(f"--{name.replace('_', '-')}", type=positive, help="shm only; default: automatic")
    add("--drop-last", action="store_true", help="leave out a last short batch")
    add("--limit", type=positive, help="use only this many images, spread over the folder")
    add("--seed", type=int, default=0, help="default: 0")
    add("--step-ms", type=milliseconds, default=0.0, help="length of the simulated training step")
    add("--json", type=Path, metavar="FILE", help="also write the report here")
    arguments = parser.parse_args()
    arguments.image_size = arguments.image_size or IMAGE_SIZES[arguments.recipe]
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error(f"--json: cannot create a file at {arguments.json}")
    return arguments


def make_dataset(arguments: argparse.Namespace) -> ImageList:
    size = arguments.image_size
    first = T.RandomResizedCrop(size) if arguments.recipe == "imagenet" else T.Resize((size, size))
    steps = T.Compose([first, T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)])
    folder = ImageFolder(arguments.data, steps, engine=arguments.engine)
    if (limit := arguments.limit) is None or limit >= len(folder):
        return folder
    chosen = (folder.samples[number * len(folder) // limit] for number in range(limit))
    paths, labels = zip(*chosen, strict=True)
    return ImageList(paths, labels, steps, engine=arguments.engine)


def make_loader(arguments: argparse.Namespace) -> DataLoader | SequentialLoader:
    dataset = make_dataset(arguments)
    options = {name: getattr(arguments, name) for name in ("batch_size", "drop_last", "seed")}
    if arguments.loader == "sequential":
        return SequentialLoader(dataset, shuffle=True, **options)
    options |= {name: getattr(arguments, name) for name in WORKER_OPTIONS}
    return DataLoader(dataset, shuffle=True, persistent_workers=arguments.epochs > 1, **options)


def train(loader: DataLoader | SequentialLoader, epochs: int, step_ms: float) -> dict[str, Any]:
    count, waited = 0, 0.0
    with tqdm(total=epochs * len(loader), unit="batch", leave=False) as progress:
        started = asked = time.perf_counter()
        for _ in range(epochs):
            for batch in loader:
                waited += time.perf_counter() - asked
                images, _labels = batch
                count += len(images)
                time.sleep(step_ms / 1000)  # as if waiting for a GPU
                progress.update()
                asked = time.perf_counter()
        seconds = time.perf_counter() - started
    return {
        "images": count,
        "seconds": seconds,
        "images_per_second": count / seconds,
        "seconds_waiting": waited,
    }


def print_report(report: dict[str, Any], stats: Stats) -> None:
    seconds, waited = report["seconds"], report["seconds_waiting"]
    print(f"Total time        {seconds:.2f} s for {report['images']} images")
    print(f"Speed             {report['images_per_second']:.1f} images/s")
    print(f"Waiting for data  {waited:.2f} s ({waited / seconds:.0%} of the time)")
    # The loader's own parameters are part of its statistics.
    rest = {name: v for name, v in report["parameters"].items() if name not in stats.parameters}
    print("Parameters       ", ", ".join(f"{n}={v!r}" for n, v in rest.items() if v is not None))
    print(stats)


def main() -> None:
    arguments = parse_arguments()
    try:
        with make_loader(arguments) as loader:
            report = train(loader, arguments.epochs, arguments.step_ms)
    except ShmLoaderError as error:
        sys.exit(f"train.py: {error}")
    stats = loader.stats()
    given = {name: value for name, value in vars(arguments).items() if name != "json"}
    report |= {"parameters": given | dict(stats.parameters), "last_epoch": stats.to_dict()}
    print_report(report, stats)
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
