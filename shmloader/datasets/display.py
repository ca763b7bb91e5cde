"""How an image dataset shows itself: as a line of text, and as a sheet of its samples."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..errors import (
    PATH_NOTE,
    DatasetError,
    OptionError,
    hide_secrets,
    name_sample,
    printable,
    warn,
)
from ..options import whole_number
from ..rng.generators import UserGenerators
from ..rng.reachable import reachable
from ..rng.seeds import SHUFFLE, sample_seed, sort_keys
from ..transforms.containers import MultiCrop
from ..transforms.values import is_tensor

Floats = NDArray[np.float32]
Tile = tuple[Image.Image, str]  # a picture and its caption

MAX_PIXELS = 50_000_000
_GAP, _CAPTION = 4, 14  # pixels
_SMALLEST, _LARGEST = 96, 256  # pixels on a tile's longer side, unless a size is given
_MAX_CAPTION = 300  # characters
_MOST_FAILURES = 200  # in a row
_CHANNELS = (1, 3, 4)
_USUAL_RANGES = ((0, 1), (-1, 1), (0, 255))
_OVERSHOOT = 0.2  # the share of a range by which a resize of floats may leave it
_SQUARE = 8  # pixels, in the pattern behind transparent parts


def summary(dataset: Any) -> str:
    """Return the `repr` of a dataset. It reads no file, and shows no password or signature."""
    # `len` would make a dataset list its samples.
    facts = [_counted(len(dataset), "sample") if "_labels" in vars(dataset) else "not listed yet"]
    if isinstance(classes := getattr(dataset, "classes", None), Sized):
        facts.append(_counted(len(classes), "class", "classes"))
    facts.append(hide_secrets(f"transform={getattr(dataset, 'transform', None)!r}"))
    return f"<{_title(dataset)}: {', '.join(facts)}>"


def _title(dataset: Any) -> str:
    """Return the name of a dataset's class, with its first path or URL."""
    if "_whole" in vars(dataset):
        return f"subset of {_title(dataset._whole)}"
    origin = getattr(dataset, dataset._origin_attribute, None)
    given = origin if isinstance(origin, list) else [origin] if origin else []
    first = f" {printable(str(given[0]))!r}" if given else ""
    more = f" and {len(given) - 1} more" if len(given) > 1 else ""
    return f"{type(dataset).__name__}{first}{more}"


def _counted(count: int, one: str, several: str = "") -> str:
    return f"{count} {one if count == 1 else several or one + 's'}"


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
    finder, generators = _ViewFinder(dataset, longest_side), UserGenerators(dataset)
    views: list[_View] = []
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
        warn(f"The preview leaves out {_counted(len(failures), 'sample')}, such as {failures[0]}")
    return list(zip(_pictures(views[:count]), captions, strict=False))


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
    from PIL import ImageDraw  # slow to import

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


class _View(NamedTuple):
    """One image of a sample, as (H, W, C). If `is_scaled`, 0 is black and 1 is white."""

    values: Floats
    is_scaled: bool


class _Normalization(NamedTuple):
    mean: Floats
    std: Floats


class _ViewFinder:
    """Finds the images in what a dataset's transform returns, and undoes their Normalize."""

    def __init__(self, dataset: Any, longest_side: int) -> None:
        self._longest_side = longest_side
        crops = [step for step in reachable(dataset.transform) if isinstance(step, MultiCrop)]
        found = list(map(_normalizations, crops[0].transforms)) if crops else []
        self._of_each_view = [steps or [None] for steps in found] if any(found) else []
        # A subclass may have steps of its own, but those need not be in use.
        self._of_any_view = _normalizations(dataset.transform) or [None, *_normalizations(dataset)]

    def views(self, value: Any) -> Iterator[_View]:
        arrays = list(_arrays(value))
        own = self._of_each_view if len(self._of_each_view) == len(arrays) else [[]] * len(arrays)
        for array, steps in zip(arrays, own, strict=True):
            values = _shrunk(array, self._longest_side)
            if array.dtype == np.uint8:
                yield _View(values / np.float32(255), is_scaled=True)
            else:
                yield _restored(values, steps or self._of_any_view)


