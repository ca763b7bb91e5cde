"""The native engine. It decodes only the region that a plan needs, and runs it in one kernel."""

from __future__ import annotations

from typing import Any

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import Image

from ..diagnostics import timing
from . import context, engines
from .jpeg import Jpeg
from .pillow import Data, pixels_of_core
from .plan import INTERLEAVED, Conversion, Form, Plan, TorchFilter, table_for
from .png import Png
from .sources import Encoded, Pixels, PixelSource

PILLOW = tuple(int(part) for part in PIL.__version__.split(".")[:2])
# The key of the core in an image's `__dict__`. Since Pillow 11, `im` is a property.
CORE = "_im" if PILLOW >= (11, 0) else "im"


def recognise(data: Data, exif_transpose: bool) -> Encoded | None:
    """Return the file with its header read, or None if Pillow must decode it."""
    file = Jpeg.recognise(data, exif_transpose) or Png.recognise(data, exif_transpose)
    if file:
        timing.note_file("JPEG" if isinstance(file, Jpeg) else "PNG", file.size)
        if cache := context.current().cache:
            cache.fill(file)
    return file


def write(source: PixelSource, plan: Plan, out: NDArray[Any], conversion: Conversion) -> bool:
    """Run a plan on a source, and write the result to `out`. Returns False if Pillow must do it."""
    # Apply the orientation to the plan, so that only the small result has to be transposed.
    width, height = source.size
    x = plan.x.mirrored(width) if source.orientation in (2, 3, 6, 7) else plan.x
    y = plan.y.mirrored(height) if source.orientation in (3, 4, 7, 8) else plan.y
    sideways = source.orientation >= 5
    stored = Plan(y, x, plan.resample) if sideways else Plan(x, y, plan.resample)
    region = source.region(stored.needed())
    if not region:
        return False
    pixels, box = region
    if sideways:
        turned = np.empty((x.size, y.size, 3), np.uint8)
        _render(pixels, box[:2], stored, not vertical_first(plan), turned, INTERLEAVED)
        upright = np.ascontiguousarray(turned.transpose(1, 0, 2))
        _render(upright, (0, 0), Plan.whole(x.size, y.size), False, out, conversion)
    else:
        _render(pixels, box[:2], stored, vertical_first(plan), out, conversion)
    return True


def write_image(image: Image.Image, plan: Plan, out: NDArray[Any], conversion: Conversion) -> None:
    """Run a plan on a decoded RGB image, and write the result to `out`."""
    box = plan.needed()
    image.load()
    core = vars(image).get(CORE)
    is_real = type(core).__name__ == "ImagingCore"  # a lazy image must compute only this box
    pixels = pixels_of_core(core, box) if is_real else np.asarray(image.crop(box))
    _render(pixels, box[:2], plan, vertical_first(plan), out, conversion)


def _render(
    pixels: Pixels,
    corner: tuple[int, int],
    plan: Plan,
    is_vertical_first: bool,
    out: NDArray[Any],
    conversion: Conversion,
) -> None:
    """Run the kernel. `pixels` is the part of the source whose top left is at `corner`."""
    resample = plan.resample or Image.Resampling.NEAREST
    form, table = kernel_form(conversion)
    engines.kernels.render(
        pixels,
        *corner,
        plan.x,
        plan.y,
        resample,
        is_vertical_first,
        out,
        form,
        conversion.mean,
        conversion.std,
        engines.simd,
        table,
    )


def kernel_form(conversion: Conversion) -> tuple[Form, NDArray[Any] | None]:
    """Return the form that the kernel writes, and the table in which it looks the levels up."""
    if (table := table_for(conversion)) is None:
        return conversion.form, None
    return Form.HWC if conversion.channels_last else Form.CHW, table


def pass_order() -> int:
    """Return the rule of `vertical_first` as a value of `enum pass_order` in csrc/run.h."""
    return (PILLOW >= (12, 2)) + (PILLOW >= (13, 0))


def vertical_first(plan: Plan) -> bool:
    """Return whether the installed Pillow would resize vertically first.

    The order must match, because the other order changes pixel values by up to 16.
    """
    if isinstance(plan.resample, TorchFilter):
        return False
    narrower, shorter = plan.x.length - plan.x.scaled, plan.y.length - plan.y.scaled
    if PILLOW >= (13, 0):
        return shorter > max(0, 2 * narrower)
    return PILLOW >= (12, 2) and shorter > 0 and plan.y.length > 100 * plan.x.length
