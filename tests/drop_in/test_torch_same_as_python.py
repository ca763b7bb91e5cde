"""Promise 8: a script does under `shmloader run` what it does under `python`."""

import os

import generated_scripts
import pytest
import torch_support  # noqa: F401
from launching import launch, printed, same_under_run

pytestmark = pytest.mark.slow
FIRST, _, STOP = os.environ.get("SCRIPT_SEEDS", "0:14").partition(":")


@pytest.mark.parametrize("seed", range(int(FIRST), int(STOP)))
def test_a_generated_script_gives_the_same_batches_files_and_exit_status(tmp_path, seed):
    source = generated_scripts.source(**generated_scripts.choices(seed))
    outcome = same_under_run(tmp_path, source, "--size", "64")
    assert len(outcome.out.splitlines()) >= 12 and outcome.files, outcome.err


def test_every_structure_of_a_batch_is_pytorchs(tmp_path):
    cases = "".join(
        f"    (lambda i: ({sample}), {f'lambda rows: ({batch})' if batch else None}),\n"
        for sample, batch in generated_scripts.STRUCTURES.values()
    )
    source = f"""{generated_scripts.TOP}
KEPT = [torch.zeros(3000) for _ in range(4)]
CASES = [
{cases}
    (lambda i: torch.ones(2, dtype=[torch.int32, torch.float32][i % 2]), None),
    (lambda i: torch.ones(2, requires_grad=True), None),
    (lambda i: np.arange(2000, dtype=">i4"), list),
    (lambda i: KEPT[i], list),
]
class Computed:
    def __init__(self, function):
        self.function = function
    def __len__(self):
        return 4
    def __getitem__(self, i):
        return self.function(i)

for sample, collate in CASES:
    torch.manual_seed(0)
    options = dict(collate_fn=collate, persistent_workers=True, multiprocessing_context="fork")
    loader = torch.utils.data.DataLoader(Computed(sample), 2, num_workers=1, **options)
    for epoch in range(2):
        try:
            for batch in loader:
                print(describe(batch, {{}}))
                if collate is list and torch.is_tensor(batch[0]):
                    batch[0].add_(1)  # the worker's dataset shares this memory
        except (RuntimeError, TypeError) as error:
            print(str(error).splitlines()[-1])
    loader._iterator._shutdown_workers()
"""
    assert same_under_run(tmp_path, source).status == 0


def test_spawned_workers_import_the_script_and_unpickle_the_dataset(tmp_path):
    outcome = same_under_run(
        tmp_path,
        """
        import os
        import numpy as np, torch
        import settings

        settings.MEAN = 0.5
        rng = np.random.default_rng()
        open("imports", "a").write(__name__ + "\\n")
        os.register_at_fork(before=lambda: open("forks", "w"))

        class Records:
            file = None

            def __getstate__(self):
                open("pickles", "a").write(".")
                return {"file": None}

            def __len__(self):
                return 8

            def __getitem__(self, i):
                self.file = self.file or open("records", "r+b", 0)
                self.file.seek(i)
                return self.file.read(1)[0], settings.MEAN, settings.SIZE, rng.integers(2**62)

        def rank(number):  # its default start method is spawn
            (dataset := Records())[0]
            batches = list(torch.utils.data.DataLoader(dataset, 2, num_workers=2))
            *columns, draws = map(torch.cat, zip(*batches))
            print([column.tolist() for column in columns], len(set(draws.tolist())))

        if __name__ == "__main__":
            open("records", "wb").write(bytes(range(8)))
            torch.multiprocessing.spawn(rank)
        """,
        "64",
        settings="import sys; MEAN, SIZE = 0.0, int(sys.argv[1])",
    )
    assert outcome.out == f"{[[*range(8)], [0.5] * 8, [64] * 8]} 8\n"
    assert outcome.files["pickles"] == b".." and "forks" not in outcome.files


def test_errors_at_the_start_are_pytorchs(tmp_path):
    outcome = same_under_run(
        tmp_path,
        """
        import multiprocessing, sys
        import torch
        from torch.utils.data import DataLoader

        class Brittle(list):
            def __reduce__(self):
                return int, ("no number",)

        class Exits(list):
            def __getitem__(self, i):
                sys.exit()

        class Failing:
            epochs = 0

            def __iter__(self):
                self.epochs += 1
                yield 0
                if self.epochs == 2:
                    raise KeyError

        class Drawing:
            def __getitem__(self, i):
                return torch.rand(())

        def attempt(loader):
            try:
                print(list(loader))
            except Exception as error:
                print(isinstance(error, RuntimeError) or type(error).__name__)

        if __name__ == "__main__":
            torch.manual_seed(0)
            spawn = dict(num_workers=1, multiprocessing_context="spawn")
            fork = dict(num_workers=1, multiprocessing_context="fork")
            attempt(DataLoader([1], collate_fn=lambda rows: rows, **spawn))
            attempt(DataLoader(Brittle([1]), **spawn))
            attempt(DataLoader(Exits([1]), **fork))
            loader = DataLoader(Drawing(), sampler=Failing(), persistent_workers=True, **fork)
            attempt(loader), attempt(loader)
            print(len(multiprocessing.active_children()))
        """,
    )
    assert outcome.out.splitlines()[:3] == ["PicklingError", "True", "True"]


