"""Draws a sheet of a dataset's samples, for `dataset.preview()` and `shmloader preview`."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from ...errors import PATH_NOTE, DatasetError, OptionError, name_sample, printable, warn
from ...options import whole_number
from ...rng.generators import UserGenerators
from ...rng.seeds import SHUFFLE, sample_seed, sort_keys
from .summary import counted
from .views import View, ViewFinder, pictures

Tile = tuple[Image.Image, str]  # a picture and its caption

MAX_PIXELS = 50_000_000
_GAP, _CAPTION = 4, 14  # pixels
_SMALLEST, _LARGEST = 96, 256  # pixels on a tile's longer side, unless a size is given
_MAX_CAPTION = 300  # characters
_MOST_FAILURES = 200  # in a row


def preview(dataset: Any, path: Any, count: int, seed: int) -> Image.Image:
    """Check the arguments of `ImageList.preview`, and do its work."""
    if (count := whole_number("count", count)) > (most := MAX_PIXELS // _LARGEST**2):
        raise OptionError(f"count must be at most {most}, not {count}")
    path = None if path is None else output_path("path", path)
    tiles = load_tiles(dataset, count, whole_number("seed", seed, least=None), _LARGEST)
    size = max(max(image.size) for image, _ in tiles)
    zoom = -(-_SMALLEST // size)  # so that a caption fits
    tiles = [(_enlarged(image, zoom), caption) for image, caption in tiles]
    sheet = draw_sheet(tiles, size * zoom)
    if path:
        sheet.save(path)
    return sheet


def output_path(name: str, path: object) -> str:
    """Return a path that Pillow can write an image to, or raise OptionError."""
    text = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
    if Image.registered_extensions().get(os.path.splitext(text)[1].lower()) not in Image.SAVE:
        raise OptionError(f"{name} must end in an image extension, such as .png or .jpg")
    return os.path.expanduser(text)


def load_tiles(dataset: Any, count: int, seed: int, longest_side: int) -> list[Tile]:
    """Return up to `count` tiles: the first views that a loader with shuffle=True would give."""
    finder, generators = ViewFinder(dataset, longest_side), UserGenerators(dataset)
    views: list[View] = []
    captions: list[str] = []
    failures: list[str] = []
    with generators.preserved():
        for sample in _samples(dataset, seed, generators, failures):
            images, label = _image_and_label(sample)
            if not (found := list(finder.views(images))):
                shape = f" of shape {tuple(images.shape)}" if hasattr(images, "shape") else ""
                raise DatasetError(
                    f"Cannot draw this {type(images).__name__}{shape}. The transform must return "
                    "images, or arrays with 1, 3 or 4 channels."
                )
            views += found
            captions += [_caption(dataset, label)] * len(found)
            if len(views) >= count:
                break
    if not views:
        why = f"The first failure is {failures[0]}" if failures else "The dataset is empty"
        raise DatasetError(f"No image could be loaded. {why}")
    if failures:
        warn(f"The preview leaves out {counted(len(failures), 'sample')}, such as {failures[0]}")
    return list(zip(pictures(views[:count]), captions, strict=False))


def _samples(
    dataset: Any, seed: int, generators: UserGenerators, failures: list[str]
) -> Iterator[Any]:
    """Yield shuffled samples. A bad file is added to `failures`, but a step's error is raised."""
    in_a_row = 0
    for place, index in enumerate(map(int, np.argsort(sort_keys(len(dataset), SHUFFLE, seed, 0)))):
        generators.seed(sample_seed(seed, 0, place, index))
        try:
            sample = dataset[index]
        except (OSError, DatasetError) as error:
            failures.append(f"{name_sample(index, getattr(error, PATH_NOTE, None))}: {error}")
            if (in_a_row := in_a_row + 1) == _MOST_FAILURES:
                return
        else:
            in_a_row = 0
            yield sample


def _image_and_label(sample: Any) -> tuple[Any, Any]:
    if isinstance(sample, tuple) and len(sample) > 1:
        return sample[0], sample[1]
    return sample, sample.get("label", "") if isinstance(sample, Mapping) else ""


def _caption(dataset: Any, label: Any) -> str:
    """Return the text for a label. Of several labels, it shows the first."""
    while isinstance(label, tuple) and label:
        label = label[0]
    label = label.item() if getattr(label, "ndim", None) == 0 else label
    classes: Any = getattr(dataset, "classes", None)
    is_class = isinstance(label, numbers.Integral) and classes is not None
    return str(classes[label] if is_class and 0 <= label < len(classes) else label)[:_MAX_CAPTION]


def _enlarged(image: Image.Image, zoom: int) -> Image.Image:
    return image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)


def draw_sheet(tiles: list[Tile], size: int) -> Image.Image:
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
