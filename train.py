"""A training loop, simulated or real, that reports how fast its loader is.

python train.py data/imagenette2/train --loader shm
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from shmloader import (
    DataLoader,
    ImageFolder,
    ImageList,
    SequentialLoader,
    ShmLoaderError,
    Stats,
)
from shmloader.errors import hide_secrets
from shmloader.transforms.recipes import IMAGE_SIZES, recipe

if TYPE_CHECKING:
    from tools.cnn import Learner

FILES = ("json", "checkpoint")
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
    add("--image-size", type=positive, help="default: 256 for ffhq, and otherwise 224")
    add(
        "--recipe",
        choices=list(IMAGE_SIZES),
        default="imagenet",
        help="imagenet (default): a random resized crop; ffhq: a resize; randaugment, "
        "trivialaugment: imagenet and that step. All flip and normalise",
    )
    add("--engine", choices=["auto", "native", "pillow"], default="auto", help="default: auto")
    add(
        "--backend",
        choices=["process", "thread"],
        default="process",
        help="shm only; default: process",
    )
    for name in WORKER_OPTIONS:
        add(f"--{name.replace('_', '-')}", type=positive, help="shm only; default: automatic")
    add("--drop-last", action="store_true", help="leave out a last short batch")
    add("--limit", type=positive, help="use only this many images, spread over the folder")
    add("--seed", type=int, default=0, help="default: 0")
    add("--step-ms", type=milliseconds, default=0.0, help="length of the simulated training step")
    add("--on-error", choices=["raise", "skip", "replace"], default="raise", help="default: raise")
    add("--model", choices=["simulated", "cnn"], default="simulated", help="cnn needs torch")
    add("--checkpoint", type=Path, metavar="FILE", help="cnn: save here, and resume if it exists")
    add("--checkpoint-every", type=positive, default=100, metavar="STEPS", help="default: 100")
    add("--json", type=Path, metavar="FILE", help="also write the report here")
    arguments = parser.parse_args()
    arguments.image_size = arguments.image_size or IMAGE_SIZES[arguments.recipe]
    for name in FILES:
        if (path := getattr(arguments, name)) and (path.is_dir() or not path.parent.is_dir()):
            parser.error(f"--{name}: cannot create a file at {path}")
    if arguments.recipe == "multicrop":
        parser.error(
            "--recipe multicrop gives ten views of an image, but this script trains on one"
        )
    if arguments.checkpoint and arguments.model != "cnn":
        parser.error("--checkpoint needs --model cnn")
    if arguments.model == "cnn" and not importlib.util.find_spec("torch"):
        parser.error('--model cnn needs PyTorch: pip install ".[torch]"')
    return arguments


def make_dataset(arguments: argparse.Namespace) -> ImageList:
    steps = recipe(arguments.recipe, arguments.image_size)
    folder = ImageFolder(arguments.data, steps, engine=arguments.engine)
    if (limit := arguments.limit) is None or limit >= len(folder):
        return folder
    chosen = (folder.samples[number * len(folder) // limit] for number in range(limit))
    paths, labels = zip(*chosen, strict=True)
    return ImageList(paths, labels, steps, engine=arguments.engine)


def make_loader(
    arguments: argparse.Namespace, rank: int, world_size: int
) -> DataLoader | SequentialLoader:
    dataset = make_dataset(arguments)
    options = {
        name: getattr(arguments, name) for name in ("batch_size", "drop_last", "seed", "on_error")
    }
    options |= {"rank": rank, "world_size": world_size}
    if arguments.loader == "sequential":
        return SequentialLoader(dataset, shuffle=True, **options)
    options |= {name: getattr(arguments, name) for name in (*WORKER_OPTIONS, "backend")}
    return DataLoader(dataset, shuffle=True, persistent_workers=arguments.epochs > 1, **options)


def train(
    loader: DataLoader | SequentialLoader,
    learner: Learner | None,
    arguments: argparse.Namespace,
    *,
    leads: bool,
) -> dict[str, Any]:
    """The rank that `leads` shows the progress and writes the checkpoints."""
    checkpoint, first_epoch = arguments.checkpoint, 0
    if learner and checkpoint and checkpoint.exists():
        loader.load_state_dict(state := learner.load(checkpoint))
        first_epoch = state["epoch"]
    count, steps, waited = 0, 0, 0.0
    total = (arguments.epochs - first_epoch) * len(loader)
    with tqdm(total=total, unit="batch", leave=False, disable=not leads) as progress:
        started = asked = time.perf_counter()
        for _ in range(first_epoch, arguments.epochs):
            for images, labels in loader:
                waited += time.perf_counter() - asked
                count, steps = count + len(images), steps + 1
                if learner:
                    learner.step(images, labels)
                if learner and checkpoint and leads and steps % arguments.checkpoint_every == 0:
                    learner.save(checkpoint, loader.state_dict())
                time.sleep(arguments.step_ms / 1000)  # as if waiting for a GPU
                progress.update()
                asked = time.perf_counter()
        seconds = time.perf_counter() - started
    if learner and checkpoint and leads:
        learner.save(checkpoint, loader.state_dict())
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


def run(arguments: argparse.Namespace, rank: int, world_size: int) -> None:
    with make_loader(arguments, rank, world_size) as loader:
        learner = None
        if arguments.model == "cnn":
            from tools.cnn import Learner

            learner = Learner(max(loader.dataset.targets) + 1, arguments.seed, arguments.batch_size)
        report = train(loader, learner, arguments, leads=rank == 0)
    if rank:
        return
    stats = loader.stats()
    given = {name: value for name, value in vars(arguments).items() if name not in FILES}
    given["data"] = hide_secrets(arguments.data)
    report |= {"parameters": given | dict(stats.parameters), "last_epoch": stats.to_dict()}
    if learner and learner.losses:
        report["losses"] = learner.losses
        print(
            f"Loss              {learner.losses[0]:.3f} at first, {learner.losses[-1]:.3f} at last"
        )
    print_report(report, stats)
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


def main() -> None:
    arguments = parse_arguments()
    group: Any = nullcontext((0, 1))
    if arguments.model == "cnn":
        from tools.cnn import process_group

        group = process_group()
    try:
        with group as (rank, world_size):
            run(arguments, rank, world_size)
    except ShmLoaderError as error:
        sys.exit(f"train.py: {error}")


if __name__ == "__main__":
    main()
