"""The hooks in torchvision: which functions are replaced, and the probe for that."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from PIL import Image, ImageEnhance

from ..imaging import photometric
from ..imaging.context import lazy_images
from ..imaging.photometric import LARGEST_FACTOR
from ..imaging.sources import Pixels
from . import blur, draws, tensors
from .patches import Function, Library, MakeHook, Patch, is_from, replaced_in
from .pending import Pending

V1, V2 = "torchvision.transforms", "torchvision.transforms.v2"

# By torchvision's function: ours, the largest factor, and names in the versions that ours fits.
_ADJUSTMENTS: dict[str, tuple[Callable[[Pixels, float], Pixels], float, set[str]]] = {
    "adjust_brightness": (photometric.brightness, LARGEST_FACTOR, {"Brightness", "enhance"}),
    "adjust_contrast": (photometric.contrast, LARGEST_FACTOR, {"Contrast", "enhance"}),
    "adjust_saturation": (photometric.saturation, LARGEST_FACTOR, {"Color", "enhance"}),
    "adjust_hue": (photometric.hue, 0.5, {"split", "int32", "merge"}),
}


def _targets(package: str) -> list[tuple[Any, str, MakeHook]]:
    from . import compose, resize  # they import torch

    module = sys.modules[package]
    if package == V2:
        return [
            (module.Compose, "forward", functools.partial(compose.hook, module)),
            (module.functional._geometry, "interpolate", resize.hook),
            *blur.targets(module),
        ]
    return [
        (module.Compose, "__call__", functools.partial(compose.hook, module)),
        (module.RandomResizedCrop, "get_params", draws.hook),
        *blur.targets(module),
        (module.functional, "to_tensor", _to_tensor),
        (module._functional_tensor, "normalize", _normalize),
        *((module._functional_pil, name, _adjust) for name in _ADJUSTMENTS),
    ]


def _why_unfit(package: str) -> str | None:
    """Return why the hooks do not fit V1 or V2, or None if they do."""
    version = sys.modules["torchvision"].__version__
    if not version.startswith("0.") or int(version.split(".")[1]) < 21:
        return f"the hooks are not made for torchvision {version}"
    try:
        targets = _targets(package)
    except AttributeError as error:
        return f"torchvision has changed ({error})"
    for owner, name, _ in targets:
        if not is_from(getattr(owner, name, None), "torch", "torchvision"):
            return _replaced(owner, name)
    return why_replaced()


def why_replaced() -> str | None:
    """Return words for a function of torchvision's steps that the program has replaced, or None."""
    for module in _functional_modules():
        if name := replaced_in(module, "torch", "torchvision") or _misnamed_in(module):
            return _replaced(module, name)
    for name, module in sys.modules.copy().items():
        if name.startswith(V1) and not inspect.ismodule(vars(module).get("F", module)):
            return _replaced(module, "F")
    kernels = getattr(sys.modules.get(f"{V2}.functional._utils"), "_KERNEL_REGISTRY", {})
    for function, by_type in kernels.items():
        for kind, kernel in by_type.items():
            is_stock = kind.__module__.startswith(("torch", "PIL")) and is_from(
                function, "torchvision"
            )
            if is_stock and not is_from(kernel, "torchvision"):
                return f"torchvision's kernel for {function.__name__} has been replaced"
    return None


def _misnamed_in(module: ModuleType) -> str | None:
    """Return a name that refers to another one of torchvision's functions than it should."""
    has_aliases = module.__name__.startswith(V2)
    if has_aliases and module.__name__ != f"{V2}.functional":
        return None
    for name, value in vars(module).items():
        if is_from(value, "torchvision") and value.__name__ != name:
            home = sys.modules.get(value.__module__)
            if not has_aliases or getattr(home, name, None) is not value:
                return name
    return None


def _replaced(owner: Any, name: str) -> str:
    return f"torchvision's {owner.__name__.rpartition('.')[2]}.{name} has been replaced"


def _functional_modules() -> list[ModuleType]:
    starts = f"{V1}.functional", f"{V1}._functional", f"{V2}.functional"
    return [module for name, module in sys.modules.copy().items() if name.startswith(starts)]


def _owners(package: str) -> list[Any]:
    """Return the modules and classes on which the hooks for V1 or V2 depend."""
    module = sys.modules[package]
    from . import compose

    names = "Compose", "GaussianBlur", "Transform", *compose.GEOMETRIC, *compose.FUSED
    steps = [step for name in names if (step := vars(module).get(name))]
    functional = (
        each for each in _functional_modules() if package == V2 or V2 not in each.__name__
    )
    return [module, *filter(inspect.isclass, steps), *functional]


def _make_patches(package: str) -> list[Patch]:
    from . import resize

    patches = [Patch.of(*target) for target in _targets(package)]
    for patch in patches:
        if patch.name == "interpolate":
            resize.keep_scriptable(patch.hook)
    return patches


def _to_tensor(original: Function) -> Function:
    def to_tensor(pic: Any) -> Any:
        return tensors.convert(pic, original, original) if lazy_images() else original(pic)

    return to_tensor


def _normalize(original: Function) -> Function:
    def normalize(tensor: Any, mean: Any, std: Any, inplace: bool = False) -> Any:
        result = tensors.normalize(tensor, mean, std) if not inplace and lazy_images() else None
        if result is None and not inplace and (after := getattr(tensor, "_deferred_after", None)):
            is_by_channel = all(type(each) in (list, tuple) for each in (mean, std))
            result = after(lambda levels: original(levels, mean, std)) if is_by_channel else None
        return original(tensor, mean, std, inplace) if result is None else result

    return normalize


def _adjust(original: Function) -> Function:
    ours, largest, names = _ADJUSTMENTS[original.__name__]
    enhancers = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color
    skipped = [Image.new, Image.blend, Image.merge, Image.fromarray]
    skipped += [getattr(kind, name) for kind in enhancers for name in ("__init__", "enhance")]
    fits = names <= set(original.__code__.co_names) and photometric.FLOATS_MATCH
    fits = fits and all(is_from(function, "PIL") for function in skipped)

    def adjust(*arguments: Any, **keywords: Any) -> Any:
        if fits and len(arguments) == 2 and not keywords and lazy_images():
            image, factor = arguments
            pending = Pending.of(image) if type(image) is Image.Image else None
            is_usual = type(factor) is float and abs(factor) <= largest
            if pending and is_usual and image.mode == "RGB" and "transparency" not in image.info:
                result = Pending(ours(pending.pixels(), factor), "RGB")
                # Of the four, only this one keeps the metadata.
                return image._new(result) if ours is photometric.saturation else result.to_image()
        return original(*arguments, **keywords)

    return adjust


LIBRARIES = [
    Library(
        package,
        functools.partial(_why_unfit, package),
        functools.partial(_make_patches, package),
        functools.partial(_owners, package),
    )
    for package in (V1, V2)
]
