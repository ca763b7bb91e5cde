"""Runs a script from a file, under `python` or under `shmloader run`, as a user would."""

import socket
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from support import FEWER_COLLECTIONS, program

RUN = ("-m", "shmloader", "run")
# Ranks talk over loopback, and use neither the machine's GPU nor all of its cores.
CPU_RANKS = dict(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")


class Outcome(NamedTuple):
    status: int
    out: str
    files: dict  # the bytes of each file that the script has left in its folder
    err: str


def launch(folder, source, *arguments, launcher=RUN, **modules):
    """Run `source` as script.py in a new folder, beside these modules."""
    folder.mkdir(exist_ok=True)
    for name, text in modules.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(text))
    (folder / "script.py").write_text(f"{FEWER_COLLECTIONS}\n{textwrap.dedent(source)}")
    with program(sys.executable, *launcher, "script.py", *arguments, cwd=folder) as process:
        out, err = process.communicate(timeout=100)
    left = [path for path in folder.iterdir() if path.is_file() and path.suffix != ".py"]
    files = {path.name: path.read_bytes() for path in left}
    return Outcome(process.returncode, out, files, err)


def two_ranks():
    """Python's arguments for torchrun, on a port that is free."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    return ["-m", "torch.distributed.run", *options]


def torchrun(*arguments):
    return program(sys.executable, *two_ranks(), *arguments, **CPU_RANKS)


def finish_torchrun(*arguments):
    with torchrun(*arguments) as process:
        _, err = process.communicate(timeout=100)
    assert process.returncode == 0, err


def printed(folder, source, *arguments, **options):
    """The lines that a script prints. It must succeed."""
    outcome = launch(folder, source, *arguments, **options)
    assert outcome.status == 0, outcome.err
    return outcome.out.splitlines()


def same_under_run(folder, source, *arguments, **modules):
    """Check that a script prints, leaves and returns the same both ways, on our own workers."""
    with ThreadPoolExecutor(2) as pool:
        started = [
            pool.submit(launch, folder / name, source, *arguments, launcher=launcher, **modules)
            for name, launcher in (("python", ()), ("run", RUN))
        ]
    theirs, ours = (each.result() for each in started)
    assert ours.out.splitlines() == theirs.out.splitlines(), (ours.err, theirs.err)
    assert (ours.status, ours.files) == (theirs.status, theirs.files), (ours.err, theirs.err)
    assert "shmloader: " not in ours.err
    return theirs
