"""The check that follows every test finds our leaks, and only ours."""

import os
import uuid
from pathlib import Path

import pytest
from leaks import left_since, resources, without_cuda
from support import Numbers, run_script

from shmloader import DataLoader

# A loader that does not remove the names of its rings.
KEEP_NAMES = """
from multiprocessing import shared_memory

shared_memory.SharedMemory.unlink = lambda self: None
if sys.version_info < (3, 13):
    from types import SimpleNamespace
    import posix_ipc
    create = posix_ipc.SharedMemory
    def keeping(*arguments, **options):
        return SimpleNamespace(fd=create(*arguments, **options).fd, unlink=lambda: None)
    posix_ipc.SharedMemory = keeping
list(Threaded(Numbers(4), 2))
"""


@pytest.mark.parametrize(
    ("backend", "kinds"), [("process", {"processes", "descriptors"}), ("thread", {"threads"})]
)
def test_a_loader_that_is_still_open_is_found(backend, kinds):
    before = resources()
    with DataLoader(Numbers(8), 2, backend=backend, persistent_workers=True) as loader:
        list(loader)
        assert kinds <= left_since(before).keys()
    assert left_since(before) == {}


@pytest.mark.slow
def test_a_name_that_a_script_leaves_in_dev_shm_is_found():
    before = resources()
    run_script(KEEP_NAMES)
    names = left_since(before).get("shared memory", ())
    for name in names:
        Path("/dev/shm", name).unlink()
    assert names


def test_another_programs_file_in_dev_shm_is_not_ours():
    before = resources()
    path = Path("/dev/shm", f"psm_{uuid.uuid4().hex}")
    path.touch()
    found = left_since(before)
    path.unlink()
    assert found == {}


def test_an_open_file_is_found():
    before = resources()
    with open(os.devnull) as file:
        assert left_since(before) == {"descriptors": {(file.fileno(), os.devnull)}}


def test_only_what_cuda_opens_at_its_start_is_excused():
    channels = {(5, "pipe:[1]"), (6, "socket:[2]"), (7, "anon_inode:[eventfd]")}
    ring = {(8, "/memfd:shmloader (deleted)")}
    assert without_cuda(channels | ring) == channels | ring
    assert without_cuda(channels | ring | {(9, "/dev/nvidiactl")}) == ring
