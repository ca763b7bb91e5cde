"""How the drop-in's workers start and stop, and what its batches are, with `exact=False` too."""

import collections
import multiprocessing.util
import os
import time
from types import SimpleNamespace

import pytest
from launching import printed
from support import Computed, is_shared, noise, run_script, wait_until, workers
from torch_support import Ours, assert_same, torch

from shmloader import DatasetError, ImageFolder
from shmloader import transforms as T
from shmloader.torch import verify

from torchvision import datasets, transforms as v1  # isort: skip
from torchvision.transforms import _functional_pil, v2  # isort: skip

data = torch.utils.data
modes = pytest.mark.parametrize("exact", [False, True])


@pytest.mark.slow
def test_spawned_workers_import_the_script_and_give_the_batches_of_forks(tmp_path, folder):
    source = """
        import multiprocessing, os, signal, sys
        import torch, torchvision
        from shmloader.torch import DataLoader

        class Noise:
            def __len__(self):
                return 8

            def __getitem__(self, i):
                if i == 3 and __name__ != "__main__" and not os.path.exists("died"):
                    open("died", "w")
                    os.kill(os.getpid(), signal.SIGKILL)
                return torch.rand(2)

        def epochs(dataset, method, count=1, **options):
            torch.manual_seed(0)
            multiprocessing.set_start_method(method, force=True)
            options |= dict(num_workers=1, persistent_workers=True)
            with DataLoader(dataset, 4, **options) as loader:
                batches = [torch.utils._pytree.tree_leaves(list(loader)) for _ in range(count)]
                used = loader.stats().parameters["multiprocessing_context"]
                return [each.tolist() for each in sum(batches, [])], used, loader.stats().cache_hits

        if __name__ == "__main__":
            steps = torchvision.transforms
            steps = steps.Compose([steps.CenterCrop(9), steps.RandomCrop(4), steps.PILToTensor()])
            folder = torchvision.datasets.ImageFolder(sys.argv[1], steps)
            for dataset, method, options in [
                (Noise(), "forkserver", dict(path_of=lambda i: None)),
                (folder, "spawn", dict(count=2, cache="8MB")),
                (folder, "spawn", dict(collate_fn=lambda rows: rows[0][0])),
            ]:
                forked, spawned = (epochs(dataset, m, **options) for m in ("fork", method))
                print(forked[0] == spawned[0], *spawned[1:])
            print(os.path.exists("died"))
    """
    lines = printed(tmp_path, source, folder, launcher=())
    assert lines == ["True forkserver 0", "True spawn 23", "True spawn 0", "True"]


@pytest.mark.slow
def test_a_script_without_a_main_guard_fails_at_once_and_says_where_to_look(tmp_path):
    source = """
        from shmloader.torch import DataLoader
        try:
            list(DataLoader([1], num_workers=1, multiprocessing_context="spawn"))
        except RuntimeError as error:
            if __name__ != "__main__":
                raise
            print(error)
    """
    assert "before it could start" in printed(tmp_path, source, launcher=())[0]


@modes
def test_a_worker_seeds_the_generators_of_every_device(monkeypatch, exact):
    seeds = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", bool)  # an earlier test may have used CUDA
    dataset = Computed(2, lambda i: data.get_worker_info().seed in seeds)
    assert all(Ours(dataset, num_workers=1, exact=exact))


def test_each_batch_seeds_a_gpu_that_the_dataset_uses(monkeypatch):
    gpu = torch.Generator()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "default_generators", [gpu])
    monkeypatch.setattr(torch.cuda, "manual_seed_all", id)

    def draws(count):
        torch.default_generator.manual_seed(0)
        dataset = Computed(6, lambda i: torch.rand((), generator=gpu))
        return torch.cat(list(Ours(dataset, num_workers=count))).tolist()

    state = gpu.get_state()
    assert draws(0) == draws(2) and len(set(draws(2))) == 6 and gpu.get_state().equal(state)


@modes
@pytest.mark.slow
def test_a_begun_batch_and_a_finalizer_are_finished(tmp_path, exact):
    def write(name, seconds):
        with (tmp_path / name).open("w") as file:
            time.sleep(seconds)
            file.write("whole")

    def register(worker):
        multiprocessing.util.Finalize(None, write, ("final", 1), exitpriority=1)

    dataset = Computed(40, lambda i: write(str(i), 0.2 * (i > 3)) or i)
    next(batches := iter(Ours(dataset, 4, num_workers=1, worker_init_fn=register, exact=exact)))
    wait_until((tmp_path / "4").exists)
    del batches
    assert [path.read_text() for path in tmp_path.iterdir()] == ["whole"] * 9


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_framework_stops_the_workers_as_ultralytics_does(folder, by_row, persistent):
    dataset = ImageFolder(folder, T.Resize((4, 4))) if by_row else range(23)
    loader = Ours(dataset, num_workers=2, persistent_workers=persistent)
    next(batches := iter(loader))
    assert [worker.is_alive() for worker in batches._workers] == [True] * 2
    for worker in batches._workers:
        worker.terminate()
    batches._shutdown_workers()
    assert not workers() and len(list(loader)) == 23
    loader.close()


