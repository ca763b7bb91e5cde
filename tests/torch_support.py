"""Importing this skips a test module where PyTorch is missing, except in CI."""

import os

import numpy as np
import pytest

if not os.environ.get("CI"):
    pytest.importorskip("torchvision")

import torch

from shmloader.torch import DataLoader as Ours

__all__ = ["Ours", "Theirs", "assert_same", "both_give", "is_ours", "torch"]


def Theirs(dataset, num_workers=0, **options):
    """PyTorch's loader. Its workers would leave a thread and a socket in this process for good.

    So it runs without them, which gives the same batches and makes the same draws from the seed.
    """
    for name in ("prefetch_factor", "multiprocessing_context", "timeout"):
        options.pop(name, None)
    return torch.utils.data.DataLoader(dataset, **options)


def is_ours(iterator):
    return type(iterator).__module__.startswith("shmloader")


def assert_same(ours, theirs, tolerance=0):
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)
    elif isinstance(theirs, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif isinstance(theirs, dict):
        assert_same(list(ours.items()), list(theirs.items()), tolerance)
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair, tolerance)
    else:
        assert ours == theirs


def both_give(dataset, make_options=dict, tolerance=0, epochs=2, draws=False, **options):
    """Checks ours against PyTorch's under one seed, and returns ours.

    `draws`: the samples draw from torch's generator, which in PyTorch's workers would be a copy.
    """
    results = []
    for kind in (Theirs, Ours):
        torch.manual_seed(3)
        loader = kind(dataset, **options, **make_options())
        batches = [batch for _ in range(epochs) for batch in loader]
        results.append([batches, draws or torch.rand(1)])
    loader.close()
    assert_same(results[1], results[0], tolerance)
    return loader
