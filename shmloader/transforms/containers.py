"""Steps that run other transforms: as they are, at random, or side by side for several views."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from ..errors import OptionError
from ..imaging.program import Program
from ..rng.seeds import uniform_source
from . import arguments
from .compose import Compose, Container, Transform, run
from .values import ArrayImage, Views, as_image


class Lambda(Compose):
    """Runs a function as a step. It does the same as the bare function in a Compose.

    Args:
        lambd: The function. It is given a PIL image, or a NumPy array if it comes after ToTensor.

    Raises:
        OptionError: `lambd` cannot be called.

    Example:
        >>> from PIL import Image
        >>> from shmloader import transforms as T
        >>> T.Lambda(lambda image: image.rotate(90, expand=True))(Image.new("RGB", (4, 3))).size
        (3, 4)
    """

    def __init__(self, lambd: Transform) -> None:
        super().__init__([lambd])

    @property
    def lambd(self) -> Transform:
        """The function."""
        return self.transforms[0]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(lambd={arguments.shown(self.lambd)})"


class RandomApply(Compose):
    """Runs a list of transforms in order, or skips all of them, at random.

    Args:
        transforms: The steps, in order. They may be any functions, as in Compose.
        p: The probability that they run.

    Raises:
        OptionError: An argument is invalid.

    Example:
        >>> from PIL import Image
        >>> from shmloader import transforms as T
        >>> T.RandomApply([T.Grayscale()], p=1)(Image.new("RGB", (1, 1))).mode
        'L'
    """

    def __init__(self, transforms: Iterable[Transform], p: float = 0.5) -> None:
        super().__init__(transforms)
        self.p = arguments.probability(p)

    def _branches(self, given: Program) -> list[Program]:
        return [given, *super()._branches(given)]

    def _apply(self, value: Any) -> Any:
        return super()._apply(value) if uniform_source()() < self.p else value


class RandomChoice(Container):
    """Runs one transform from a list, chosen at random.

    Args:
        transforms: The steps to choose from. They may be any functions, as in Compose.
        p: A weight for each step. They need not add up to 1. With None, all are equally likely.

    Raises:
        OptionError: An argument is invalid.

    Example:
        >>> from PIL import Image
        >>> from shmloader import transforms as T
        >>> T.RandomChoice([T.Resize(8), T.Resize(4)], p=[0, 1])(Image.new("RGB", (9, 9))).size
        (4, 4)
    """

    def __init__(self, transforms: Iterable[Transform], p: Sequence[float] | None = None) -> None:
        super().__init__(transforms)
        if not self.transforms:
            raise OptionError("RandomChoice needs at least one transform")
        self.p = None if p is None else arguments.counted_numbers("p", p, (len(self.transforms),))
        if self.p and (min(self.p) < 0 or not any(self.p)):
            raise OptionError(f"p must be weights that are at least 0, and not all 0, not {p!r}")

    def _apply(self, value: Any) -> Any:
        totals = list(itertools.accumulate(self.p or [1.0] * len(self.transforms)))
        chosen = bisect.bisect(totals, uniform_source()() * totals[-1], hi=len(totals) - 1)
        return run(self.transforms[chosen], value)


class MultiCrop(Container):
    """Returns a list with several views of an image, which is decoded only once.

    A batch is then `([view0, view1, ...], labels)`, with one array for each view. It must be the
    last built-in step, so each view has its own ToTensor and Normalize.

    Args:
        transforms: One transform for each view. One that is listed twice gives two views, each
            with its own random numbers.

    Raises:
        OptionError: `transforms` is no list, is empty, or holds something that cannot be called.

    Example:
        >>> from PIL import Image
        >>> from shmloader import transforms as T
        >>> large, small = (T.Compose([T.RandomResizedCrop(n), T.ToTensor()]) for n in (224, 96))
        >>> views = T.MultiCrop([large, small, small])(Image.new("RGB", (500, 375)))
        >>> [view.shape for view in views]
        [(3, 224, 224), (3, 96, 96), (3, 96, 96)]
    """

    def __init__(self, transforms: Iterable[Transform]) -> None:
        super().__init__(transforms)
        if not self.transforms:
            raise OptionError("MultiCrop needs at least one transform")

    def _size_of(self, branches: list[Program]) -> tuple[int, ...] | None:
        sizes = [each.size for each in branches]
        return tuple(side for size in sizes for side in size or ()) if all(sizes) else None

    def _apply(self, value: Any) -> Views:
        image = as_image(value)
        shared = image if isinstance(image, ArrayImage) else image.decoded()
        return Views(run(step, shared) for step in self.transforms)
