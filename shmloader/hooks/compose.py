"""The hook in torchvision's Compose. It runs each series of stock steps as one plan.

Such a group has crops, resizes and flips, and then the steps that treat each level alone. Its
random numbers come from torchvision's own code, and no code of the user's sees what lies between.
"""

from __future__ import annotations

import copy
import functools
import operator
import re
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision import tv_tensors

from ..diagnostics import timing
from ..diagnostics.names import name_of
from ..imaging.context import lazy_images
from ..imaging.planned import PlannedImage
from ..imaging.program import FLIPS, Kind
from . import tensors, translation
from .moves import LEAST_SIDE, Move, keep_known_strides, moved, resized
from .patches import Function, is_from, is_patched
from .pending import Pending, is_pillows

GEOMETRIC = ["Resize", "RandomResizedCrop", "RandomCrop", "CenterCrop"]
GEOMETRIC += ["RandomHorizontalFlip", "RandomVerticalFlip"]
# The steps that a table can stand in for, each with the attributes that decide its result.
_FIRST: dict[str, tuple[str, ...]] = {"ToTensor": (), "PILToTensor": (), "ToImage": ()}
FUSED = _FIRST | {
    "ToPureTensor": (),
    "ConvertImageDtype": ("dtype",),
    "ToDtype": ("dtype", "scale"),
    "Normalize": ("mean", "std"),
}
_CHANGES = ("_forward_hooks", "_forward_pre_hooks", "forward", "transform", "_transform")
# m is a move, b makes a tensor of bytes, f makes one of floats, and l treats each level alone.
_GROUP = re.compile("m*(bm+l+|[bf]l*|l+)|m+")

Run = Callable[..., Any]  # it takes a list of steps and their inputs, and runs them as they are


