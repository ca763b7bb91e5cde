"""A plain loader imports no slow module that it does not use, and the public names still work."""

import os
import pydoc
import subprocess
import sys

import pytest
from support import REPO

import shmloader

UNUSED = {
    *("asyncio", "fractions", "fsspec", "psutil", "pyarrow", "tarfile", "threadpoolctl", "torch"),
    *("multiprocessing.connection", "numpy.random", "PIL.ImageDraw", "PIL.TiffImagePlugin"),
    *("shmloader.datasets.shards", "shmloader.datasets.tables", "shmloader.hooks.registry"),
}
LOADER = """
import sys
from shmloader import DataLoader, ImageFolder, transforms as T
assert len(list(DataLoader(ImageFolder(sys.argv[1], T.Resize((8, 8))), 4, n_decoders=1))) == 6
"""


def imported_by(source, *arguments):
    """The modules that a new interpreter has imported after running `source`."""
    command = [sys.executable, "-c", f"{source}\nimport sys; print(*sys.modules)", *arguments]
    environment = os.environ | {"PYTHONPATH": str(REPO)}
    return set(subprocess.check_output(command, env=environment, text=True, timeout=60).split())


def test_the_training_process_imports_nothing_of_the_workers(folder):
    workers = {"shmloader.pipeline.decoder", "shmloader.pipeline.feeder"}
    assert imported_by(LOADER, folder) & (UNUSED | workers) == set()


def test_the_workers_import_nothing_of_the_loaders():
    modules = imported_by("import shmloader.pipeline.backends.supervisor")
    assert modules & (UNUSED | {"cloudpickle", "shmloader.epoch", "shmloader.stats"}) == set()


def test_names_that_are_imported_late_are_listed_before_their_first_use():
    source = "import shmloader; assert set(shmloader.__all__) <= set(dir(shmloader))"
    assert imported_by(source) & (UNUSED | {"shmloader.pipeline"}) == set()


def test_the_modules_of_those_names_are_attributes_too():
    source = "import shmloader as s; s.stats.StageStats, s.loader, s.sequential"
    assert "shmloader.sequential" in imported_by(source)


def test_help_shows_them_and_other_names_are_refused():
    text = pydoc.plain(pydoc.render_doc(shmloader))
    assert "class DataLoader" in text and "class ImageTable" in text
    with pytest.raises(AttributeError, match="no attribute 'Loader'"):
        _ = shmloader.Loader
