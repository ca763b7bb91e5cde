"""The hooks for torchvision's Gaussian blur, on Pillow's images and on uint8 tensors.

torchvision calls `conv2d` on floats, and rounds the sums. The last bit of a sum depends on the
order of its terms, so the hooks act only where torch is seen to add them as our kernel does.
"""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from ..imaging import engines, photometric
from ..imaging.context import lazy_images
from ..imaging.sources import Pixels
from . import tensors
from .patches import Function, MakeHook
from .pending import Pending, is_pillows, pixels_of

_LARGEST_PROBE = 255  # pixels on a side
_LEAST_BYTES = 2048  # for a smaller image, our checks would cost as much as we could gain


def targets(module: Any) -> list[tuple[Any, str, MakeHook]]:
    """Return what to replace, given `torchvision.transforms` or its `v2`."""
    is_v2 = module.__name__.endswith("v2")
    home = module.functional._misc if is_v2 else module._functional_tensor
    blur = functools.partial(_blurred, home._get_gaussian_kernel2d)
    if is_v2:
        blur = functools.partial(_with_tv_tensors, home.tv_tensors, blur)
        return [
            (module.GaussianBlur, "transform", functools.partial(_step, blur)),
            (home, "_get_kernel", functools.partial(_dispatch, home, blur)),
        ]
    return [
        (module.functional, "gaussian_blur", functools.partial(_function, blur)),
        (home, "gaussian_blur", functools.partial(_tensor_function, blur)),
    ]


def _function(blur: Function, original: Function) -> Function:
    def gaussian_blur(img: Any, kernel_size: Any, sigma: Any = None) -> Any:
        result = blur(img, kernel_size, sigma)
        return original(img, kernel_size, sigma) if result is None else result

    return gaussian_blur


def _tensor_function(blur: Function, original: Function) -> Function:
    """For the function behind v1's. A script that has imported v1's by name reaches only this."""

    def gaussian_blur(img: Any, kernel_size: Any, sigma: Any) -> Any:
        is_usual = not is_pillows(img) and {type(kernel_size), type(sigma)} <= {list, tuple}
        result = blur(img, kernel_size, sigma) if is_usual else None
        return original(img, kernel_size, sigma) if result is None else result

    return gaussian_blur


def _step(blur: Function, original: Function) -> Function:
    """For `GaussianBlur.transform` of v2."""

    def transform(self: Any, inpt: Any, params: Any) -> Any:
        result = blur(inpt, self.kernel_size, params["sigma"]) if "sigma" in params else None
        return original(self, inpt, params) if result is None else result

    return transform


def _dispatch(home: ModuleType, blur: Function, original: Function) -> Function:
    """For v2's `gaussian_blur`. It cannot be replaced, since it is the key of its own kernels."""

    def get_kernel(functional: Any, *arguments: Any, **keywords: Any) -> Any:
        kernel = original(functional, *arguments, **keywords)
        return _function(blur, kernel) if functional is home.gaussian_blur else kernel

    return get_kernel


def _with_tv_tensors(tv_tensors: ModuleType, blur: Function, image: Any, *arguments: Any) -> Any:
    if type(image) is not tv_tensors.Image:
        return blur(image, *arguments)
    result = blur(image.as_subclass(sys.modules["torch"].Tensor), *arguments)
    return None if result is None else tv_tensors.wrap(result, like=image)


def _blurred(make_weights: Function, image: Any, kernel_size: Any, sigma: Any) -> Any:
    """Return the blurred image or tensor, or None if torchvision must do it."""
    shape = _shape_of(image) if lazy_images() else None
    if shape is None:
        return None
    torch, sizes = sys.modules["torch"], _pair(kernel_size)
    if list(map(type, sizes)) != [int, int]:
        return None
    sigmas = [size * 0.15 + 0.35 for size in sizes] if sigma is None else _pair(sigma)
    if len(sigmas) != 2 or not all(type(each) in (int, float) for each in sigmas):
        return None
    for size, each, side in zip(sizes, sigmas, (shape.width, shape.height), strict=True):
        if not (size % 2 and 0 < size < 2 * side and side > 1 and 1e-3 < each < 1e6):
            return None
    if torch.is_autocast_enabled("cpu") or torch.jit.is_tracing():
        return None
    if not _sums_match(shape, _Shape(1, sizes[1], sizes[0]), _settings()):
        return None
    weights = make_weights(sizes, sigmas, torch.float32, torch.device("cpu")).numpy()
    if not is_pillows(image):
        pixels = photometric.convolve_as_torch(_interleaved(image), weights)
        return None if pixels is None else _planar(pixels)
    image.load()
    pixels = photometric.convolve_as_torch(pixels_of(image), weights)
    return None if pixels is None else Pending(pixels, image.mode).to_image()


