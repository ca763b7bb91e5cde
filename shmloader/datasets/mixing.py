"""Whether shuffling blocks would leave a batch with only a few classes."""

from __future__ import annotations

import warnings

import numpy as np

from .access import Access


def warn_if_sorted_by_class(access: Access, block: int) -> None:
    labels = access.dataset._labels if access.source else np.empty(0)
    if labels.ndim != 1 or labels.dtype.kind not in "iUSO" or len(labels) <= 2 * block:
        return
    stored = access.stored_order()
    labels = labels if stored is None else labels[stored]
    changes = np.count_nonzero(labels[1:] != labels[:-1])
    # In random order, neighbours would differ about as often as samples that lie far apart.
    expected = max(np.count_nonzero(labels != np.roll(labels, len(labels) // n)) for n in (2, 3))
    if changes < expected / 4:
        warnings.warn(
            'The images are stored class by class, so with shuffle="blocks" each batch will hold '
            "only a few classes, which harms training. Mix them first: "
            "shmloader pack SOURCE OUT.zip",
            stacklevel=4,
        )
