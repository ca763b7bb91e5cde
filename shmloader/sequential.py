"""The loader with no thread or process: the baseline for speed, and the oracle for bytes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .datasets.access import Access
from .epochs import Epoch, Loader
from .errors import Failure
from .options import Options
from .order import Order, Step
from .pipeline.layout import Columns, Layout, keep_rows
from .pipeline.samples import SampleMaker


class SequentialLoader(Loader):
    """Gives DataLoader's batches, loading each in the calling thread when it is asked for."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        drop_last: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__(dataset, Options(batch_size, shuffle, drop_last, seed))

    def _start(self, access: Access, order: Order, epoch: int) -> Epoch:
        return _SequentialEpoch(self, access, order, epoch)


class _SequentialEpoch(Epoch):
    def __init__(self, loader: Loader, access: Access, order: Order, epoch: int) -> None:
        super().__init__(loader, access, order, epoch)
        self._maker = SampleMaker(access, order.seed)
        self._steps: Iterator[Step] = order.steps(epoch)
        self._step: Step | None = None
        self._layout: Layout | None = None

    def _fetch(self) -> Any:
        while self._step is None or self._step.number < self._number:
            self._step = next(self._steps)
        step = self._step
        columns: Columns = []
        others: dict[int, list[object]] = {}
        failures: dict[int, Failure] = {}
        with self._maker.leaving_generators_alone():
            for row, index in enumerate(step.indices.tolist()):
                try:
                    sample = self._maker.make(step.epoch, step.start + row, index)
                    self._layout = self._layout or Layout.of(sample)
                    columns = columns or self._layout.allocate(len(step.indices))
                    others[row] = self._layout.write(sample, columns, row)
                except Exception as error:
                    failures[row] = Failure.of(error)
        self._judge(step, failures)
        if not others:
            return None
        assert self._layout
        columns = keep_rows(columns, list(others))
        return self._layout.assemble(columns, list(others.values()), copy=False)