@pytest.mark.slow
def test_workers_get_the_jobs_cpus_though_openmp_has_pinned_the_main_thread():
    out = run_script(
        """
        job = os.sched_getaffinity(0)
        import torch, shmloader.torch
        print(os.sched_getaffinity(0) == job)
        cpus = Computed(8, lambda i: len(os.sched_getaffinity(0)))
        torch.multiprocessing.set_start_method("fork")
        exact = shmloader.torch.DataLoader(cpus, num_workers=1, exact=True)
        spawning = DataLoader(cpus, multiprocessing_context="spawn")
        for loader in (DataLoader(cpus), spawning, Threaded(cpus), exact):
            assert {int(batch[0]) for batch in loader} == {len(job)}
        assert spawning.stats().parameters["n_decoders"] >= min(2, len(job))
        """,
        prefix=["env", "OMP_PROC_BIND=true"],
    )
    if out == "True\n":
        pytest.skip("OpenMP did not pin the main thread")


class Tagged(torch.Tensor):
    pass


def only_batch(collate_fn, dataset=range(2), **options):
    [batch] = Ours(dataset, 2, num_workers=1, collate_fn=collate_fn, **options)
    return batch


def test_a_batch_has_the_first_dtype_and_is_no_view():
    batch = only_batch(None, [torch.ones(9000), torch.zeros(9000, dtype=torch.float64)])
    assert batch.dtype == torch.float32 and not batch.requires_grad_().detach_().requires_grad


def test_views_stay_views_of_one_storage_and_an_expanded_tensor_stays_small():
    def collate(rows):
        whole = torch.ones(4, 64, 64)
        return whole[1], whole.as_subclass(Tagged), torch.ones(9, 9).expand(5000, -1, -1)

    part, whole, expanded = only_batch(collate)
    whole.mul_(2)
    assert part.min() == 2 and type(whole) is Tagged and expanded.stride() == (0, 9, 1)


def test_only_the_used_parts_of_a_large_tensor_travel():
    table = torch.arange(2_000_000.0).view(-1, 4)
    parts = [table[7:7], table[5:900], table[800:802, 1:], table[-1].as_subclass(Tagged)]
    parts += [(other := torch.rand(2000, 900))[:, 3], other[9].detach().requires_grad_()]
    batch = only_batch(lambda rows: parts)
    assert_same(batch, parts)
    assert sum(each.untyped_storage().nbytes() for each in batch) < 60_000
    assert batch[2].stride() == (4, 1) and batch[5].requires_grad
    batch[1].zero_()
    assert not batch[2].any()


def test_keys_that_are_parts_of_a_tensor_travel_without_it():
    dataset = Computed(9, lambda key: key.untyped_storage().nbytes())
    keys = torch.arange(9)
    assert list(Ours(dataset, None, sampler=keys.split(3), num_workers=1)) == [24] * 3
    assert next(iter(Ours(dataset, 2, sampler=keys, num_workers=1))).tolist() == [8, 8]


@pytest.mark.slow
def test_cancelled_batches_leave_no_descriptor_in_a_persistent_worker():
    dataset = [torch.zeros(1) for _ in range(8)]
    options = dict(num_workers=1, collate_fn=list, exact=True, persistent_workers=True)
    with Ours(dataset, 2, **options) as loader:
        counts = []
        for _ in range(2):
            for _ in range(10):
                next(iter(loader))
            assert len(list(loader)) == 4
            time.sleep(0.2)
            counts.append(len(os.listdir(f"/proc/{iter(loader)._workers[0].pid}/fd")))
    assert counts[1] < counts[0] + 10


def test_kept_batches_do_not_shorten_the_prefetch(tmp_path):
    dataset = Computed(99, lambda i: (tmp_path / str(i)).touch() or torch.ones(9000))
    batches, kept = iter(Ours(dataset, num_workers=2, exact=True)), []
    for count in range(1, 12):
        kept.append(next(batches))
        wait_until(lambda: len(os.listdir(tmp_path)) == count + 4)  # noqa: B023
    assert [is_shared(each.numpy()) for each in kept] == [True] * 6 + [False] * 5


@pytest.mark.slow
def test_a_fork_keeps_the_batch_that_it_has_inherited():
    run_script("""
        from torch_support import *
        warnings.simplefilter("ignore", DeprecationWarning)
        read, write = os.pipe()
        dataset = torch.arange(64.0)[:, None].repeat(1, 9000)
        for step, rows in enumerate(Ours(dataset, num_workers=1)):
            if step == 1 and not (child := os.fork()):
                os.read(read, 1)
                os._exit(int(not (rows.numpy() == 1).all()))
        os.write(write, b".")
        assert os.waitpid(child, 0)[1] == 0
    """)