class _Group:
    """Steps that run as one: moves, a step that makes a tensor, more moves, and level steps.

    Any of those may be missing. `parts` are the same steps in smaller groups.
    """

    def __init__(self, run: Run, items: list[_Item], parts: list[Any]) -> None:
        self._run, self._parts = run, parts
        self.steps = [item.step for item in items]
        self._snapshot, self.is_outdated = _Snapshot(self.steps), False
        self.name = " + ".join(name_of(item.step) for item in items)
        self._fused = [item.step for item in items if item.key]
        self._key = tuple(item.key for item in items if item.key)
        self._moves = [item.move for item in items if item.move]
        first = next((n for n, item in enumerate(items) if item.name in _FIRST), None)
        self._first = None if first is None else items[first].name
        self._on_image = first or 0  # how many of the moves
        kinds = [move.on_image.kind for move in self._moves]
        self._crops_once = [each for each in kinds if each not in FLIPS] == [
            Kind.RANDOM_RESIZED_CROP
        ]

    def __call__(self, *inputs: Any) -> Any:
        value, result = inputs[0], None
        self.is_outdated = not self._snapshot.holds()
        if len(inputs) > 1 or self.is_outdated:
            return self._run(self.steps, *inputs)
        if not self._fused:
            result = self._to_image(value)
        elif type(value) is torch.Tensor or type(value) is tv_tensors.Image:
            result = self._from_tensor(value)
        elif self._first and self._moves:
            result = self._from_image(value)
        elif self._first:
            return tensors.convert(value, self._key, functools.partial(self._run, self._fused))
        return self._run(self._parts, value) if result is None else result

    def _to_image(self, given: Any) -> Any:
        """Only a random resized crop and flips are sure to make a new image, with one plan."""
        pending = Pending.of(given) if self._crops_once and is_pillows(given) else None
        image = tensors.planned_image(given) if pending else None
        if not (pending and image) or image.plan.resample is not None:
            return None
        fits = min(image.size) >= LEAST_SIDE
        return given._new(pending.derived(moved(self._moves, image))) if fits else None

    def _from_image(self, given: Any) -> Any:
        image = tensors.planned_image(given)
        if not image or min(image.size) < LEAST_SIDE:
            return None
        if self._on_image < len(self._moves):
            kind = tv_tensors.Image if self._first == "ToImage" else torch.Tensor
            return self._as_tensor(image, kind, skipped=1, is_planar=False)
        table = tensors.table_for(self._key, 3, lambda: self._run(self._fused, tensors.levels()))
        return table and table.tensor_of(moved(self._moves, image))

    def _from_tensor(self, given: Any) -> Any:
        plain = given if type(given) is torch.Tensor else given.as_subclass(torch.Tensor)
        image = None if vars(given) else tensors.planned_tensor(plain)
        if not image or min(image.size) < LEAST_SIDE:
            return None
        (width, height), strides = image.size, plain.stride()
        if strides not in ((1, 3 * width, 3), (width * height, width, 1)):
            return None
        return self._as_tensor(image, type(given), skipped=0, is_planar=strides[2] == 1)

    def _as_tensor(self, image: PlannedImage, kind: type, skipped: int, is_planar: bool) -> Any:
        """Run the steps as they run on a uint8 tensor. With `skipped`, the input was an image."""
        on_image, moves = (
            self._moves[: skipped * self._on_image],
            self._moves[skipped * self._on_image :],
        )
        tables = [self._table(kind, skipped, planes) for planes in (False, True)]
        # A uint8 result might have been a view of the input.
        if not all(table and table.dtype != torch.uint8 for table in tables):
            return None
        if not keep_known_strides(on_image, moves, min(image.size)):
            return None
        image, has_gaps = moved(on_image, image), False
        for move in moves:
            assert move.on_tensor
            cropped = move.before_resize(move.on_tensor, image)
            is_new = move.on_tensor.kind in FLIPS and cropped is not image
            has_gaps = (has_gaps or cropped.size[0] < image.size[0]) and not is_new
            image = resized(move.on_tensor, cropped)
            if image is not cropped:  # torch makes planes of any tensor with gaps between its rows
                is_planar, has_gaps = is_planar or has_gaps, False
        table = tables[is_planar]
        return table and table.tensor_of(image)

    def _table(self, kind: type, skipped: int, planes: bool) -> tensors.Table | None:
        def convert_levels() -> Any:
            levels = torch.tensor(np.array(tensors.levels()), device="cpu").permute(2, 0, 1)
            levels = levels.contiguous() if planes else levels
            return self._run(self._fused[skipped:], levels.as_subclass(kind))

        return tensors.table_for((self._key[skipped:], kind, planes), 3, convert_levels)


class _Item(NamedTuple):
    """A step, and what it can be in a group."""

    step: Any
    name: str | None  # if it is a stock step
    key: object = None  # if a table can stand in for it
    move: Move | None = None


def _grouped(run: Run, steps: Any, stock: dict[type, str], *, with_moves: bool) -> list[Any]:
    """Return the steps, with a group in place of each series that can be one."""
    items = [_item(step, stock.get(type(step)), with_moves) for step in steps]
    letters = "".join(map(_letter, items))
    result, done = [], 0
    for match in _GROUP.finditer(letters):
        members = items[match.start() : match.end()]
        parts = [item.step for item in members]
        if any(item.move for item in members):
            parts = _grouped(run, parts, stock, with_moves=False)
        result += [*steps[done : match.start()], _Group(run, members, parts)]
        done = match.end()
    return [*result, *steps[done:]]


def _item(step: Any, name: str | None, with_moves: bool) -> _Item:
    if name in FUSED:
        return _Item(step, name, key=_key(step, name))
    if name and with_moves:
        with suppress(translation.NotNative):
            return _Item(step, name, move=Move(step))
    return _Item(step, name)


def _letter(item: _Item) -> str:
    """Return the letter that stands for a step in `_GROUP`."""
    if not item.key:
        return "m" if item.move else "-"
    return "f" if item.name == "ToTensor" else "b" if item.name in _FIRST else "l"


