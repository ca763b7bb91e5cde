"""A pickler for what goes between a `multiprocessing` worker and its parent."""

from __future__ import annotations

import io
from collections import ChainMap
from multiprocessing.reduction import ForkingPickler

import cloudpickle


class CloudForkingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """It copies lambdas as cloudpickle does, and shares tensors as `multiprocessing` does."""

    def __init__(self, stream: io.BytesIO) -> None:
        forking = ForkingPickler(stream).dispatch_table
        self.dispatch_table = ChainMap(dict(forking), cloudpickle.Pickler.dispatch_table)
        super().__init__(stream)
