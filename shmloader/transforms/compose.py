"""Runs steps in order. Known ones add to one plan; any other callable first carries it out."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from PIL import Image

from ..errors import OptionError
from ..imaging.picture import Picture
from ..imaging.plan import Form
from .values import Rendering, for_torchvision, plain

Transform = Callable[[Any], Any]


class Step(ABC):
    """A transform that can join a plan."""

    @abstractmethod
    def _apply(self, value: Any) -> Any:
        """Takes and returns the types of `values`, or plain ones."""

    def __call__(self, image: Any) -> Any:
        return plain(self._apply(image))

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({arguments})"


class Compose(Step):
    def __init__(self, transforms: Iterable[Transform]) -> None:
        if not isinstance(transforms, Iterable):
            raise OptionError(f"Compose takes a list of transforms, not {transforms!r}")
        self.transforms = list(transforms)
        for step in self.transforms:
            check_transform(step)

    def _apply(self, value: Any) -> Any:
        for step in self.transforms:
            value = _run(step, value)
        return value


def check_transform(transform: object) -> None:
    if isinstance(transform, type) and issubclass(transform, Step):
        raise OptionError(f"{transform.__name__} is a class: write {transform.__name__}(...)")
    if not callable(transform):
        hint = "; wrap several in Compose" if isinstance(transform, list | tuple) else ""
        raise OptionError(f"A transform must be callable, not {transform!r}{hint}")


def _run(step: Transform, value: Any) -> Any:
    if isinstance(step, Step) and type(step).__call__ is Step.__call__:
        return step._apply(value)
    if any(base.__module__.startswith("torchvision.") for base in type(step).__mro__):
        return step(for_torchvision(value))
    return step(plain(value))


def is_builtin(transform: Transform | None) -> bool:
    """Whether running it runs no code from outside this package."""
    if type(transform) is Compose:
        return all(map(is_builtin, transform.transforms))
    return transform is None or type(transform).__module__.startswith(f"{__package__}.")


def transform_picture(picture: Picture, transform: Transform | None) -> Any:
    """The transform's result. An image comes as an array, deferred where that is possible."""
    value = picture if transform is None else _run(transform, picture)
    if isinstance(value, Picture) and value.is_rgb:
        return Rendering(value, Form.HWC)
    if isinstance(value, Rendering):
        return value
    value = plain(value)
    return np.array(value) if isinstance(value, Image.Image) else value
