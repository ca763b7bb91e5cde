"""Turns a torchvision transform into steps that run natively wherever a rule allows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from PIL import Image

from ... import transforms as T
from ...diagnostics import timing
from ...diagnostics.names import name_of
from ...imaging.lazy.tensors import empty
from ...imaging.plan import Conversion, Form
from ...imaging.planned import PlannedImage
from ...imaging.runs.program import Program
from ...transforms.compose import Step, StepOutput, Transform
from ...transforms.values import PlannedArray, plain
from . import rules
from .rules import BYTES, FLOATS, IMAGE, NORMALISED, Kind, Rule

_LEAVE_AS_BYTES = Rule(None, {FLOATS: BYTES, NORMALISED: BYTES})


class _PlannedTvImage(PlannedArray):
    """It is to become a `tv_tensors.Image`, which is v2's subclass of Tensor."""


def torchvision_value(value: Any) -> Any:
    """Return the value as torchvision's own steps would have made it."""
    if not isinstance(value, PlannedArray):
        return plain(value)
    tensor = empty(value.shape, getattr(torch, value.dtype.name))  # it may lie in the batch slot
    value.write(tensor.numpy())
    if type(value) is _PlannedTvImage:
        from torchvision import tv_tensors

        return tv_tensors.Image(tensor)
    return tensor


def _kind_of(value: Any) -> Kind | None:
    if isinstance(value, PlannedArray):
        return _kind_after(value.conversion)
    return IMAGE if isinstance(value, PlannedImage) and value.is_rgb else None


def _kind_after(conversion: Conversion | None) -> Kind:
    if conversion is None:
        return IMAGE
    if conversion.form == Form.CHW:
        return BYTES
    return FLOATS if conversion == Conversion(Form.FLOAT) else NORMALISED


def _converted(rule: Rule, given: Conversion | None) -> Conversion | None:
    """Return the conversion of a rule's result, from that of its input. None means an image."""
    kind = _kind_after(given)
    if rule.conversion or (result := rule.gives[kind]) == kind:
        return rule.conversion or given
    return None if result == IMAGE else Conversion(Form.CHW if result == BYTES else Form.FLOAT)


class _Translated(Step):
    """Runs our step in place of torchvision's, for each value that the rule allows."""

    _is_random = True  # as far as is known

    def __init__(self, theirs: Any, rule: Rule | None) -> None:
        self._theirs, self._rule = theirs, rule

    def _output(self, given: StepOutput) -> StepOutput:
        return StepOutput()

    def _name(self) -> str:
        return timing.PLAN if self._theirs is None else name_of(self._theirs)

    def _compile(self, program: Program) -> Program | None:
        rule, given = self._rule, program.conversion
        if not rule or _kind_after(given) not in rule.gives:
            return None
        moves = rule.ours and not rule.conversion
        moved = rule.ours._compile(program.converted(None)) if rule.ours and moves else program
        return moved and moved.converted(_converted(rule, given))

    def _apply(self, value: Any) -> Any:
        if self._rule and isinstance(value, Image.Image):
            value = PlannedImage(value)
        if not self._rule or not (kind := _kind_of(value)) or kind not in self._rule.gives:
            return self._theirs(torchvision_value(value))
        image, given = (value, None) if kind == IMAGE else (value.image, value.conversion)
        if self._rule.ours and not self._rule.conversion:
            image = self._rule.ours._apply(image)
        if not (conversion := _converted(self._rule, given)):
            return image
        name = type(self._theirs).__name__
        is_tv_image = name == "ToImage" or (
            type(value) is _PlannedTvImage and name != "ToPureTensor"
        )
        return (_PlannedTvImage if is_tv_image else PlannedArray)(image, conversion)


class Translation:
    """A torchvision transform as a list of our steps, and what is known about its result."""

    def __init__(self, transform: Any) -> None:
        self.report: list[tuple[str, str]] = []  # each step's name, and how it runs
        self.floats: Conversion | None = None  # how the result is made from bytes, if it always is
        self._steps: list[Transform] = []
        self._kind: Kind | None = IMAGE  # None once it cannot be known
        self._is_planned = True  # whether the pixels are sure not to have been computed yet
        self._output = StepOutput()
        for step in _flattened(transform):
            self._add(step)

    @property
    def gives_one_shape(self) -> bool:
        """Whether every result is sure to be a tensor of the same shape and dtype."""
        return self._output.size is not None and self._kind not in (None, IMAGE)

    @property
    def needs_metadata(self) -> bool:
        """Whether a user's step, or whoever gets the result, may be given a PIL image."""
        return self._kind in (None, IMAGE)

    def steps(self, *, as_bytes: bool = False) -> T.Compose:
        return T.Compose([*self._steps, *[_Translated(None, _LEAVE_AS_BYTES)] * as_bytes])

    def _add(self, step: Any) -> None:
        name = name_of(step)
        try:
            rule = rules.rule_for(step)
        except rules.NotNative as reason:
            self.report.append((name, f"runs as it is: {reason}"))
            self._steps.append(_Translated(step, None))
            self._is_planned, self.floats = self._kind == IMAGE, None
            if not rules.keeps_the_shape(step):
                self._kind = None
            return
        # At the start the value is surely an image, so our step can run as it is, and be cached.
        leads = not self._steps or not isinstance(self._steps[-1], _Translated)
        bare = rule.ours if leads and rule.gives.get(IMAGE) == IMAGE else None
        self._steps.append(bare or _Translated(step, rule))
        self.report.append((name, self._follow(rule)))

    def _follow(self, rule: Rule) -> str:
        """Work out what the step makes of its input, and return the words for `explain`."""
        kind = self._kind
        if rule.ours:
            self._output = rule.ours._output(self._output)
        if kind is None:
            return "native, if the step before leaves an RGB image or a native result"
        self._is_planned &= kind in rule.gives
        moves_pixels = rule.gives.get(IMAGE) == IMAGE
        self._kind = rule.gives.get(kind, kind if moves_pixels else None)
        if not self._is_planned:
            self.floats = None
            return f"runs as it is: it is given {kind.value}"
        if rule.conversion:
            self.floats = rule.conversion
        elif self._kind == FLOATS:
            self.floats = Conversion(Form.FLOAT)
        return "native"


def _flattened(transform: Any) -> Iterator[Any]:
    if rules.stock_name(transform) == "Compose":
        for step in transform.transforms:
            yield from _flattened(step)
    elif transform is not None:
        yield transform