class _Shape(NamedTuple):
    channels: int
    height: int
    width: int


def _shape_of(image: Any) -> _Shape | None:
    """Return None for anything but one RGB or grey image of bytes that is not tiny."""
    if is_pillows(image):
        is_usual = image.mode in ("RGB", "L")
        is_usual = is_usual and len(image.mode) * image.height * image.width >= _LEAST_BYTES
        return _Shape(len(image.mode), image.height, image.width) if is_usual else None
    torch = sys.modules["torch"]
    if type(image) is not torch.Tensor or image.dtype != torch.uint8:
        return None
    if image.numel() < _LEAST_BYTES or image.is_nested:
        return None
    is_usual = image.is_cpu and image.layout == torch.strided and image.ndim == 3
    if not is_usual or not tensors.has_memory(image):
        return None
    return _Shape(*image.shape) if len(image) in (1, 3) else None


def _pair(value: Any) -> list[Any]:
    return list(value) if type(value) in (list, tuple) else [value, value]


def _interleaved(tensor: Any) -> Pixels:
    if planned := tensors.planned_tensor(tensor):
        return planned.pixels()
    grey = tensors.memory_of(tensor, tuple(tensor.shape), tensor.stride())
    return np.ascontiguousarray(grey.transpose(1, 2, 0))


def _planar(pixels: Pixels) -> Any:
    """Return a contiguous tensor, as torchvision does for one image of any layout."""
    height, width, channels = pixels.shape
    planes = pixels
    if channels == 3:
        planes = np.empty((3 * height, width, 1), np.uint8)
        engines.kernels.split(planes, pixels, engines.simd)
    return sys.modules["torch"].from_numpy(planes.reshape(channels, height, width)).clone()


def _settings() -> tuple[object, ...]:
    """Return all but the shapes that decides which code `conv2d` runs."""
    torch = sys.modules["torch"]
    onednn = torch.backends.mkldnn
    precision = getattr(getattr(onednn, "conv", None), "fp32_precision", None)
    return onednn.enabled, precision, torch.get_num_threads()


def _sums_match(image: _Shape, kernel: _Shape, settings: object) -> bool:
    """Return whether `conv2d` adds the terms for this image as our kernel does.

    For a 1 x 1 kernel, or a small one on a grey image, torch may multiply matrices. The order
    then varies with the sizes. oneDNN's does not, so images of similar sizes share one probe.
    """
    height, width = (min(2 ** side.bit_length() - 1, _LARGEST_PROBE) for side in image[1:])
    similar = _Shape(image.channels, height, width)
    is_matrix_product = kernel[1:] == (1, 1) or (image.channels == 1 and min(kernel[1:]) <= 3)
    onednn = sys.modules["torch"].backends.mkldnn
    uses_onednn = onednn.is_available() and onednn.enabled and not is_matrix_product
    return uses_onednn and _probe(similar, kernel, settings)


def _padded(image: _Shape, kernel: _Shape) -> tuple[int, ...]:
    return 1, image.channels, image.height + kernel.height - 1, image.width + kernel.width - 1


@functools.lru_cache(1024)
def _probe(image: _Shape, kernel: _Shape, settings: object) -> bool:
    """Compare the float sums of a few rows of noise. Bytes would hide nearly every difference."""
    torch, rng = sys.modules["torch"], np.random.default_rng(0)
    levels = rng.integers(0, 256, _padded(image, kernel)).astype(np.float32)
    weights = rng.random((kernel.height, kernel.width), np.float32)
    expanded = torch.from_numpy(weights).expand(image.channels, *kernel)
    theirs = torch.conv2d(torch.from_numpy(levels), expanded, groups=image.channels).numpy()
    rows = np.array([0, image.height // 2, image.height - 1])
    ours = np.zeros_like(theirs[:, :, rows])
    for y, row_of_weights in enumerate(weights):
        wide = levels[:, :, rows + y].astype(np.float64)  # so that only the sum is rounded
        for x, weight in enumerate(row_of_weights):
            ours = (ours + wide[..., x : x + image.width] * weight).astype(np.float32)
    return np.array_equal(ours, theirs[:, :, rows])
