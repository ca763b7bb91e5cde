"""A native run hides no fault of its own."""

import pytest
from reference import needs_native
from support import Threaded, augment, epochs

from shmloader import ImageFolder, SequentialLoader
from shmloader.imaging import runs


@needs_native
def test_a_native_run_that_fails_is_loaded_sample_by_sample_with_a_warning(folder, monkeypatch):
    dataset = ImageFolder(folder, augment())
    monkeypatch.setattr(runs, "load", lambda *_: 1 // 0)
    expected = epochs(SequentialLoader(dataset, 8))
    with pytest.warns(UserWarning, match="native run has failed: ZeroDivisionError"):
        assert epochs(Threaded(dataset, 8)) == expected
