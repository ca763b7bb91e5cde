"""Moves: torchvision's crops, resizes and flips on a PlannedImage, with its own random numbers."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ..imaging.planned import PlannedImage
from ..imaging.program import FLIPS, Kind, Operation
from ..transforms import operations
from . import draws, translation

# Within these limits, no crop is so thin that torchvision treats it in a special way.
LEAST_SIDE, _LEAST_SCALE, _MOST_RATIO = 16, 0.04, 4


class Move:
    """A geometric step of torchvision's, with its own random numbers. Raises NotNative."""

    def __init__(self, step: Any) -> None:
        self.step, self._is_v2 = step, translation.is_v2(step)
        rule = translation.rule_for(step)
        self.on_image, self.on_tensor = rule[translation.IMAGE], rule.get(translation.BYTES)
        operation = self.on_image
        if not self._is_v2 or operation.padding.if_needed or any(operation.padding.border):
            self.on_tensor = None  # the result's strides are not known
        self._p = float(np.float32(operation.p))  # as torch compares it
        is_usual = operation.kind in FLIPS or self._is_usual(operation)
        self._draw: Any = None
        if operation.kind in (Kind.RANDOM_CROP, Kind.RANDOM_RESIZED_CROP):
            self._draw = draws.quicker(type(step).make_params if self._is_v2 else step.get_params)
            is_usual &= self._draw is not None
        if not is_usual:
            raise translation.NotNative

    def _is_usual(self, operation: Operation) -> bool:
        if getattr(self.step, "antialias", True) is not True:  # it draws a warning
            return False
        if operation.kind == Kind.RESIZE_SHORTER:
            return operation.width >= LEAST_SIDE and not operation.height
        if operation.kind == Kind.RANDOM_RESIZED_CROP:
            narrowest, widest = operation.ratio
            is_thin = operation.scale[0] < _LEAST_SCALE or max(1 / narrowest, widest) > _MOST_RATIO
            if is_thin or not draws.is_usual_ratio(self.step.ratio):
                return False
        return min(operation.width, operation.height) >= LEAST_SIDE

    def before_resize(self, operation: Operation, image: PlannedImage) -> Any:
        """Draw the random numbers, and do all that the step does but a resize."""
        kind, step = operation.kind, self.step
        if kind in FLIPS:
            return (
                image.flip(vertical=kind == Kind.FLIP_Y)
                if torch.rand(1).item() < self._p
                else image
            )
        if not self._draw:
            return operations.run(operation, image) if kind == Kind.CENTER_CROP else image
        if self._is_v2:
            box = self._draw(step, [image])
            image = operations.padded(operation, image)
            return image.crop(box["left"], box["top"], box["width"], box["height"])
        image = operations.padded(operation, image)
        ranges = (step.size,) if kind == Kind.RANDOM_CROP else (step.scale, step.ratio)
        top, left, height, width = self._draw(image, *ranges)
        return image.crop(left, top, width, height)


def resized(operation: Operation, image: PlannedImage) -> Any:
    if operation.kind == Kind.RANDOM_RESIZED_CROP:
        return image.resize(operation.width, operation.height, operation.resample)
    is_resize = operation.kind in (Kind.RESIZE, Kind.RESIZE_SHORTER)
    return operations.run(operation, image) if is_resize else image


def moved(moves: list[Move], image: PlannedImage) -> PlannedImage:
    for move in moves:
        image = resized(move.on_image, move.before_resize(move.on_image, image))
    return image


def keep_known_strides(on_image: list[Move], on_tensor: list[Move], side: int) -> bool:
    """Return whether we have all moves of a tensor, and none pads it. `side` is the shorter one."""
    for number, move in enumerate(on_image + on_tensor):
        kind, width, height = move.on_image[:3]
        pads = kind == Kind.CENTER_CROP and max(width, height) > side
        if number >= len(on_image) and (pads or not move.on_tensor):
            return False
        if kind not in FLIPS:
            side = min(width, height or width)
    return True
