"""How a dataset hands the pipeline an array without computing it first."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray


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
