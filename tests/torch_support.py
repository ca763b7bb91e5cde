"""Importing this skips a test module where PyTorch is missing, except in CI."""

import multiprocessing
import multiprocessing.util
import os
from importlib.util import find_spec

import numpy as np
import pytest

if not os.environ.get("CI"):
    pytest.importorskip("torchvision")

import torch

from shmloader.torch import DataLoader as Ours

__all__ = ["Ours", "Theirs", "assert_same", "both_give", "is_ours", "needs", "torch"]


Theirs = torch.utils.data.DataLoader


def needs(*packages):
    """Skip the test if one is missing. Unlike `importorskip`, this spends no time on an import."""
    for package in packages:
        if not find_spec(package):
            pytest.skip(f"needs {package}")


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


def passes_in_a_fork(check):
    """Run `check` in a child. PyTorch's workers leave a thread, a socket and a signal handler."""

    def run():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        multiprocessing.util.get_temp_dir()  # one for all workers, which this child removes
        check()

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join()
    status = child.exitcode
    child.close()
    assert status == 0, "The check failed in a child process. Its traceback is in stderr."


def both_give(dataset, make_options=dict, epochs=2, draws=False, **options):
    """Checks ours against PyTorch's under one seed, with the same workers, and returns ours.

    `draws`: the samples draw from torch's generator, which in PyTorch's workers would be a copy.
    """

    def run(kind):
        torch.manual_seed(3)
        loader = kind(dataset, **options, **make_options())
        batches = [batch for _ in range(epochs) for batch in loader]
        return loader, [batches, draws or torch.rand(1)]

    def compare():
        assert_same(seen, run(Theirs)[1])

    loader, seen = run(Ours)
    loader.close()
    if options.get("num_workers"):
        passes_in_a_fork(compare)
    else:
        compare()
    return loader
