"""Turns a torchvision transform into steps that run natively wherever a rule allows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from PIL import Image

from .. import transforms as T
from ..imaging.picture import Picture
from ..imaging.plan import Form, Output
from ..transforms.compose import Step, Transform
from ..transforms.values import Rendering, plain
from . import rules
from .rules import BYTES, FLOATS, IMAGE, NORMALISED, Kind, Rule


class _Pending(Rendering):
    is_tv_image = False  # v2's subclass of Tensor


def for_them(value: Any) -> Any:
    """The value as torchvision's own steps would have left it."""
    if not isinstance(value, Rendering):
        return plain(value)
    tensor = torch.from_numpy(value.compute())
    if getattr(value, "is_tv_image", False):
        from torchvision import tv_tensors

        return tv_tensors.Image(tensor)
    return tensor


def _kind_of(value: Any) -> Kind | None:
    if isinstance(value, Rendering):
        if value.output.form == Form.CHW:
            return BYTES
        return FLOATS if value.output == Output(Form.FLOAT) else NORMALISED
    return IMAGE if isinstance(value, Picture) and value.is_rgb else None


class _Translated(Step):
    """Chooses for each value, since a user's step before it may give anything."""

    def __init__(self, theirs: Any, rule: Rule | None) -> None:
        self.theirs = theirs
        self._rule = rule

    def _apply(self, value: Any) -> Any:
        if self._rule and isinstance(value, Image.Image):
            value = Picture(value)
        if not self._rule or not (kind := _kind_of(value)) or kind not in self._rule.gives:
            return self.theirs(for_them(value))
        ours, result = self._rule.ours, self._rule.gives[kind]
        if isinstance(ours, T.Normalize):
            return ours._apply(value)
        picture = value if kind == IMAGE else value.picture
        if ours:
            ours._apply(picture)
        if result == IMAGE:
            return picture
        pending = _Pending(picture, Form.CHW if result == BYTES else Form.FLOAT)
        if result == kind:
            pending.output = value.output
        name = type(self.theirs).__name__
        was_tv_image = getattr(value, "is_tv_image", False) and name != "ToPureTensor"
        pending.is_tv_image = name == "ToImage" or was_tv_image
        return pending


class _LeftAsBytes(Step):
    def _apply(self, value: Any) -> Rendering:
        return Rendering(value.picture, Form.CHW)


class Translation:
    def __init__(self, transform: Any) -> None:
        self.report: list[tuple[str, str]] = []  # each step's name, and how it runs
        self.has_users_code = False
        self.floats: Output | None = None  # how the result is made from bytes, if it always is
        self._steps: list[Transform] = []
        self._kind: Kind | None = IMAGE  # None once it cannot be known
        self._is_pending = True  # whether the pixels are sure not to have been computed yet
        self._size_is_fixed = False
        for step in _flattened(transform):
            self._add(step)

    @property
    def gives_one_shape(self) -> bool:
        """Whether every result is sure to be a tensor of the same shape and dtype."""
        return self._size_is_fixed and self._kind not in (None, IMAGE)

    def steps(self, *, as_bytes: bool = False) -> T.Compose:
        return T.Compose([*self._steps, *[_LeftAsBytes()] * as_bytes])

    def _add(self, step: Any) -> None:
        name = getattr(step, "__name__", type(step).__name__)
        try:
            rule = rules.rule_for(step)
        except rules.Unknown as reason:
            self.report.append((name, f"runs as it is: {reason}"))
            self._steps.append(_Translated(step, None))
            self._is_pending, self.floats = self._kind == IMAGE, None
            if not rules.keeps_the_shape(step):
                self._kind, self.has_users_code = None, True
            return
        # The cache knows our own steps, and they need no choosing while nothing else has run.
        leads = not self._steps or not isinstance(self._steps[-1], _Translated)
        bare = rule.ours if leads and rule.gives.get(IMAGE) == IMAGE else None
        self._steps.append(bare or _Translated(step, rule))
        self.report.append((name, self._follow(rule)))

    def _follow(self, rule: Rule) -> str:
        kind = self._kind
        if isinstance(rule.ours, T.Resize) or rule.fixes_size:
            self._size_is_fixed = rule.fixes_size
        if kind is None:
            return "native, if the step before leaves an RGB image or a native result"
        self._is_pending &= kind in rule.gives
        moves_pixels = rule.gives.get(IMAGE) == IMAGE
        self._kind = rule.gives.get(kind, kind if moves_pixels else None)
        if not self._is_pending:
            self.floats = None
            return f"runs as it is: it is given {kind.value}"
        if isinstance(rule.ours, T.Normalize):
            self.floats = rule.ours._rgb_output()
        elif self._kind == FLOATS:
            self.floats = Output(Form.FLOAT)
        return "native"


def _flattened(transform: Any) -> Iterator[Any]:
    if rules.stock_name(transform) == "Compose":
        for step in transform.transforms:
            yield from _flattened(step)
    elif transform is not None:
        yield transform
