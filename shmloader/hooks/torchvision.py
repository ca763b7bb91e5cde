"""The hooks in torchvision: for the steps that make a tensor, for ColorJitter and for the blur.

They draw no random numbers of their own. All other steps run as they are.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from PIL import Image, ImageEnhance

from ..diagnostics import timing
from ..diagnostics.names import name_of
from ..imaging import photometric
from ..imaging.context import lazy_images
from ..imaging.photometric import LARGEST_FACTOR
from ..imaging.sources import Pixels
from . import blur, crop_draws, tensors
from .patches import Function, Library, MakeHook, Patch, is_from, is_patched, replaced_in
from .pending import Pending

V1, V2 = "torchvision.transforms", "torchvision.transforms.v2"

# The steps that can be fused, each with the attributes that decide its result.
_FIRST: dict[str, tuple[str, ...]] = {"ToTensor": (), "PILToTensor": (), "ToImage": ()}
_FUSED = _FIRST | {
    "ToPureTensor": (),
    "ConvertImageDtype": ("dtype",),
    "ToDtype": ("dtype", "scale"),
    "Normalize": ("mean", "std"),
}
_CHANGES = ("_forward_hooks", "_forward_pre_hooks", "forward", "transform", "_transform")
# By torchvision's function: ours, the largest factor, and names in the versions that ours fits.
_ADJUSTMENTS: dict[str, tuple[Callable[[Pixels, float], Pixels], float, set[str]]] = {
    "adjust_brightness": (photometric.brightness, LARGEST_FACTOR, {"Brightness", "enhance"}),
    "adjust_contrast": (photometric.contrast, LARGEST_FACTOR, {"Contrast", "enhance"}),
    "adjust_saturation": (photometric.saturation, LARGEST_FACTOR, {"Color", "enhance"}),
    "adjust_hue": (photometric.hue, 0.5, {"split", "int32", "merge"}),
}


def _targets(package: str) -> list[tuple[Any, str, MakeHook]]:
    module = sys.modules[package]
    steps = {
        kind: name
        for name in _FUSED
        if isinstance(kind := vars(module).get(name), type) and _is_stock(kind)
    }
    # timm's pipelines have this subclass, which is ToTensor for anything but a tensor.
    timms = getattr(sys.modules.get("timm.data.transforms"), "MaybeToTensor", None)
    if timms and is_from(vars(timms).get("__call__"), "timm"):
        steps[timms] = "ToTensor"
    compose = functools.partial(_compose, steps)
    if package == V2:
        return [
            (module.Compose, "forward", compose),
            *blur.targets(module),
        ]
    return [
        (module.Compose, "__call__", compose),
        (module.RandomResizedCrop, "get_params", crop_draws.hook),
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
        if not is_from(getattr(owner, name, None), "torchvision"):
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
    names = "Compose", "GaussianBlur", "RandomResizedCrop", "Transform", *_FUSED
    steps = [step for name in names if (step := vars(module).get(name))]
    functional = (
        each for each in _functional_modules() if package == V2 or V2 not in each.__name__
    )
    return [module, *filter(inspect.isclass, steps), *functional]


def _make_patches(package: str) -> list[Patch]:
    return [Patch.of(*target) for target in _targets(package)]


def _is_stock(kind: type) -> bool:
    own = [base for base in kind.__mro__ if base.__module__.startswith("torchvision.")]
    return own[:1] == [kind] and not any(map(is_patched, own))


def _compose(stock: dict[type, str], original: Function) -> Function:
    modules = sys.modules["torch"].nn.modules.module

    def run(steps: list[Any], *inputs: Any) -> Any:
        return original(SimpleNamespace(transforms=steps), *inputs)

    def fused(steps: list[Any], key: list[object], *inputs: Any) -> Any:
        if len(inputs) != 1:
            return run(steps, *inputs)
        return tensors.convert(inputs[0], tuple(key), functools.partial(run, steps))

    def shown(step: Any) -> str:
        is_group = isinstance(step, functools.partial) and step.func is fused
        return " + ".join(map(name_of, step.args[0] if is_group else [step]))

    def compose(self: Any, *inputs: Any, **keywords: Any) -> Any:
        if keywords or not lazy_images() or type(self.transforms) not in (list, tuple):
            return original(self, *inputs, **keywords)
        if modules._global_forward_hooks or modules._global_forward_pre_hooks:
            return original(self, *inputs)
        steps: list[Any] = []
        group: functools.partial[Any] | None = None
        for step in self.transforms:
            name = stock.get(type(step))
            key = _key(step, name) if name and (group or name in _FIRST) else None
            if not key:
                group = None
                steps.append(step)
                continue
            if not group:
                steps.append(group := functools.partial(fused, [], []))
            group.args[0].append(step)
            group.args[1].append(key)
        if stopwatch := timing.current.stopwatch:
            steps = [functools.partial(stopwatch.call, shown(step), step) for step in steps]
        return run(steps, *inputs)

    return compose


def _key(step: Any, name: str) -> object:
    """Return a value that identifies what a step does, or None if it must run as it is."""
    attributes = vars(step)
    if any(map(attributes.get, _CHANGES)):
        return None
    try:
        key = type(step), *(_frozen(attributes[each]) for each in _FUSED[name])
        hash(key)
    except (KeyError, TypeError, ValueError):
        return None
    return key


def _frozen(value: Any) -> object:
    if hasattr(value, "tolist"):  # a tensor or an array, which would be hashed by its identity
        if value.ndim > 1:
            raise TypeError("it may differ from pixel to pixel")
        value = value.tolist()
    if isinstance(value, dict):
        return tuple(value.items())
    if isinstance(value, list | tuple):
        return tuple(map(float, value))
    return value


def _to_tensor(original: Function) -> Function:
    def to_tensor(pic: Any) -> Any:
        return tensors.convert(pic, original, original) if lazy_images() else original(pic)

    return to_tensor


def _normalize(original: Function) -> Function:
    def normalize(tensor: Any, mean: Any, std: Any, inplace: bool = False) -> Any:
        result = tensors.normalize(tensor, mean, std) if not inplace and lazy_images() else None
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
