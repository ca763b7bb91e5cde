"""Turns a torchvision transform into operations, wherever they give torchvision's result."""

from __future__ import annotations

import enum
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from .. import transforms as T
from ..diagnostics import timing
from ..diagnostics.names import name_of
from ..errors import OptionError
from ..imaging import context
from ..imaging.plan import Conversion, Form, results_of
from ..imaging.program import Line, Operation, Program, Stage
from ..transforms.compose import compiled
from ..transforms.geometry import GeometricStep
from ..transforms.step import Step
from ..transforms.values import PlannedArray, plain
from . import resize
from .patches import is_patched
from .tensors import Table, empty, memory_of


class Kind(enum.Enum):
    """The kinds of value that pass between steps."""

    IMAGE = "an RGB image"
    BYTES = "a uint8 tensor"
    FLOATS = "a float tensor"
    NORMALISED = "a normalised tensor"


IMAGE, BYTES, FLOATS, NORMALISED = Kind

Rule = dict[Kind, Operation]  # what one of torchvision's steps does to each kind that it can take

_NOTHING = Operation()
_TO_BYTES = Operation(conversion=Conversion(Form.CHW))
_TO_FLOATS = Operation(conversion=Conversion(Form.FLOAT))
_TENSORS_STAY = dict.fromkeys((BYTES, FLOATS, NORMALISED), _NOTHING)


class NotNative(Exception):
    """A step or a dataset has to run as it is. The message says why."""


def _kind_after(conversion: Conversion | None) -> Kind:
    if conversion is None:
        return IMAGE
    if conversion.form == Form.CHW:
        return BYTES
    return FLOATS if conversion._replace(table=None) == _TO_FLOATS.conversion else NORMALISED


def _moving(ours: GeometricStep, *tensors: Kind) -> Rule:
    """Our step checks the arguments. On `tensors`, it gives what it gives on their image."""
    return dict.fromkeys((IMAGE, *tensors), ours._geometry())


def _resizing(ours: GeometricStep, step: Any) -> Rule:
    """v1 resizes a uint8 tensor in floats, and v2 with filters that we have."""
    operation = ours._geometry()
    fits = (
        is_v2(step) and step.antialias is True and min(operation.width, operation.height or 2) > 1
    )
    resample = resize.filter_named(operation.resample.name.lower()) if fits else None
    return _moving(ours) | ({BYTES: operation._replace(resample=resample)} if resample else {})


def is_v2(step: object) -> bool:
    return ".v2." in type(step).__module__


def _random_crop(step: Any) -> Rule:
    padding = step.padding
    if padding is not None and is_v2(step):
        padding = [padding[side] for side in (0, 2, 1, 3)]  # it keeps left, right, top, bottom
    if step.pad_if_needed and step.padding_mode != "constant":
        raise NotNative("it pads twice from the image's own pixels")
    fill = step.fill
    if is_v2(step) and list(step._fill) == ["others"]:  # v2 reads only this copy
        fill = step._fill["others"]
    ours = T.RandomCrop(step.size, padding, step.pad_if_needed, fill, step.padding_mode)
    return _moving(ours) if any(ours.fill) else _moving(ours, BYTES, FLOATS)


def _to_tensor(_: Any) -> Rule:
    if torch.get_default_dtype() != torch.float32:
        raise NotNative("the default dtype is not float32")
    return {IMAGE: _TO_FLOATS}


def _convert(step: Any) -> Rule:
    if step.dtype == torch.uint8:
        return {BYTES: _NOTHING}
    if step.dtype != torch.float32 or not getattr(step, "scale", True):
        raise NotNative("only uint8, and float32 from 0 to 1, are made natively")
    return _TENSORS_STAY | {BYTES: _TO_FLOATS}


def _normalize(step: Any) -> Rule:
    operation = T.Normalize(step.mean, step.std)._operation(_TO_FLOATS.conversion)
    if not operation:
        raise NotNative("it is not for three channels")
    return {FLOATS: operation}


