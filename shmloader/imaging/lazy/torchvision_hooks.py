"""The hooks in torchvision, which make one pass of the steps that turn an image into a tensor.

Those steps draw no random numbers. All other steps run as they are.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from ...diagnostics import timing
from ...diagnostics.names import name_of
from . import colour_jitter, crop_draws, gaussian_blur, tensors
from .patches import Function, Patch, is_from, is_patched, replaced_in
from .pending import is_enabled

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


def _targets(package: str) -> list[tuple[Any, str, Callable[[Function], Function]]]:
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
            (module.GaussianBlur, "transform", gaussian_blur.step_hook),
        ]
    return [
        (module.Compose, "__call__", compose),
        (module.RandomResizedCrop, "get_params", crop_draws.hook),
        (module.functional, "gaussian_blur", gaussian_blur.function_hook),
        (module.functional, "to_tensor", _to_tensor),
        (module._functional_tensor, "normalize", _normalize),
        *((module._functional_pil, name, colour_jitter.hook) for name in colour_jitter.ADJUSTMENTS),
    ]


def is_imported(package: str) -> bool:
    """Return whether V1 or V2 has been imported, also if another thread is at it."""
    module = sys.modules.get(package)
    return module is not None and not getattr(module.__spec__, "_initializing", False)


def why_unfit(package: str) -> str | None:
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


def owners(package: str) -> list[Any]:
    """Return the modules and classes on which the hooks for V1 or V2 depend."""
    module = sys.modules[package]
    names = "Compose", "GaussianBlur", "RandomResizedCrop", "Transform", *_FUSED
    steps = [step for name in names if (step := vars(module).get(name))]
    functional = (
        each for each in _functional_modules() if package == V2 or V2 not in each.__name__
    )
    return [module, *filter(inspect.isclass, steps), *functional]


def install(package: str) -> list[Patch]:
    return [] if why_unfit(package) else [Patch(*target) for target in _targets(package)]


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
        if keywords or not is_enabled() or type(self.transforms) not in (list, tuple):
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
        return tensors.convert(pic, original, original) if is_enabled() else original(pic)

    return to_tensor


def _normalize(original: Function) -> Function:
    def normalize(tensor: Any, mean: Any, std: Any, inplace: bool = False) -> Any:
        result = tensors.normalize(tensor, mean, std) if not inplace and is_enabled() else None
        return original(tensor, mean, std, inplace) if result is None else result

    return normalize
