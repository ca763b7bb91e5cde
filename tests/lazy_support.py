"""Runs code with lazy images and without, and describes what it gives."""

import io
import warnings
from collections import Counter

from PIL import Image

from shmloader.hooks import registry
from shmloader.hooks.pending import Pending
from shmloader.imaging import engines


def lazily(function, *arguments):
    """Call it as a worker calls a dataset."""
    with (hooks := registry.Hooks()).installed():
        return hooks.call(function, *arguments)


def plainly(function, *arguments):
    return function(*arguments)


def is_lazy(image):
    return Pending.of(image) is not None


def count_kernels(monkeypatch, names):
    """Return a Counter of how often each of these kernels does its work from now on."""
    counts = Counter()

    def counted(name, kernel):
        def run(*arguments):
            result = kernel(*arguments)
            counts[name] += result is not False
            return result

        return run

    for name in names:
        monkeypatch.setattr(engines.kernels, name, counted(name, getattr(engines.kernels, name)))
    return counts


def opened(data):
    return Image.open(io.BytesIO(data))


def outcome(function, *arguments):
    """What it returns or raises, and its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = function(*arguments)
        except Exception as error:
            result = type(error), str(error).partition(" at 0x")[0]
    return result, [(each.category, str(each.message), each.filename) for each in caught]
