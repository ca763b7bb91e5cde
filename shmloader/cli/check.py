"""Decode every image in full. List those that fail, and count the classes, sizes and formats."""

from __future__ import annotations

import argparse
import copy
import functools
import warnings
from typing import Any

from PIL import Image
from tqdm import tqdm

from ..datasets.images import ImageList
from ..imaging import pillow
from ..loader import DataLoader
from .check_counts import ClassLabel, Counts, ImageFacts
from .sources import add_source_arguments, open_dataset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument(
        "--timeout", type=float, default=60.0, help="seconds allowed for one file (default: 60)"
    )


def run(arguments: argparse.Namespace) -> int:
    dataset = open_dataset(
        arguments.data, _size, labels=arguments.label_key, image=arguments.image_key
    )
    warnings.filterwarnings("ignore", r"In epoch|Starting the workers|\d+ of the dataset's files")
    counts = Counts(getattr(dataset, "classes", None) or ())
    loader = DataLoader(
        _with_facts(dataset), 32, on_error="skip", max_errors=1.0, sample_timeout=arguments.timeout
    )
    listed = 0
    with loader, tqdm(total=len(dataset), unit="image", leave=False) as progress:
        for facts, _ in loader:
            counts.add(facts)
            listed = _list_new_errors(loader, listed)
            progress.update(counts.images + listed - len(dataset._damaged) - progress.n)
        listed = _list_new_errors(loader, listed)
    files = len(dataset._damaged)
    verdict = f"{len(dataset)} images checked: {counts.images} good, {listed - files} bad."
    verdict += f" {files} damaged files could not be listed." if files else ""
    print(*counts.lines(), verdict, sep="\n", flush=True)
    return 1 if listed else 0


def _size(image: Image.Image) -> tuple[int, int]:
    """A transform that takes a PIL image forces the whole file to be decoded."""
    return image.size


def _with_facts(dataset: ImageList) -> ImageList:
    """Return a dataset that reads as this one does, and gives ImageFacts in place of each image."""
    dataset._use_policy("skip")
    len(dataset)  # it lists the samples now, so that the copy need not list them again
    inspected = copy.copy(dataset)
    vars(inspected)["decode"] = functools.partial(_decode_facts, dataset)
    return inspected


def _decode_facts(dataset: ImageList, index: int, data: bytes) -> tuple[ImageFacts, Any]:
    (width, height), label = dataset.decode(index, data)
    file, _ = dataset._split(index, data)
    with pillow.opened(file) as image:
        kind = f"{image.format} {image.mode}"
    # The label stays in the sample, because one that cannot be batched is a failure too.
    return ImageFacts(width, height, len(file), kind, ClassLabel(label)), label


def _list_new_errors(loader: DataLoader, listed: int) -> int:
    """Print the errors after the first `listed`, and return the total number of errors."""
    errors = loader.errors
    for error in errors[listed:]:
        tqdm.write(str(error))
    return len(errors)