def _arrays(value: Any) -> Iterator[NDArray[Any]]:
    """Yield each image in a value, as (H, W, C)."""
    if isinstance(value, Image.Image):
        value = np.asarray(value if value.mode[0] in "IF" else value.convert("RGBA"))
    elif is_tensor(value):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _arrays(item)
    elif not isinstance(value, np.ndarray) or value.dtype.kind in "OUSc" or not value.size:
        return
    elif value.ndim > 3:
        yield from _arrays(list(value))
    elif value.ndim == 2:
        yield value[..., None]
    elif value.ndim == 3:
        first, last = value.shape[0] in _CHANNELS, value.shape[2] in _CHANNELS
        if last and (not first or value.dtype == np.uint8):
            yield value
        elif first:
            yield np.moveaxis(value, 0, -1)


def _shrunk(array: NDArray[Any], longest_side: int) -> Floats:
    planes = []
    for plane in np.moveaxis(array, -1, 0):
        image = Image.fromarray(np.nan_to_num(plane.astype(np.float32), posinf=0, neginf=0))
        image.thumbnail((longest_side, longest_side), Image.Resampling.BOX, reducing_gap=None)
        planes.append(np.asarray(image))
    return np.stack(planes, -1)


def _normalizations(root: object) -> list[_Normalization | None]:
    """Return the Normalize steps in `root`. Ours, torchvision's and Albumentations' look alike."""
    found: list[_Normalization | None] = []
    steps: Any = reachable(root)
    for step in steps:
        if any(kind.__name__ == "Normalize" for kind in type(step).__mro__):
            with suppress(AttributeError, TypeError, ValueError):
                mean, std = (
                    np.asarray(v).astype(np.float32).ravel() for v in (step.mean, step.std)
                )
                if np.isfinite([*mean, *std]).all():
                    found.append(_Normalization(mean, std))
    return found


def _restored(values: Floats, steps: Sequence[_Normalization | None]) -> _View:
    """Undo the step that brings the values nearest to the range 0 to 1. None is no step."""
    views = [
        _View(values * step.std + step.mean, True) if step else _View(values, False)
        for step in steps
        if not step or {len(step.mean), len(step.std)} <= {1, values.shape[2]}
    ]
    return min(views, key=_excess, default=_View(values, False))


def _excess(view: _View) -> float:
    return float(np.abs(view.values - view.values.clip(0, 1)).mean())


def _pictures(views: Sequence[_View]) -> list[Image.Image]:
    """Return each view as an RGB image. Those whose range is unknown are all scaled alike."""
    low, high = _range([view.values for view in views if not view.is_scaled])
    return [_picture(v if is_scaled else (v - low) / (high - low)) for v, is_scaled in views]


def _range(arrays: list[Floats]) -> tuple[float, float]:
    least = min((float(array.min()) for array in arrays), default=0)
    most = max((float(array.max()) for array in arrays), default=0)
    for low, high in _USUAL_RANGES:
        margin = _OVERSHOOT * (high - low)
        is_centred = low == 0 and least < -most / 2  # as normalised values are
        if low - margin <= least and most <= high + margin and not is_centred:
            return low, high
    return least, max(most, least + 1)


def _picture(values: NDArray[Any]) -> Image.Image:
    values = values.clip(0, 1)
    if values.shape[2] == 4:
        rows, columns = np.indices(values.shape[:2]) // _SQUARE
        pattern = np.where((rows + columns) % 2, 0.6, 0.8)[..., None]
        values = values[..., :3] * values[..., 3:] + pattern * (1 - values[..., 3:])
    levels = np.rint(255 * values).astype(np.uint8)
    return Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels).convert("RGB")
