"""Compose, which runs steps in order, and the functions that examine and run any transform."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeGuard

import numpy as np
from PIL import Image

from ..batch.records import Deferred
from ..diagnostics import timing
from ..diagnostics.names import name_of
from ..errors import OptionError
from ..imaging.plan import INTERLEAVED
from ..imaging.planned import PlannedImage
from ..imaging.program import Line, Program, Stage
from .step import Step
from .values import PlannedArray, Views, for_torchvision, plain

Transform = Callable[[Any], Any]


class Container(Step):
    """A step that runs other transforms, which may be a user's."""

    def __init__(self, transforms: Iterable[Transform]) -> None:
        if not isinstance(transforms, Iterable):
            name = type(self).__name__
            raise OptionError(f"{name} takes a list of transforms, not {transforms!r}")
        self.transforms = list(transforms)
        for step in self.transforms:
            check_transform(step)

    def _branches(self, given: Program) -> list[Program]:
        """Return a program for each way through this step."""
        return [compiled(step, given) for step in self.transforms]

    def _compile(self, given: Program) -> Program:
        """The result is only known in what all branches share."""
        branches = self._branches(given._replace(operations=None, lines=()))
        conversions = {each.conversion for each in branches}
        stage, conversion = max(each.stage for each in branches), branches[0].conversion
        if len(conversions) > 1:
            stage, conversion = Stage.UNKNOWN, None
        inner = (line._replace(name=f"  {line.name}") for each in branches for line in each.lines)
        result = Program(None, conversion, self._size_of(branches), stage, given.lines)
        return result.noted(Line(self._name()), *inner)

    def _size_of(self, branches: list[Program]) -> tuple[int, ...] | None:
        return branches[0].size if len({each.size for each in branches}) == 1 else None


class Compose(Container):
    """Runs several transforms, one after the other.

    Built-in steps that follow each other run as one pass. Any other function may stand among them.
    It is given a PIL image, or a NumPy array if it comes after ToTensor.

    Args:
        transforms: The steps, in order.

    Raises:
        OptionError: `transforms` is no list, or holds something that cannot be called.

    Example:
        >>> from PIL import Image
        >>> from shmloader import transforms as T
        >>> steps = T.Compose([T.Resize(256), T.CenterCrop(224), T.ToTensor()])
        >>> steps(Image.new("RGB", (500, 375))).shape
        (3, 224, 224)
    """

    def _branches(self, given: Program) -> list[Program]:
        return [compiled(Compose(self.transforms), given)]

    def _apply(self, value: Any) -> Any:
        for step in self.transforms:
            value = run(step, value)
        return value


def check_transform(transform: object) -> None:
    if isinstance(transform, type) and issubclass(transform, Step):
        raise OptionError(f"{transform.__name__} is a class: write {transform.__name__}(...)")
    if not callable(transform):
        hint = "; wrap several in Compose" if isinstance(transform, list | tuple) else ""
        raise OptionError(f"A transform must be callable, not {transform!r}{hint}")


def transform_image(image: PlannedImage, transform: Transform | None) -> Any:
    """Apply a transform. An image is returned as an array, which is Deferred if it can be."""
    return _finished(image if transform is None else run(transform, image))


def _finished(value: Any) -> Any:
    if isinstance(value, PlannedImage) and value.is_rgb:
        return PlannedArray(value, INTERLEAVED)
    if isinstance(value, Deferred):
        return value
    if isinstance(value, Views):
        return list(map(_finished, value))
    value = value.render() if isinstance(value, PlannedImage) else plain(value)
    return np.array(value) if isinstance(value, Image.Image) else value


def is_builtin(transform: Transform | None) -> bool:
    """Return whether a transform runs no code from outside this package."""
    return all(type(step).__module__.startswith(f"{__package__}.") for step in _every(transform))


def calls_pillow(transform: Transform | None) -> bool:
    """Return whether a transform has a built-in step that needs lazy images to run natively."""
    return any(isinstance(step, Step) and step._calls_pillow for step in _every(transform))


def compiled(transform: Transform | None, given: Program | None = None) -> Program:
    """Return all that is known of a transform, which may follow the steps of `given`."""
    program = given or Program()
    for step in _flat(transform):
        if _is_ours(step):
            program = step._compile(program)
        else:
            line = Line(name_of(step), "runs as it is: it is not a built-in step")
            program = program.unknown().noted(line)
    return program


def program_of(transform: Transform | None) -> Program | None:
    """Return the transform as a program for the C code, or None if any step needs Python."""
    program = compiled(transform)
    return None if program.operations is None else program


def split_fixed(transform: Transform | None) -> tuple[Compose, Compose]:
    """Split a transform into the first steps, which give one image in every epoch, and the rest."""
    steps = _flat(transform)
    fixed = list(itertools.takewhile(_gives_a_fixed_image, steps))
    return Compose(fixed), Compose(steps[len(fixed) :])


def _gives_a_fixed_image(step: Any) -> bool:
    return _is_ours(step) and not step._is_random and not compiled(step).conversion


def _is_ours(step: object) -> TypeGuard[Step]:
    """Return False also for a user's subclass, which may do anything."""
    return isinstance(step, Step) and type(step).__module__.startswith("shmloader.")


def _flat(transform: Transform | None) -> list[Transform]:
    if type(transform) is Compose:
        return [inner for step in transform.transforms for inner in _flat(step)]
    return [] if transform is None else [transform]


def _every(transform: Transform | None) -> Iterator[Transform]:
    """Yield a transform, and all the steps inside it."""
    if transform is not None:
        yield transform
    for step in transform.transforms if isinstance(transform, Container) else ():
        yield from _every(step)


def run(step: Transform, value: Any) -> Any:
    """Run one step, and time it if this sample is timed."""
    stopwatch = timing.current.stopwatch
    if isinstance(step, Step) and type(step).__call__ is Step.__call__:
        if not stopwatch or isinstance(step, Container):  # the steps inside it are timed
            return step._apply(value)
        return stopwatch.call(step._name(), step._apply, value)
    is_torchvision = any(base.__module__.startswith("torchvision.") for base in type(step).__mro__)
    value = for_torchvision(value) if is_torchvision else plain(value)
    return stopwatch.call(name_of(step), step, value) if stopwatch else step(value)