def test_forked_workers_have_the_scripts_signals_files_and_programs(tmp_path):
    outcome = same_under_run(
        tmp_path,
        """
        import os, signal, subprocess, time
        import torch
        from torch.utils.data import DataLoader, IterableDataset

        torch.multiprocessing.set_start_method("fork")
        signals = []
        signal.signal(signal.SIGUSR1, lambda *_: signals.append(1))
        open("lines", "w").write("abcdef")

        class Letters(IterableDataset):
            file = open("lines", "rb", 0)

            def __iter__(self):
                os.kill(os.getpid(), signal.SIGUSR1)
                subprocess.Popen(["sh", "-c", "sleep 0.5; echo >> uploaded"])
                yield self.file.read(3).decode(), len(signals), os.getppid() == main

        class Counted(list):
            def __len__(self):
                print("len")
                return 2

        main = os.getpid()
        print([list(DataLoader(Letters(), None, num_workers=1)) for _ in range(2)])
        print([each for each in DataLoader(Counted([1, 2]), sampler=[1], num_workers=1)])
        """,
    )
    assert "def" in outcome.out and outcome.files["uploaded"] == b"\n\n"


def test_iterators_have_the_members_that_frameworks_use(tmp_path):
    outcome = same_under_run(
        tmp_path,
        """
        import torch
        from torch.utils.data import DataLoader, dataloader

        torch.multiprocessing.set_start_method("fork")
        for workers in (0, 2):
            torch.manual_seed(0)
            batches = iter(DataLoader(range(40), 2, num_workers=workers))
            with torch.profiler.profile() as profile:
                next(batches), next(batches)
            print({event.name for event in profile.events() if "DataLoader" in event.name})
            print(isinstance(batches, dataloader._MultiProcessingDataLoaderIter))
            print(batches._num_yielded, batches._base_seed, batches._dataset, batches._num_workers)
            print(batches._next_index(), [batch.tolist() for batch in batches])
        batches = iter(DataLoader(range(40), num_workers=2, persistent_workers=True))
        workers = batches._workers
        print([worker.is_alive() for worker in workers])
        batches._shutdown_workers()
        print([worker.exitcode for worker in workers])
        """,
    )
    assert outcome.out.endswith("[True, True]\n[0, 0]\n")


def test_a_limit_on_the_size_of_files_does_not_stop_the_loader(tmp_path):
    source = """
        import resource, torch
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        options = dict(num_workers=1, multiprocessing_context="fork")
        for size in (2, 100_000):
            loader = torch.utils.data.DataLoader(torch.ones(2, size), **options)
            print([int(batch.sum()) for batch in loader])
    """
    assert same_under_run(tmp_path, source).out == "[2, 2]\n[100000, 100000]\n"


INTERRUPTED_CELLS = """
import os, signal, threading, time
import psutil, torch, shmloader, shmloader.torch

torch.multiprocessing.set_start_method("fork")

class Slow:
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        time.sleep(0.05)
        return index

def running():
    children = psutil.Process().children(recursive=True)
    return [child for child in children if child.status() != psutil.STATUS_ZOMBIE]

def cell(loader, seconds):
    batches = iter(loader)
    next(batches)
    threading.Timer(0.2, os.killpg, (0, signal.SIGINT)).start()
    for batch in batches:
        time.sleep(seconds)

errors = []  # a notebook keeps them, and with them the iterators
for loader in (
    torch.utils.data.DataLoader(Slow(), num_workers=2),
    torch.utils.data.DataLoader(Slow(), num_workers=2, persistent_workers=True),
    shmloader.torch.DataLoader(Slow(), num_workers=2),
    shmloader.DataLoader(Slow(), n_decoders=2),
):
    for seconds in (0, 30):  # it is interrupted within `next`, and then in the loop's own code
        try:
            cell(loader, seconds)
        except KeyboardInterrupt as error:
            errors.append(error)
        deadline = time.monotonic() + 10
        while running() and time.monotonic() < deadline:
            time.sleep(0.02)
        print(len(running()))
"""


def test_an_interrupted_notebook_cell_leaves_no_worker(tmp_path):
    assert printed(tmp_path, INTERRUPTED_CELLS) == ["0"] * 8


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_stuck_worker_does_not_outlive_a_killed_script(tmp_path, method):
    source = """
        import os, signal, sys, time, torch

        class Stuck(list):
            def __getitem__(self, i):
                os.kill(self.pop(), signal.SIGKILL)
                time.sleep(600)

        if __name__ == "__main__":
            options = dict(num_workers=2, multiprocessing_context=sys.argv[1])
            list(torch.utils.data.DataLoader(Stuck([os.getpid()]), **options))
    """
    assert launch(tmp_path, source, method).status == -9  # and `launch` finds no process left
