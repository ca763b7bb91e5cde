"""Decode every image in full, and list those that fail."""

from __future__ import annotations

import argparse
import warnings

from PIL import Image
from tqdm import tqdm

from ..loader import DataLoader
from .sources import add_source_arguments, open_dataset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument(
        "--timeout", type=float, default=60.0, help="seconds allowed for one file (default: 60)"
    )


def run(arguments: argparse.Namespace) -> int:
    dataset = open_dataset(
        arguments.data, _discard, labels=arguments.label_key, image=arguments.image_key
    )
    loader = DataLoader(
        dataset, 32, on_error="skip", max_errors=1.0, sample_timeout=arguments.timeout
    )
    warnings.filterwarnings("ignore", "In epoch|Starting the workers")
    good = listed = 0
    with loader, tqdm(total=len(dataset), unit="image", leave=False) as progress:
        for images, _ in loader:
            good += len(images)
            listed = _list_new_errors(loader, listed)
            progress.update(good + listed - progress.n)
        listed = _list_new_errors(loader, listed)
    print(f"{len(dataset)} images checked: {good} good, {listed} bad.", flush=True)
    return 1 if listed else 0


def _discard(image: Image.Image) -> int:
    """Ignore the image. A transform that takes a PIL image forces the whole file to be decoded."""
    return 0


def _list_new_errors(loader: DataLoader, listed: int) -> int:
    """Print the errors after the first `listed`, and return the total number of errors."""
    errors = loader.errors
    for error in errors[listed:]:
        tqdm.write(str(error))
    return len(errors)
