"""Finds what this process and its children hold, and nothing that belongs to other programs."""

import multiprocessing
import os
import secrets
import sys
import threading
from contextlib import suppress
from multiprocessing import shared_memory

import psutil

_OWNER = "TEST_SHM_OWNER"  # in the environment, so that a test's scripts have it too
_CUDA_FILES = ("/dev/nvidia", "/dev/shm/cuda.", "/dev/dxg")
_CUDA_CHANNELS = ("anon_inode:[eventfd]", "pipe:", "socket:")


def descriptors(pid="self"):
    found = set()
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError):  # the listing's own
            found.add((int(fd), os.readlink(f"/proc/{pid}/fd/{fd}")))
    return found


def workers():
    return psutil.Process().children(recursive=True)


def become_owner():
    """Choose the word that marks the names which this process and its children put in /dev/shm."""
    os.environ[_OWNER] = f"test{secrets.token_hex(4)}"
    mark_shared_memory()


def mark_shared_memory():
    """Put the owner's word into each new name, because /dev/shm does not say who made a file."""
    if _OWNER not in os.environ:
        return
    shared_memory._make_filename = _new_name
    multiprocessing.current_process()._config["semprefix"] = f"/{os.environ[_OWNER]}"
    if sys.version_info < (3, 13):
        import posix_ipc

        create = posix_ipc.SharedMemory
        posix_ipc.SharedMemory = lambda name, *rest, **options: create(
            name or _new_name(), *rest, **options
        )


def _new_name():
    return f"/{os.environ[_OWNER]}_{secrets.token_hex(4)}"


def own_shared_memory():
    marks = os.environ[_OWNER], f"torch_{os.getpid()}_"
    return {name for name in os.listdir("/dev/shm") if any(mark in name for mark in marks)}


def resources():
    return {
        "threads": set(threading.enumerate()),
        "processes": {process.pid for process in workers()},
        "descriptors": descriptors(),
        "shared memory": own_shared_memory(),
    }


def left_since(before):
    """The resources that are new since `before`, by kind. It is empty if there are none."""
    new = {kind: held - before[kind] for kind, held in resources().items()}
    new["descriptors"] = without_cuda(new["descriptors"])
    return {kind: held for kind, held in new.items() if held}


def without_cuda(opened):
    """CUDA keeps what it opens at its first use: its devices, and some channels beside them."""
    if not any(target.startswith(_CUDA_FILES) for _, target in opened):
        return opened
    kept = _CUDA_FILES + _CUDA_CHANNELS
    return {(fd, target) for fd, target in opened if not target.startswith(kept)}