# By class: the attributes that are known, and how to make the rule from them.
_RULES: dict[str, tuple[str, Callable[[Any], Rule]]] = {
    "Resize": (
        "size max_size interpolation antialias",
        lambda s: _resizing(T.Resize(s.size, s.interpolation, s.max_size), s),
    ),
    "RandomResizedCrop": (
        "size scale ratio interpolation antialias _log_ratio",
        lambda s: _resizing(T.RandomResizedCrop(s.size, s.scale, s.ratio, s.interpolation), s),
    ),
    "RandomCrop": ("size padding pad_if_needed fill _fill padding_mode", _random_crop),
    "CenterCrop": ("size", lambda s: _moving(T.CenterCrop(s.size), BYTES, FLOATS)),
    "RandomHorizontalFlip": ("p", lambda s: _moving(T.RandomHorizontalFlip(s.p), *Kind)),
    "RandomVerticalFlip": ("p", lambda s: _moving(T.RandomVerticalFlip(s.p), *Kind)),
    "ToTensor": ("", _to_tensor),
    "PILToTensor": ("", lambda _: {IMAGE: _TO_BYTES}),
    "ToImage": ("", lambda _: _TENSORS_STAY | {IMAGE: _TO_BYTES}),
    "ToPureTensor": ("", lambda _: _TENSORS_STAY),
    "ConvertImageDtype": ("dtype", _convert),
    "ToDtype": ("dtype scale", _convert),
    "Normalize": ("mean std inplace", _normalize),
}

# These run as they are, but are known to give what they were given, in the same size.
_KEEP_THE_SHAPE = {
    *("AugMix", "AutoAugment", "RandAugment", "TrivialAugmentWide", "ColorJitter", "GaussianBlur"),
    *("RandomAdjustSharpness", "RandomAffine", "RandomAutocontrast", "RandomEqualize"),
    *("RandomErasing", "RandomGrayscale", "RandomInvert", "RandomPerspective"),
    *("RandomPhotometricDistort", "RandomPosterize", "RandomSolarize"),
}
_MODULE_ATTRIBUTES = set(vars(torch.nn.Module()))


def _stock_name(step: object) -> str | None:
    """Return the name of the step's class if it is torchvision's and unchanged, or else None."""
    kind = type(step)
    if not kind.__module__.startswith("torchvision.transforms."):
        return None
    hooked = any(value for name, value in vars(step).items() if name.endswith("hooks"))
    own = (base for base in kind.__mro__ if base.__module__.startswith("torchvision."))
    overridden = any(inspect.isroutine(getattr(kind, name, None)) for name in vars(step))
    return None if hooked or overridden or any(map(is_patched, own)) else kind.__name__


def rule_for(step: object) -> Rule:
    if (name := _stock_name(step)) is None:
        raise NotNative("it is your own code, or has been changed")
    if name not in _RULES:
        raise NotNative("there is no native version")
    known, make = _RULES[name]
    if extra := vars(step).keys() - _MODULE_ATTRIBUTES - set(known.split()):
        raise NotNative(f"its attribute {min(extra)} is not known")
    try:
        return make(step)
    except OptionError as error:
        raise NotNative(f"the native version takes other arguments ({error})") from None


def _keeps_the_shape(step: Any) -> bool:
    name = _stock_name(step)
    if name in ("RandomApply", "Compose"):
        return all(map(_keeps_the_shape, step.transforms))
    return name in _KEEP_THE_SHAPE or (name == "RandomRotation" and not step.expand)


class _PlannedTvImage(PlannedArray):
    """It is to become a `tv_tensors.Image`, which is v2's subclass of Tensor."""


def final_value(value: Any) -> Any:
    """Do what `torchvision_value` does for a sample, whose tensor may be deferred."""
    if not (isinstance(value, PlannedArray) and context.current().defer):
        return torchvision_value(value)
    table = Table.of(value.conversion)
    if type(value) is _PlannedTvImage:
        table = table._replace(kind=sys.modules["torchvision.tv_tensors"].Image)
    return table.tensor_of(value.image)


