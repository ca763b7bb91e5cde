"""Runs a Hugging Face image processor as one plan, if it keeps the steps of its base class.

Any other processor still gains from the hook in torch's resize.
"""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ..imaging import context
from ..imaging.planned import PlannedImage
from ..imaging.program import Kind, Operation
from ..imaging.sources import PixelSource
from ..transforms import operations
from . import tensors, torchvision
from .patches import Function, Library, Patch, is_from

_MODULE = "transformers.image_processing_backends"
_HOOKED = "_preprocess_image_like_inputs"
_SKIPPED = ["_prepare_image_like_inputs", "_prepare_images_structure", "fetch_images"]
_SKIPPED += ["process_image", "_preprocess", "resize", "center_crop", "rescale_and_normalize"]
_SKIPPED += ["rescale", "normalize"]
_UNSET = ("do_pad", "device", "input_data_format")
_LEAST_SIDE = 5  # below this, the channels' axis is a guess
_MOST_RECIPES = 16


class _Recipe(NamedTuple):
    """What a processor does to every image, with one set of options."""

    resizing: Operation
    crop: tuple[int, int] | None  # the width and the height
    table: tensors.Table
    result: type  # BatchFeature

    def run(self, images: list[PlannedImage]) -> Any:
        images = [operations.run(self.resizing, image) for image in images]
        if self.crop:
            images = [_centre(image, *self.crop) for image in images]
        if len({image.size for image in images}) > 1:
            return None
        out = tensors.empty((len(images), 3, *images[0].size[::-1]), self.table.dtype)
        for number, image in enumerate(images):
            self.table.write(image, out[number])
        return self.result({"pixel_values": out})


def _centre(image: PlannedImage, width: int, height: int) -> PlannedImage:
    return image.crop((image.size[0] - width) // 2, (image.size[1] - height) // 2, width, height)


def _hook(original: Function) -> Function:
    base = sys.modules[_MODULE].TorchvisionBackend
    recipes: dict[object, _Recipe | None] = {}

    def preprocess(self: Any, images: Any, *arguments: Any, **options: Any) -> Any:
        kind, result = type(self), None
        is_stock = all(getattr(kind, name, 0) is getattr(base, name) for name in _SKIPPED)
        if (
            is_stock
            and not arguments
            and context.lazy_images()
            and not vars(self).keys() & _SKIPPED
        ):
            planned = list(map(_planned, images if type(images) in (list, tuple) else [images]))
            has_arrays = any(hasattr(each, "ndim") for each in options.values())  # repr rounds
            if (
                planned
                and all(planned)
                and options.get("return_tensors") == "pt"
                and not has_arrays
            ):
                key = kind, repr(options), sys.modules["torch"].get_default_dtype()
                if key not in recipes and len(recipes) < _MOST_RECIPES:
                    recipes[key] = _checked_recipe(original, self, options)
                recipe = recipes.get(key)
                result = recipe and recipe.run(planned)  # type: ignore[arg-type]
        return original(self, images, *arguments, **options) if result is None else result

    return preprocess


def _planned(image: Any) -> PlannedImage | None:
    planned = tensors.planned_image(image)
    is_usual = planned and min(planned.size) >= _LEAST_SIDE and "transparency" not in image.info
    return planned if is_usual else None


def _checked_recipe(original: Function, processor: Any, options: dict[str, Any]) -> _Recipe | None:
    """Return the recipe for these options, if it gives the processor's own result on two images."""
    noise = np.random.RandomState(0).randint(0, 256, (67, 101, 3), np.uint8)
    try:
        with context.changed(lazy=None, allocate=None):
            recipe = _recipe(original, processor, options)
            for pixels in (noise, np.ascontiguousarray(noise[:, :42])) if recipe else ():
                theirs = original(processor, Image.fromarray(pixels), **options)
                ours = recipe and recipe.run([PlannedImage(PixelSource.of(pixels))])
                if _described(ours) != _described(theirs):
                    return None
    except Exception:  # the processor raises it again
        return None
    return recipe


def _described(result: Any) -> object:
    tensor = result["pixel_values"]
    return type(result), list(result), tensor.dtype, tensor.stride(), tensor.numpy().tobytes()


def _recipe(original: Function, processor: Any, options: dict[str, Any]) -> _Recipe | None:
    from . import resize  # it imports torchvision

    size, name = options["size"], Image.Resampling(options["resample"]).name
    resample = resize.filter_named(name.lower())
    if any(map(options.get, _UNSET)) or not options["do_resize"] or not resample:
        return None
    if size.shortest_edge and not size.longest_edge:
        width = height = size.shortest_edge
        resizing = Operation(Kind.RESIZE_SHORTER, width, 0, resample)
    elif not (size.shortest_edge or size.max_height):
        width, height = size.width, size.height
        resizing = Operation(Kind.RESIZE, width, height, resample)
    else:
        return None
    crop = options["do_center_crop"] and (options["crop_size"].width, options["crop_size"].height)
    if min(width, height) < _LEAST_SIDE or (crop and (crop[0] > width or crop[1] > height)):
        return None
    unmoved = options | {"do_resize": False, "do_center_crop": False}
    levels = original(processor, tensors.levels(), **unmoved)
    table = tensors.table_for(object(), 3, lambda: levels["pixel_values"][0])
    return table and _Recipe(resizing, crop or None, table, type(levels))


def _owners() -> list[Any]:
    base = getattr(sys.modules[_MODULE], "TorchvisionBackend", None)
    return list(base.__mro__[:2]) if base else []


def _why_unfit() -> str | None:
    owners = _owners()
    if not owners or _HOOKED not in vars(owners[1]):
        return "its image processors have changed"
    for name in (_HOOKED, *_SKIPPED):
        if not is_from(getattr(owners[0], name, None), "transformers"):
            return f"its image processors' {name} has been replaced"
    return torchvision.why_replaced()


def _explain() -> str:
    if reason := _why_unfit():
        return f"transformers: runs as it is, since {reason}."
    return "transformers: an image processor with the usual steps runs as one plan."


LIBRARY = Library(
    _MODULE, _why_unfit, lambda: [Patch.of(_owners()[1], _HOOKED, _hook)], _owners, explain=_explain
)
