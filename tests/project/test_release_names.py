"""The table of moved modules and classes, by which old pickles find their classes."""

import importlib
import subprocess
import sys

import pytest
from support import REPO

from shmloader import migrations


@pytest.mark.parametrize("old", migrations.MOVED)
def test_an_old_name_leads_to_a_class_and_hides_no_module(old):
    module, _, name = old.partition(":")
    found, path = sys.modules[f"shmloader.{module}"], REPO / "shmloader" / module.replace(".", "/")
    exists = path.with_suffix(".py").exists() or (path / "__init__.py").exists()
    assert hasattr(found, "__file__") == exists
    if name:
        assert isinstance(getattr(found, name), type)
    else:
        assert importlib.import_module(f"shmloader.{migrations.MOVED[old]}").__file__
    assert not hasattr(found, "NoSuchClass")


def test_an_old_name_may_be_the_first_thing_that_imports_the_package():
    pickled = b"cshmloader.datasets.subsets.table\n_SelectedPaths\n."
    command = [sys.executable, "-c", f"import pickle; print(pickle.loads({pickled}).__name__)"]
    assert subprocess.check_output(command, cwd=REPO, text=True, timeout=60) == "SelectedPaths\n"
