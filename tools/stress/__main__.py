"""A seeded soak: killed processes, interrupts, a full disk and many epochs."""

from __future__ import annotations

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path

import psutil
from tqdm import trange

from shmloader import DataLoader, SequentialLoader

from ..synthetic import make_folder, photo_like
from . import REPO, checksums, dataset, require
from .shared_cache import soak_shared_cache

MIB = 1 << 20

# Starts, finishes and abandons epochs without end, so that Ctrl-C lands in each of those.
TRAINER = """
import signal, sys, warnings
from shmloader import DataLoader, ImageFolder, transforms as T
signal.signal(signal.SIGINT, signal.default_int_handler)
warnings.filterwarnings("ignore", "Starting the workers")
root, context, persistent = sys.argv[1:]
dataset = ImageFolder(root, T.Compose([T.RandomResizedCrop(96), T.ToTensor()]))
options = {"multiprocessing_context": context, "persistent_workers": persistent == "True"}
loader = DataLoader(dataset, 8, True, **options)
print(flush=True)
while True:
    for batch in loader:
        pass
    for batch in loader:
        break
"""


def kill_decoders(count: int, rng: random.Random, killed: set[psutil.Process]) -> None:
    [supervisor] = psutil.Process().children()
    while len(killed) < count:
        time.sleep(rng.uniform(0, 0.04))
        with suppress(psutil.NoSuchProcess):
            # The feeder is the only child with threads.
            alive = [p for p in supervisor.children() if p.num_threads() == 1 and p not in killed]
            for victim in rng.sample(alive, min(len(alive), rng.choice([1, 1, 1, 3]))):
                victim.kill()
                killed.add(victim)


def soak_kills(root: Path, count: int, rng: random.Random) -> str:
    killed: set[psutil.Process] = set()
    killer = threading.Thread(target=kill_decoders, args=(count, rng, killed), daemon=True)
    with DataLoader(dataset(root), 16, True, n_decoders=3, persistent_workers=True) as loader:
        epochs = [checksums(loader)]
        killer.start()
        while killer.is_alive():
            epochs.append(checksums(loader))
    require(len(killed) >= count, "the killing stopped early")
    oracle = SequentialLoader(dataset(root), 16, True)
    for number, found in enumerate(epochs):
        require(found == checksums(oracle), f"epoch {number} differs from SequentialLoader's")
    return f"{len(killed)} decoders killed in {len(epochs)} epochs, each as SequentialLoader's"


def session_members(leader: int) -> list[int]:
    members = []
    for pid in psutil.pids():
        with suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) == leader:
                members.append(pid)
    return members


def interrupt_once(root: Path, rng: random.Random) -> float:
    options = [rng.choice(["fork", "spawn"]), str(rng.random() < 0.3)]
    with subprocess.Popen(
        [sys.executable, "-c", TRAINER, str(root), *options],
        cwd=REPO,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as trainer:
        try:
            assert trainer.stdout
            trainer.stdout.readline()
            time.sleep(0.001 + rng.random() ** 2 * 0.8)
            os.killpg(trainer.pid, signal.SIGINT)
            sent = time.monotonic()
            with suppress(subprocess.TimeoutExpired):
                trainer.wait(20)
            seconds, left = time.monotonic() - sent, session_members(trainer.pid)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(trainer.pid, signal.SIGKILL)
        stderr = trainer.communicate()[1]
    clean = stderr.startswith("Traceback") and stderr.endswith("KeyboardInterrupt\n")
    require(clean and stderr.count("Traceback") == 1, f"stderr with {options}:\n{stderr}")
    require(not left, f"processes {left} were left with {options}")
    return seconds


def soak_interrupts(root: Path, count: int, rng: random.Random, limit: float) -> str:
    slowest = max(interrupt_once(root, rng) for _ in trange(count, leave=False, disable=None))
    require(slowest < limit, f"an interrupt took {slowest:.1f} s")
    return f"{count} interrupts, each with one traceback and nothing left; slowest {slowest:.2f} s"


def footprint() -> tuple[int, int]:
    """Not the share of libraries, which changes as other programs start and stop."""
    tree = [psutil.Process(), *psutil.Process().children(recursive=True)]
    lines = [
        line for p in tree for line in Path(f"/proc/{p.pid}/smaps_rollup").read_text().splitlines()
    ]
    private = sum(1024 * int(line.split()[1]) for line in lines if line.startswith("Pss_Anon"))
    # PSS counts a ring's reserved pages only once they have been touched, so ask the files.
    shared = {}
    for link in (link for p in tree for link in Path(f"/proc/{p.pid}/fd").iterdir()):
        with suppress(FileNotFoundError):  # it was closed meanwhile
            if str(link.readlink()).startswith(("/dev/shm/", "/memfd:")):
                status = link.stat()
                shared[status.st_dev, status.st_ino] = 512 * status.st_blocks
    return private + sum(shared.values()), sum(p.num_fds() for p in tree)


def soak_epochs(root: Path, count: int, persistent: bool) -> str:
    marks = []
    # Otherwise glibc keeps each decoder's largest freed buffer, and a rare crop looks like a leak.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(MIB // 8)
    with DataLoader(dataset(root), 16, True, persistent_workers=persistent) as loader:
        for _ in trange(count, leave=False, disable=None):
            checksums(loader)
            marks.append(footprint())
    # The least of a few readings: at any one, prefetching may have a large image in hand.
    settled = min(10, count // 2)
    (early, early_fds), (late, late_fds) = min(marks[settled - 3 : settled]), min(marks[-3:])
    summary = (
        f"{count} epochs, persistent_workers={persistent}: memory {early / MIB:.1f} to "
        f"{late / MIB:.1f} MiB, descriptors {early_fds} to {late_fds}"
    )
    require(0 < late < early + 5 * MIB and late_fds == early_fds, summary)
    return summary


def mixed_sizes(root: Path) -> Path:
    """As in real sets, a few images take long enough to be struck again and again."""
    make_folder(root, 120, (240, 180), ".jpg")
    for number in range(3):
        photo_like(1600, 1200, number).save(root / f"class{number}" / "large.jpg", quality=95)
    return root


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="a tenth of each, for CI")
    parser.add_argument("--data", type=Path, help="a folder of images; default: synthetic ones")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    share, rng = 10 if arguments.short else 1, random.Random(arguments.seed)
    warnings.filterwarnings("ignore", "Starting the workers")
    names = set(os.listdir("/dev/shm"))
    with tempfile.TemporaryDirectory() as folder:
        root = arguments.data or mixed_sizes(Path(folder))
        print(soak_kills(root, 1000 // share, rng), flush=True)
        # A shared CI machine may stall, so there only a hang fails.
        print(soak_interrupts(root, 200 // share, rng, 20 if arguments.short else 2), flush=True)
        print(soak_shared_cache(root, 100 // share, arguments.seed), flush=True)
        for persistent in (True, False):
            print(soak_epochs(root, 100 // share, persistent), flush=True)
    require(not psutil.Process().children(), "processes were left")
    require(set(os.listdir("/dev/shm")) <= names, "names were left in /dev/shm")


if __name__ == "__main__":
    main()
