"""Write one image with a grid of augmented samples, each labelled with its label."""

from __future__ import annotations

import argparse
import itertools
import math
import numbers
import os
from typing import Any

from PIL import Image, ImageDraw

from ..datasets.images import ImageList
from ..errors import DatasetError, OptionError, printable
from ..options import whole_number
from ..sequential import SequentialLoader
from ..transforms.recipes import IMAGE_SIZES, recipe
from .sources import add_source_arguments, open_dataset

_GAP, _CAPTION = 4, 14  # pixels
_MAX_CAPTION = 300  # characters
_MAX_PIXELS = 50_000_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    add = parser.add_argument
    add("-o", "--output", default="shmloader-preview.png", help="default: %(default)s")
    add("--count", type=int, default=24, help="samples or views to show (default: %(default)s)")
    add("--image-size", type=int, default=224, help="default: %(default)s")
    add(
        "--recipe",
        choices=list(IMAGE_SIZES),
        default="imagenet",
        help="imagenet (default): a random resized crop and a flip; ffhq: a resize and a flip; "
        "randaugment, trivialaugment: imagenet and that step; multicrop: DINO's ten views",
    )
    add("--seed", type=int, default=0, help="default: %(default)s")


def run(arguments: argparse.Namespace) -> int:
    size = whole_number("--image-size", arguments.image_size)
    count = whole_number("--count", arguments.count)
    if count * size * size > _MAX_PIXELS:
        raise OptionError("The sheet would exceed 50 megapixels: lower --count or --image-size.")
    extension = os.path.splitext(arguments.output)[1].lower()
    if Image.registered_extensions().get(extension) not in Image.SAVE:
        raise OptionError("--output must end in an image extension, such as .png or .jpg")
    transform = recipe(arguments.recipe, size, normalize=False)
    dataset = open_dataset(
        arguments.data, transform, labels=arguments.label_key, image=arguments.image_key
    )
    with SequentialLoader(
        dataset, shuffle=True, seed=arguments.seed, on_error="skip", max_errors=1.0
    ) as loader:
        views = (
            (Image.fromarray(view[0]), _caption(dataset, labels))
            for images, labels in loader
            for view in (images if isinstance(images, list) else [images])
        )
        tiles = list(itertools.islice(views, count))
    if not tiles:
        raise DatasetError("No image could be loaded. `shmloader check` lists the reasons.")
    _sheet(tiles, size).save(arguments.output)
    print(f"Wrote {len(tiles)} samples to {printable(arguments.output)}")
    return 0


def _caption(dataset: ImageList, labels: Any) -> str:
    """Return the text for the labels of a batch of one sample. Of several, it shows the first."""
    while isinstance(labels, tuple | dict):
        labels = next(iter(labels.values() if isinstance(labels, dict) else labels))
    label, classes = labels[0], getattr(dataset, "classes", None) or ()
    is_class = isinstance(label, numbers.Integral) and 0 <= int(label) < len(classes)
    return str(classes[int(label)] if is_class else label)[:_MAX_CAPTION]


def _sheet(tiles: list[tuple[Image.Image, str]], size: int) -> Image.Image:
    """Return a grid of the tiles, each an image with its caption below it."""
    columns = min(len(tiles), math.ceil(math.sqrt(1.5 * len(tiles))))
    across, down = size + _GAP, size + _CAPTION + _GAP
    rows = math.ceil(len(tiles) / columns)
    sheet = Image.new("RGB", (columns * across + _GAP, rows * down + _GAP), "white")
    for number, (image, name) in enumerate(tiles):
        tile = Image.new("RGB", (size, size + _CAPTION), "white")  # clips a long caption
        tile.paste(image)
        # Pillow's built-in font has few glyphs.
        caption = printable(name).encode("ascii", "backslashreplace").decode()
        ImageDraw.Draw(tile).text((0, size + 1), caption, fill="black")
        sheet.paste(tile, (_GAP + number % columns * across, _GAP + number // columns * down))
    return sheet
