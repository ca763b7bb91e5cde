"""Writes small training scripts, whose batches, files and exit status do not depend on timing.

Before a script leaves its loop, it waits until the workers have begun all that is prefetched. The
last of those samples is slow, so the way in which the workers stop decides what it leaves.
"""

import random
import textwrap

DESCRIBE = '''
def describe(value, storages):
    """All that a loop can see of a batch. `storages` numbers them, to show what is aliased."""
    if isinstance(value, torch.Tensor):
        seen = [type(value).__name__, str(value.dtype), value.requires_grad, vars(value)]
        if value.layout != torch.strided:
            return seen, value.to_dense().tolist()
        digest = hashlib.md5(repr(value.tolist()).encode()).hexdigest()
        storage = value.untyped_storage()
        alias = storage.nbytes() and storages.setdefault(storage.data_ptr(), len(storages))
        memory = value.stride(), value.storage_offset(), storage.nbytes(), alias, value._is_view()
        return seen, memory, tuple(value.shape), digest
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.strides, value.flags.writeable, value.tolist()
    if isinstance(value, dict):
        return type(value).__name__, {k: describe(v, storages) for k, v in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value).__name__, [describe(item, storages) for item in value]
    return value
'''

TOP = f"""
import atexit, collections, hashlib, multiprocessing, multiprocessing.util, os, random, signal
import sys, threading, time
import numpy as np, torch

rng = np.random.default_rng(0)
TABLE = torch.arange(240_000.0).view(60_000, 4)
Pair = collections.namedtuple("Pair", "left right")

class Tagged(torch.Tensor):
    pass

class Fields(dict):
    pass

def tagged(tensor):
    tensor = tensor.as_subclass(Tagged)
    tensor.tag = "kept"
    return tensor

def note(name, text=""):
    with open(name, "a") as file:
        file.write(f"{{text}}\\n")

def worker():
    info = torch.utils.data.get_worker_info()
    return info.id if info else "main"

def slowly(name):
    time.sleep(0.5)
    note(name)
{DESCRIBE}
"""

# Each has the expression for sample i, and that for the batch of `rows`, or None for the default.
STRUCTURES = {
    "tuple": ("torch.rand(3, 40, 40), i, str(i)", None),
    "nested": ("Fields(a=Pair(np.full(3, i), [i / 2]), b=torch.ones(2, 9).t())", None),
    "mixed floats": ("np.ones(2000, [np.float32, np.float64][i % 2])", None),
    "subclass": ("tagged(torch.rand(2000))", None),
    "ragged": ("torch.rand(i * 700), np.eye(3)[::2].T, tagged(torch.rand(9, 400).t())", "rows"),
    "slices of a table": ("TABLE[i:i], TABLE[i : 2 * i], TABLE[:900, 1], tagged(TABLE[i])", "rows"),
    "views": (
        "torch.rand(4, 30, 30)",
        "(s := torch.stack(rows))[:, :3], s, s[-1], s.permute(0, 2, 3, 1), s.view(torch.int16)",
    ),
    "expanded": ("i", "torch.rand(60, 60).expand(len(rows), 4, -1, -1), torch.empty(0, 3)"),
    "autograd": (
        "torch.rand(2000)",
        "torch.stack(rows).requires_grad_(), torch.nn.Parameter(rows[0]), torch.eye(3).to_sparse()",
    ),
    "default_collate inside": (
        "torch.rand(3, 30, 30)",
        "torch.utils.data.default_collate(rows) * 2",
    ),
}

# Each has the lines for worker_init_fn, and those for each sample.
SIDE_EFFECTS = {
    "log": ("note(f'start {worker()}', [sys.argv, __name__])", "note(f'log {worker()}', i)"),
    "finalizer": (
        "multiprocessing.util.Finalize(None, slowly, [f'final {worker()}'], None, 1)",
        "",
    ),
    "thread": (
        "threading.Thread(target=outlast_main_thread, args=[f'thread {worker()}']).start()",
        "",
    ),
    "exit handler": ("atexit.register(note, f'atexit {worker()}')", ""),
    "identity": (
        "note(f'name {worker()}', (p := multiprocessing.current_process()).name + str(p.daemon))",
        "",
    ),
    "environment": (
        "note(f'env {worker()}', [os.getenv('OMP_NUM_THREADS'), torch.get_num_threads()])",
        "",
    ),
    "shared counter": ("", "with self.count.get_lock(): self.count.value += 1"),
    "shared tensor": ("", "self.seen[i] += 1"),
    "lock": ("", "with self.lock: time.sleep(0.001)"),
}