class Fields(dict):
    pass


class Boxed:
    def __init__(self):
        self.image, self.sizes = torch.zeros(1), torch.zeros(1)

    def pin_memory(self):
        self.image = self.image.pin_memory()
        return self


def test_device_moves_every_tensor_that_pytorch_would_pin():
    def collate(rows):
        kinds = Fields, collections.UserDict, collections.OrderedDict
        mappings = [kind(image=torch.zeros(1)) for kind in kinds]
        return mappings, collections.UserList([torch.zeros(1)]), Boxed(), "text"

    mappings, sequence, boxed, text = only_batch(collate, device="meta")
    assert all(each["image"].is_meta for each in mappings) and type(mappings[0]) is Fields
    assert sequence[0].is_meta and boxed.image.is_meta and boxed.sizes.is_cpu and text == "text"


UPSIDE_DOWN = vars(v1.functional) | {"hflip": v1.functional.vflip}


def nearest(image, size, *arguments, **options):
    return image.resize(tuple(size), 0)


@pytest.mark.parametrize("in_worker", [False, True])
@pytest.mark.parametrize(
    ("steps", "target", "replacement"),
    [
        (v1, "torchvision.transforms.functional.resize", nearest),
        (v1, "torchvision.transforms._functional_pil.resize", nearest),
        (v1, "torchvision.transforms.functional.hflip", v1.functional.vflip),
        (v1, "torchvision.transforms._functional_tensor.normalize", lambda tensor, **_: -tensor),
        (v2, "torchvision.transforms.v2.functional.pil_to_tensor", lambda _: torch.ones(3, 9, 9)),
        (v1, "torchvision.transforms._functional_pil.hflip", _functional_pil.vflip),
        (v2, "torchvision.transforms.v2.functional.horizontal_flip", v2.functional.vertical_flip),
        (v1, "torchvision.transforms.transforms.F", SimpleNamespace(**UPSIDE_DOWN)),
        (v1, "PIL.Image.open", lambda file: noise(30, 30)),
        (v1, "PIL.Image.Image.transpose", lambda image, method: image),
    ],
)
def test_a_function_that_the_script_has_replaced_is_run(
    folder, monkeypatch, in_worker, steps, target, replacement
):
    tensor = [v1.ToTensor()] if steps is v1 else [v2.PILToTensor(), v2.ToDtype(torch.float32, True)]
    geometry = steps.Resize((9, 9)), steps.RandomHorizontalFlip(1)
    transform = steps.Compose([*geometry, *tensor, steps.Normalize([0.5], [0.5])])
    dataset = data.Subset(datasets.ImageFolder(folder, transform), [0, 1])
    before = dataset[1][0]

    def replace(worker=None):
        monkeypatch.setattr(target, replacement)

    if not in_worker:
        replace()
    images, _ = only_batch(None, dataset, worker_init_fn=replace if in_worker else None)
    replace()
    assert images[1].equal(dataset[1][0]) and not images[1].equal(before)


def test_a_collate_fn_may_stack_inside_vmap():
    def collate(rows):
        return torch.vmap(lambda row: torch.stack([row, -row]))(torch.stack(rows))

    rows = list(torch.rand(4, 3))
    assert_same(list(Ours(rows, 4, num_workers=1, collate_fn=collate)), [collate(rows)])


@pytest.mark.slow
def test_a_dataset_with_a_lambda_still_shares_its_tensors_with_spawned_workers(tmp_path):
    source = """
        import torch
        from shmloader.torch import DataLoader

        class Epochs:
            def __init__(self):
                self.epoch, self.convert = torch.zeros(1).share_memory_(), lambda value: int(value)

            def __len__(self):
                return 1

            def __getitem__(self, index):
                return self.convert(self.epoch)

        if __name__ == "__main__":
            options = {"persistent_workers": True, "multiprocessing_context": "spawn"}
            loader = DataLoader(Epochs(), num_workers=1, **options)
            for _ in range(3):
                print(*map(int, loader))
                loader.dataset.epoch += 1
        """
    assert printed(tmp_path, source, launcher=()) == ["0", "1", "2"]


def test_verify_takes_a_loader_and_runs_its_collate_fn(folder):
    def collate(rows):
        return [v1.ToTensor()(image.resize((9, 9))) for image, _ in rows]

    dataset = datasets.ImageFolder(folder)
    loader = data.DataLoader(dataset, 4, collate_fn=collate)
    for given in (loader, SimpleNamespace(loader=loader), Ours(ImageFolder(folder))):
        assert (result := verify(given, 5)) and result.samples == 5
    assert verify(data.DataLoader(dataset, collate_fn=lambda rows: 1 / 0), 2).errors
    assert not verify(data.DataLoader({"a": 1, "b": 2}, sampler=["b", "a"])).errors
    with pytest.raises(DatasetError, match="a dataset or a loader"):
        verify("data/train")
