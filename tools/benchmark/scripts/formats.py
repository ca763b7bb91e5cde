"""`make bench-formats`: each interface against PyTorch, for each image format and size."""

from __future__ import annotations

import argparse
import itertools
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageChops
from torchvision.datasets import ImageFolder

import shmloader.torch  # noqa: F401 (here, so that no trial has to import it)
from shmloader import system

from .. import harness, ours, tables
from ..jobs import JOBS, REPO, SAMPLE_FOLDER, source_of
from . import DROP_IN, PYTORCH, RUN, trials, workloads

CORE = "Core loader"
INTERFACES = CORE, DROP_IN, RUN
WORKERS = system.cpu_share()
_TILE = 500, 375


class Format(NamedTuple):
    title: str
    suffix: str
    options: dict[str, Any]


class Size(NamedTuple):
    title: str
    pixels: tuple[int, int]
    files_per_worker: int
    batch_size: int
    crop: int


FORMATS = {
    "jpeg": Format("Baseline JPEG", ".jpg", {"quality": 90}),
    "progressive": Format("Progressive JPEG", ".jpg", {"quality": 90, "progressive": True}),
    "png": Format("PNG", ".png", {}),
    "webp": Format("WebP", ".webp", {"quality": 80}),
}
SIZES = {
    "small": Size("213 x 160", (213, 160), 256, 32, 128),
    "imagenet": Size("500 x 375", _TILE, 128, 32, 224),
    "large": Size("4000 x 3000", (4000, 3000), 4, 1, 224),  # PyTorch loads only a few a second
}


def picture(photos: list[Path], number: int, pixels: tuple[int, int]) -> Image.Image:
    """Return a picture that no other number has. A large one is a mosaic, so that it has detail."""
    tile = min(pixels, _TILE)
    corners = list(itertools.product(range(0, pixels[0], tile[0]), range(0, pixels[1], tile[1])))
    result = Image.new("RGB", pixels)
    for place, corner in enumerate(corners, number * len(corners)):
        turn, index = divmod(place, len(photos))
        with Image.open(photos[index]) as photo:
            result.paste(ImageChops.offset(photo.convert("RGB").resize(tile), turn), corner)
    return result


def make_files(photos: list[Path], root: Path, form: Format, size: Size, count: int) -> None:
    """Fill the folder, unless an earlier run has. It gets its name only once it is whole."""
    if root.is_dir():
        return
    (folder := root.with_name(f"{root.name}.partial") / "class").mkdir(parents=True, exist_ok=True)

    def save(number: int) -> None:
        path = folder / f"{number:05}{form.suffix}"
        picture(photos, number, size.pixels).save(path, **form.options)

    with ThreadPoolExecutor(WORKERS) as pool:
        list(pool.map(save, range(count)))
    folder.parent.rename(root)


def measure(kind: str, root: Path, size: Size, seconds: float) -> dict[str, Any]:
    """Load one epoch, and then time whole ones. Every loader crops, flips and normalises."""
    loader: Any
    if kind == CORE:
        job = JOBS["jpeg"]._replace(image_size=size.crop, batch_size=size.batch_size)
        loader = ours.concurrent(str(root), job, persistent_workers=True)
    else:
        dataset = ImageFolder(root, workloads.classic_steps(size.crop))
        options: dict[str, Any] = {"batch_size": size.batch_size, "shuffle": True}
        loader = trials.make_loader(kind, dataset, num_workers=WORKERS, **options)
    images = sum(map(trials.batch_length, loader))
    return trials.time_epochs(loader, images, seconds)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    add("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    add("--data", type=Path, help="a folder of images to make the files from")
    add("--samples", type=Path, default=SAMPLE_FOLDER, help="small real sets")
    add("--files", type=Path, default=REPO / "data" / "formats", help="where the files are kept")
    add("--limit", type=int, help="files in an epoch")
    add("--rounds", type=int, default=3, help="with 0, the files are only made")
    add("--seconds", type=float, default=0.6, help="the least time that a trial is timed for")
    add("--out", type=Path, default=REPO / "results")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(1)
    source = source_of("jpeg", arguments.data, arguments.samples)
    suffixes = JOBS["jpeg"].suffixes + JOBS["png"].suffixes
    photos = sorted(path for path in source.rglob("*") if path.suffix.lower() in suffixes)
    if not photos:
        raise SystemExit("Found no jpeg or png files to run on.")
    results: dict[str, dict[str, harness.Runs]] = {}
    for size_name, format_name in itertools.product(arguments.sizes, arguments.formats):
        size, form = SIZES[size_name], FORMATS[format_name]
        count = arguments.limit or size.files_per_worker * WORKERS
        root = arguments.files / source.resolve().name / f"{format_name}-{size_name}-{count}"
        make_files(photos, root, form, size, count)
        if arguments.rounds > 0:
            title = f"{form.title}, {size.title}"
            results[title] = run_rounds(root, size, arguments.rounds, arguments.seconds)
            print(*row(title, results[title]), sep=" | ", flush=True)
            write(results, arguments.rounds, arguments.out)
    print(f"Wrote {arguments.out / 'formats.md'}" if results else f"Wrote {arguments.files}")


def run_rounds(root: Path, size: Size, rounds: int, seconds: float) -> dict[str, harness.Runs]:
    runs: dict[str, harness.Runs] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for kind in harness.running_order([CORE, DROP_IN, PYTORCH, RUN], rounds):
            run = trials.in_child(Path(scratch, "trial.json"), measure, kind, root, size, seconds)
            runs.setdefault(kind, []).append(run)
    return runs


def row(title: str, runs: dict[str, harness.Runs]) -> list[str]:
    speed = f"{tables.median(runs[PYTORCH], tables.SPEED):.0f}"
    return [title, speed, *(tables.ratio(runs[kind], runs[PYTORCH]) for kind in INTERFACES)]


def write(results: dict[str, dict[str, harness.Runs]], rounds: int, folder: Path) -> None:
    rows = itertools.starmap(row, results.items())
    parts = [
        "# Formats and sizes",
        f"{tables.machine()}. Multiples of PyTorch's speed, with {WORKERS} persistent workers. "
        f"Median (range) of {rounds} alternating rounds.",
        tables.table(["Files", "PyTorch, images/s", *INTERFACES], rows),
    ]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "formats.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    (folder / "formats.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