def torchvision_value(value: Any) -> Any:
    """Return the value as torchvision's own steps would have made it."""
    if not isinstance(value, PlannedArray):
        return plain(value)
    tensor = empty(value.shape, getattr(torch, value.dtype.name))  # it may lie in the batch slot
    value.write(memory_of(tensor, (tensor.nbytes,)).view(value.dtype).reshape(value.shape))
    if type(value) is _PlannedTvImage:
        from torchvision import tv_tensors

        return tv_tensors.Image(tensor)
    return tensor


class _Translated(Step):
    """One of torchvision's steps. It runs as it is on any value that its rule does not cover."""

    def __init__(self, theirs: Any, rule: Rule, why_not: str = "") -> None:
        self._theirs, self._rule, self._why_not = theirs, rule, why_not
        self._operations: dict[Conversion | None, Operation | None] = {}

    def __repr__(self) -> str:
        return repr(self._rule)

    def _name(self) -> str:
        return timing.PLAN if self._theirs is None else name_of(self._theirs)

    def _operation(self, given: Conversion | None) -> Operation | None:
        if given not in self._operations:
            operation = self._rule.get(_kind_after(given))
            if (
                given
                and operation
                and operation.conversion
                and operation.conversion.form == Form.FLOAT
            ):
                operation = Operation(conversion=self._exactly(given, operation.conversion))
            self._operations[given] = operation
        return self._operations[given]

    def _exactly(self, given: Conversion, formula: Conversion) -> Conversion:
        """Return `formula`, with a table if torchvision's step rounds in another way."""
        levels = np.tile(np.arange(256, dtype=np.uint8), (3, 1))
        before = results_of(given) if given.form == Form.FLOAT else levels
        table = self._theirs(torch.tensor(before[:, None], device="cpu")).numpy().tobytes()
        return formula if table == results_of(formula).tobytes() else formula._replace(table=table)

    def _compute(self, value: Any) -> Any:
        return self._theirs(torchvision_value(value))

    def _apply(self, value: Any) -> Any:
        result, name = super()._apply(value), type(self._theirs).__name__
        stays_tv_image = type(value) is _PlannedTvImage and name != "ToPureTensor"
        if isinstance(result, PlannedArray) and (name == "ToImage" or stays_tv_image):
            return _PlannedTvImage(result.image, result.conversion)
        return result

    def _compile_in_python(self, given: Program) -> Program:
        operation, on_image = self._operation(given.conversion), self._operation(None)
        if not operation and on_image and not on_image.conversion:
            operation = on_image  # it gives any tensor the same size
        if not operation and _keeps_the_shape(self._theirs):
            operation = _NOTHING
        result = given.in_python().then(operation) if operation else given.unknown()
        if self._rule and given.stage == Stage.UNKNOWN:
            return result.noted(self._native_line(given))
        why_not = self._why_not or f"it is given {_kind_after(given.conversion).value}"
        return result.noted(Line(self._name(), f"runs as it is: {why_not}"))


class Translation:
    """A torchvision transform as a list of our steps, and what is known about its result."""

    def __init__(self, transform: Any) -> None:
        self._steps = list(_translated(transform))
        self.program = program = compiled(self.steps())
        is_tensor = program.stage != Stage.UNKNOWN and program.conversion is not None
        # Whether every result is sure to be a tensor of the same shape and dtype.
        self.gives_one_shape = is_tensor and program.size is not None
        # Whether a user's step, or whoever gets the result, may be given a PIL image.
        self.needs_metadata = not is_tensor

    def steps(self) -> T.Compose:
        return T.Compose(self._steps)


def _translated(transform: Any) -> Iterator[_Translated]:
    if _stock_name(transform) == "Compose":
        for step in transform.transforms:
            yield from _translated(step)
    elif transform is not None:
        try:
            yield _Translated(transform, rule_for(transform))
        except NotNative as reason:
            yield _Translated(transform, {}, why_not=str(reason))