# Each runs in the loop, once the slow sample has begun.
LEAVING = {
    "the end": "pass",
    "break": "break",
    "exception": "raise ValueError",
    "exit": "sys.exit(3)",
    "exit with the iterator kept": "globals()['kept'] = batches; sys.exit(4)",
    "_shutdown_workers": "getattr(batches, '_shutdown_workers', int)(); return",
    "terminate": "[(w.terminate(), w.join()) for w in getattr(batches, '_workers', [])]; return",
    "ctrl-c": "interrupt()",
    "a failed sample": "pass",
}

STARTS = ["default", "fork", "spawn", "forkserver", "set spawn", "set forkserver", "set fork"]


def choices(seed):
    """Consecutive seeds take every start, structure and way of leaving in turn."""
    rng = random.Random(seed)
    return dict(
        start=STARTS[seed % len(STARTS)],
        structure=list(STRUCTURES)[seed % len(STRUCTURES)],
        leaving=list(LEAVING)[seed % len(LEAVING)],
        workers=rng.choice([0, 1, 1, 2, 2, 2]),
        persistent=rng.random() < 0.5,
        is_stream=rng.random() < 0.25,
        effects=rng.sample(list(SIDE_EFFECTS), 4),
    )


def source(start, structure, leaving, workers, persistent, is_stream, effects):
    sample, batch = STRUCTURES[structure]
    at_start, each_sample = (
        [SIDE_EFFECTS[name][part] or "pass" for name in effects] for part in (0, 1)
    )
    method = None if start == "default" else start.removeprefix("set ")
    context = method if workers and not start.startswith("set") else None
    ahead = 2 * workers  # batches
    last = 2 * (2 + ahead) - 1  # the last sample that is prefetched once the loop has two batches
    # A failure would end a stream's generator, and with it the samples that are waited for.
    is_stream &= leaving != "a failed sample"
    failed = 5 if leaving == "a failed sample" else None  # in the batch after those two
    base = "torch.utils.data.IterableDataset" if is_stream else "object"
    lines = "\n" + " " * 16
    return TOP + textwrap.dedent(f"""
        def outlast_main_thread(name):
            threading.main_thread().join()
            slowly(name)

        class Samples({base}):
            def __init__(self, context):
                self.count, self.lock = context.Value("i", 0), context.Lock()
                self.seen, self.epoch = torch.zeros(20).share_memory_(), context.Value("i", 0)
                self.begun = context.Array("i", 20)

            def __len__(self):
                return 20

            def __iter__(self):
                name = worker()  # new versions of torch have forgotten it by the `finally`
                try:
                    for i in range(20):
                        if name in ("main", i // 2 % {max(1, workers)}):
                            yield self[i]
                finally:
                    if name != "main":
                        note(f"closed {{name}}")

            def __getitem__(self, i):
                if self.epoch.value and i > {last} and {bool(failed and workers)}:
                    time.sleep(60)  # it may or may not begin before the script ends
                {lines.join(each_sample)}
                note(f"draws {{worker()}}", (random.random(), np.random.rand(), rng.random()))
                if self.epoch.value and i == {last} and {workers}:
                    with open("slow", "wb", 0) as file:
                        file.write(b"begun ")
                        self.begun[i] = 1
                        time.sleep(1.5)
                        file.write(b"ended")
                self.begun[i] = self.epoch.value
                if self.epoch.value and i == {failed}:
                    raise KeyError(i)
                return {sample}

        def collate(rows):
            return {batch}

        def start(worker_id):
                {lines.join(at_start)}

        def interrupt():
            try:
                os.killpg(0, signal.SIGINT)
                time.sleep(30)
            finally:
                [child.join(20) for child in multiprocessing.active_children()]

        def train(loader):
            for batch in loader:
                print(describe(batch, {{}}))
            loader.dataset.epoch.value = 1
            for step, batch in enumerate(batches := iter(loader)):
                print(describe(batch, {{}}), torch.rand(()).item())
                if step == 1:
                    while not all(loader.dataset.begun[: {last} + 1]):
                        time.sleep(0.01)
                    time.sleep(0.1)  # the other workers finish their batches
                    {LEAVING[leaving]}

        if __name__ == "__main__":
            if {start.startswith("set")}:
                torch.multiprocessing.set_start_method({method!r})
            random.seed(0), np.random.seed(0), torch.manual_seed(0)
            dataset = Samples(multiprocessing.get_context({method!r}))
            loader = torch.utils.data.DataLoader(
                dataset,
                2,
                num_workers={workers},
                collate_fn={"collate" if batch else None},
                worker_init_fn=start,
                multiprocessing_context={context!r},
                persistent_workers={persistent and workers > 0},
            )
            train(loader)
            print(dataset.count.value, dataset.seen.tolist(), dataset.lock.acquire(timeout=5))
    """)