class _Snapshot:
    """Copies of the attributes of some steps. Any code may change those, even within a Compose."""

    def __init__(self, steps: list[Any]) -> None:
        self._steps, self._kinds = steps, list(map(type, steps))
        self._dtype = torch.get_default_dtype()  # torchvision draws in it
        self._attributes = [_copied(vars(step)) for step in steps]
        # An array is equal to itself even after a change in place.
        values = (value for step in steps for value in vars(step).values())
        self._arrays = [(each, each.tolist()) for each in values if hasattr(each, "tolist")]

    def holds(self) -> bool:
        try:
            return (
                self._dtype is torch.get_default_dtype()
                and self._kinds == list(map(type, self._steps))
                and self._attributes == list(map(vars, self._steps))
                and all(array.tolist() == values for array, values in self._arrays)
            )
        except (RuntimeError, ValueError):  # a new array cannot be compared
            return False


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _copied(each) for name, each in value.items()}
    return copy.copy(value) if isinstance(value, list | set) else value


def hook(module: Any, original: Function) -> Function:
    """`module` is `torchvision.transforms` or its `v2`."""
    stock, known = _stock_steps(module), weakref.WeakKeyDictionary[Any, list[Any]]()
    modules = torch.nn.modules.module

    def run(steps: list[Any], *inputs: Any) -> Any:
        return original(SimpleNamespace(transforms=steps), *inputs)

    def compose(self: Any, *inputs: Any, **keywords: Any) -> Any:
        if (
            keywords
            or not inputs
            or not lazy_images()
            or type(self.transforms) not in (list, tuple)
        ):
            return original(self, *inputs, **keywords)
        if modules._global_forward_hooks or modules._global_forward_pre_hooks:
            return original(self, *inputs)
        is_stock = type(self) is module.Compose  # a subclass may not be hashable
        # The first call leaves the moves to torchvision, which so checks their arguments. It also
        # spares the work of planning where a dataset makes a new Compose for each sample.
        steps = known.get(self) if is_stock else None
        is_first = steps is None
        if steps is None or not _stand_for(steps, self.transforms):
            steps = _grouped(run, self.transforms, stock, with_moves=not is_first)
            if not is_first:
                known[self] = steps
        if stopwatch := timing.current.stopwatch:
            names = (step.name if type(step) is _Group else name_of(step) for step in steps)
            steps = [
                functools.partial(stopwatch.call, *each) for each in zip(names, steps, strict=True)
            ]
        result = run(steps, *inputs)
        if is_stock and is_first:
            known[self] = []
        return result

    return compose


def _stand_for(groups: list[Any], steps: Any) -> bool:
    """Return whether what `_grouped` has returned is still right for these steps."""
    held: list[Any] = []
    for each in groups:
        if type(each) is _Group and each.is_outdated:
            return False
        held += each.steps if type(each) is _Group else [each]
    return len(held) == len(steps) and all(map(operator.is_, held, steps))


def _stock_steps(module: Any) -> dict[type, str]:
    """Return the classes that can be in a group, with their names."""
    steps = {}
    for name in (*FUSED, *GEOMETRIC):
        kind = vars(module).get(name)
        own = [
            base
            for base in getattr(kind, "__mro__", ())
            if base.__module__.startswith("torchvision.")
        ]
        if kind and own[:1] == [kind] and not any(map(is_patched, own)):
            steps[kind] = name
    # timm's pipelines have this subclass, which is ToTensor for anything but a tensor.
    timms = getattr(sys.modules.get("timm.data.transforms"), "MaybeToTensor", None)
    if timms and is_from(vars(timms).get("__call__"), "timm"):
        steps[timms] = "ToTensor"
    return steps


def _key(step: Any, name: str) -> object:
    """Return a value that identifies what a step does, or None if it must run as it is."""
    attributes = vars(step)
    if any(map(attributes.get, _CHANGES)):
        return None
    try:
        key = type(step), *(_frozen(attributes[each]) for each in FUSED[name])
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
