"""The base class of the built-in steps, and Compose, which runs steps in order."""

from __future__ import annotations

import inspect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image

from ..batch.records import Deferred
from ..diagnostics import timing
from ..diagnostics.names import name_of
from ..errors import OptionError
from ..imaging.plan import Conversion, Form
from ..imaging.planned import PlannedImage
from ..imaging.runs.program import Program
from .arguments import shown
from .values import PlannedArray, Views, for_torchvision, plain

Transform = Callable[[Any], Any]


class StepOutput(NamedTuple):
    """What is known of a step's result before any sample is loaded. The default is any image."""

    size: tuple[int, ...] | None = None  # each view's height and width, if all samples share them
    dtype: str | None = None  # of the array, or None while the result is still an image


class Step(ABC):
    """A built-in transform. It declares its output, and adds its work to the image's plan."""

    _is_random: ClassVar[bool]
    _calls_pillow: ClassVar[bool] = False  # whether it is quicker on lazy images

    @abstractmethod
    def _output(self, given: StepOutput) -> StepOutput:
        """Describe the result, from the description of the input."""

    @abstractmethod
    def _apply(self, value: Any) -> Any:
        """Run the step. It takes and returns the types in `values`, or images and arrays."""

    def _compile(self, program: Program) -> Program | None:
        """Add what `_apply` does to a program, or return None if only Python can do it."""
        return None

    def _name(self) -> str:
        """Return the step's name in the statistics."""
        return name_of(self)

    def __call__(self, image: Any) -> Any:
        """Transform a PIL image or an array, and return the result."""
        return plain(self._apply(image))

    def __repr__(self) -> str:
        # The caches use it as a key, so it must show all that decides the result.
        given = vars(self)
        names = [name for name in inspect.signature(type(self)).parameters if name in given]
        arguments = ", ".join(f"{n}={shown(given[n])}" for n in dict.fromkeys([*names, *given]))
        return f"{type(self).__name__}({arguments})"


class Container(Step):
    """A step that runs other transforms, which may be a user's."""

    _is_random = True  # any of them may be

    def __init__(self, transforms: Iterable[Transform]) -> None:
        if not isinstance(transforms, Iterable):
            name = type(self).__name__
            raise OptionError(f"{name} takes a list of transforms, not {transforms!r}")
        self.transforms = list(transforms)
        for step in self.transforms:
            check_transform(step)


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

    def _output(self, given: StepOutput) -> StepOutput:
        for step in self.transforms:
            given = step._output(given) if isinstance(step, Step) else StepOutput()
        return given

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
        return PlannedArray(value, Conversion(Form.HWC))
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


def program_of(transform: Transform | None) -> Program | None:
    """Return the transform as a program for the native engine, or None if any step needs Python."""
    steps, program, package = _flat(transform), Program(), __name__.partition(".")[0]
    for step in steps:
        kind = type(step)  # a user's subclass may do anything
        is_ours = kind.__module__.startswith(f"{package}.") and kind.__call__ is Step.__call__
        if not (is_ours and isinstance(step, Step) and (longer := step._compile(program))):
            return None
        program = Program(longer.operations, longer.conversion, (*program.names, step._name()))
    return program


def output_of(transform: Transform | None, given: StepOutput | None = None) -> StepOutput:
    return Compose(_flat(transform))._output(given or StepOutput())


def split_fixed(transform: Transform | None) -> tuple[Compose, Compose]:
    """Split a transform into the first steps, which give one image in every epoch, and the rest."""
    steps = _flat(transform)
    fixed = list(itertools.takewhile(_gives_a_fixed_image, steps))
    return Compose(fixed), Compose(steps[len(fixed) :])


def _gives_a_fixed_image(step: Any) -> bool:
    return is_builtin(step) and not step._is_random and not step._output(StepOutput()).dtype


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
