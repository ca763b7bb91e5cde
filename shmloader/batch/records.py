"""What goes into a pipeline for one batch, what a dataset may hand it, and what comes out."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import Failure


class Deferred(ABC):
    """An array that is computed straight into its destination, such as a row of a batch."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @abstractmethod
    def write(self, out: NDArray[Any]) -> None:
        """Fill `out`, a C-contiguous array of this shape and dtype."""

    def compute(self) -> NDArray[Any]:
        out = np.empty(self.shape, self.dtype)
        self.write(out)
        return out


class Uncollated:
    """Marks a dict or list that a batch keeps whole, so that its structure may vary by sample."""

    __slots__ = ()
    # It is called for each new one. So PyTorch is told of this class only if it may meet it.
    announce: ClassVar[Callable[[], None]] = staticmethod(lambda: None)

    def __init__(self, *items: Any) -> None:
        super().__init__(*items)
        Uncollated.announce()


class UncollatedDict(Uncollated, dict[str, Any]):
    """A dict that its batch holds as one item."""


class UncollatedList(Uncollated, list[Any]):
    """A list that its batch holds as one item."""


class BatchRequest(NamedTuple):
    """The samples of one batch."""

    epoch: int
    position: int  # the sampler's position before this batch
    start: int  # the first sample's place in the epoch, which goes into its seed
    indices: NDArray[np.int64]  # one for each task
    turns: NDArray[np.int64] | None = None  # with shuffle="blocks": when each sample is read
    settled: int = 0  # with shuffle="blocks": no later batch has a turn below this
    keys: Any = b""  # if the batch is one task: the sampler's keys, pickled if they go to workers
    spares: Sequence[int] = ()  # those that may replace a failed sample; with none, any sample may
    places: NDArray[np.int64] | None = None  # given with `turns`; otherwise they count from `start`


class FailedSample(NamedTuple):
    """A sample that did not load."""

    sample: int  # its index
    failure: Failure
    replaced: bool  # whether another sample took its place
    fatal: bool = False  # whether it raises whatever `on_error` says


class LoadedBatch(NamedTuple):
    """The result of one BatchRequest."""

    data: Any = None  # what the training loop gets
    samples: int = 0  # how many are in `data`
    failed: Sequence[FailedSample] = ()
    error: Exception | None = None  # to be raised in place of the batch
    indices: Sequence[int] = ()  # of the samples in `data`, if each was a task
