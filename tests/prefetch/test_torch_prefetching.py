"""Unedited scripts on slow storage."""

import os
import random
import tempfile
import time
from pathlib import Path

import pytest
import torch
from dataset_shapes import SHAPES, Made, a_list, whole
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from slow_storage import FILES, JPEG, slow
from support import run_script
from torch.utils import data
from torch_support import needs, passes_in_a_fork
from torchvision import datasets, io, transforms

import shmloader.torch
from shmloader.prefetch.planner import Planner
from shmloader.prefetch.rules import learn
from shmloader.storage.opens import Opened
from shmloader.torch.coverage import keys_used


@pytest.fixture(autouse=True)
def uninstalled():
    yield
    shmloader.torch.uninstall()


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __getitem__(self, i):
        return self.inner[i]


def test_rules_see_through_subsets_concatenations_and_wrappers(tmp_path):
    def part(n):
        root, items = f"{tmp_path}/scene{n}", whole("", 30)
        return Made(30, lambda d, i: d.root + d.items[i], root=root, items=items)

    parts = list(map(part, range(5)))
    chosen = torch.randperm(150, generator=torch.Generator().manual_seed(0))[:99]
    dataset = Wrapper(data.Subset(data.Subset(data.ConcatDataset(parts), chosen), range(9, 99)))
    expected = [parts[n // 30].files(n % 30) for n in chosen[9:].tolist()]
    rule = learn(dataset, [Opened(key, expected[key]) for key in range(4)])
    assert [tuple(rule(key)) for key in range(90)] == expected


def torchvisions(root):
    return datasets.ImageFolder(root)


def timms(root):
    return pytest.importorskip("timm.data").create_dataset("", str(root))


def hugging_faces(root):
    module = pytest.importorskip("datasets")
    rows = module.Dataset.from_dict({"image": sorted(map(str, root.glob("*/*")))})
    return rows.cast_column("image", module.Image())


@pytest.mark.parametrize("make", [torchvisions, timms, hugging_faces])
def test_the_libraries_own_datasets_are_learnt(folder, make):
    paths, dataset = sorted(map(str, folder.glob("*/*"))), make(folder)
    if make is hugging_faces:
        dataset, paths = dataset.select([*range(1, 23), 0]), [*paths[1:], paths[0]]
    rule = learn(dataset, [Opened(key, (paths[key],)) for key in (3, 9, 20, 4)])
    assert [rule(key) for key in range(23)] == [[path] for path in paths]


class Opening:
    def __init__(self, root, opener):
        self.root, self.opener = root, opener
        self.names = sorted(os.path.relpath(path, root) for path in root.glob("*/*"))

    def __len__(self):
        return len(self.names)

    def __getitem__(self, i):
        return OPENERS[self.opener](os.path.join(self.root, self.names[i])), i, random.random()


OPENERS = {
    "Pillow": lambda path: transforms.functional.to_tensor(Image.open(path)),
    "OpenCV": lambda path: pytest.importorskip("cv2").imread(path),
    "torchvision": lambda path: io.read_file(path).sum(),
    "open": lambda path: len(Path(path).read_bytes()),
}


def batches(loader):
    torch.manual_seed(0), random.seed(0)
    return [[each.tolist() for each in batch] for batch in loader]


@pytest.mark.parametrize(("opener", "workers"), [*((name, 2) for name in OPENERS), ("open", 0)])
@pytest.mark.filterwarnings("ignore:The image decoding and encoding")
@pytest.mark.slow
def test_a_cold_network_is_read_ahead(tmp_path_factory, opener, workers):
    needs("cv2" if opener == "OpenCV" else "torch")

    def check():
        dataset = data.Subset(Opening(mount.path, opener), range(0, FILES, 2))
        loader = shmloader.torch.DataLoader(dataset, 16, True, num_workers=workers, exact=True)
        cold, stats = batches(loader), loader.stats()
        assert stats.paths_learnt and "whose paths were learnt" in str(stats)
        assert stats.bytes_read + stats.swept_bytes > FILES // 4 * len(JPEG) or not workers
        assert cold == batches(data.DataLoader(dataset, 16, True, num_workers=workers))

    with slow("network", tmp_path_factory) as mount:
        passes_in_a_fork(check)
    assert mount.bytes_served < 1.1 * FILES // 2 * len(JPEG)


@pytest.mark.parametrize("options", ["num_workers=1, multiprocessing_context='spawn'", ""])
@pytest.mark.slow
def test_a_script_sweeps_a_disk_and_its_report_says_so(tmp_path_factory, options):
    with slow("disk", tmp_path_factory) as mount:
        out = run_script(
            f"""
            import shmloader.torch, torch, torchvision
            sys.stderr = open(os.devnull, "w")
            shmloader.torch.install(report=True)
            steps = torchvision.transforms.ToTensor()
            dataset = torchvision.datasets.ImageFolder(sys.argv[1], steps)
            loader = torch.utils.data.DataLoader(dataset, 16, True, {options})
            assert sum(len(labels) for _, labels in loader) == {FILES}
            print(shmloader.torch.report())
            """,
            mount.path,
        )
    assert "whose paths were learnt" in out and "the disk was swept" in out


@pytest.mark.slow
def test_paths_that_cannot_be_learnt_get_advice(tmp_path_factory):
    with slow("network", tmp_path_factory) as mount:
        paths = iter(sorted(mount.path.glob("*/*")))
        dataset = Made(32, lambda d, i: next(paths))
        list(loader := shmloader.torch.DataLoader(dataset, 4, True, num_workers=1))
    stats = loader.stats()
    assert stats.paths_learnt is False and not stats.bytes_read
    assert stats.bottleneck == "storage" and "path_of=lambda i:" in stats.advice


def test_large_files_of_which_samples_read_a_part_are_not_prefetched(tmp_path, monkeypatch):
    class Headers(Made):
        def __getitem__(self, i):
            time.sleep(0.006)
            with open(self.items[i], "rb") as file:
                return len(file.read(self.wanted))

    def bytes_prefetched(wanted):
        dataset = Headers(30, None, items=items, wanted=wanted)
        list(loader := shmloader.torch.DataLoader(dataset, 2, num_workers=1))
        return loader.stats().bytes_read

    monkeypatch.setattr(Planner, "_helps", lambda self, keys: True)
    for path in (items := [tmp_path / f"volume{number}" for number in range(30)]):
        path.touch(), os.truncate(path, 3 << 20)
    assert not bytes_prefetched(100) and bytes_prefetched(-1)


def test_warm_files_are_not_watched_or_prefetched(folder):
    loader = shmloader.torch.DataLoader(Opening(folder, "open"), 4, num_workers=1, exact=True)
    list(loader)
    stats = loader.stats()
    assert (stats.paths_learnt, stats.bytes_read, stats.readers.workers) == (None, 0, 0)


def test_a_dataset_that_waits_for_something_else_is_not_prefetched(tmp_path, monkeypatch):
    monkeypatch.setattr("shmloader.prefetch.planner._COLD", 0.5)  # a busy machine pauses any read
    dataset = a_list(tmp_path, 60).write()
    dataset.delay = 0.004
    list(loader := shmloader.torch.DataLoader(dataset, 4, num_workers=1))
    assert not loader.stats().bytes_read and loader.stats().bottleneck != "storage"


class Drawing:
    """Its draws come between those of the loop, so the batches show when it is read."""

    def __iter__(self):
        return (random.randrange(40) for _ in range(56))


def _spoil(dataset, way):
    """Change the training process's copy. Forked workers keep what they have."""
    for name in vars(dataset).keys() - {"count", "delay"}:
        value = getattr(dataset, name)
        setattr(dataset, name, way(value))


SPOILERS = [
    lambda value: value,
    lambda value: None,
    lambda value: value[::-1] if isinstance(value, list) else value,
    lambda value: ["/dev/zero", "/", "", "\ud800", "x" * 4000, 5, b"\xff"],
]


@settings(max_examples=10)
@given(st.sampled_from(SHAPES), st.sampled_from(SPOILERS), st.integers(0, 8), st.booleans())
@pytest.mark.slow
def test_a_wrong_or_outdated_rule_changes_no_batch_and_raises_nothing(shape, way, step, is_subset):
    shape(Path(), 4)  # it may skip the test, which a fork cannot do

    def run(root):
        dataset = shape(root, 40).write()
        dataset.delay, seen = 0.004, []
        given = data.Subset(dataset, range(40)[::-1]) if is_subset else dataset
        random.seed(0), torch.manual_seed(0)
        for number, batch in enumerate(data.DataLoader(given, 4, sampler=Drawing(), num_workers=2)):
            if number == step:
                _spoil(dataset, way)
            seen.append(([each.tolist() for each in batch], random.random()))
        return seen

    def check():
        asked = []
        Planner._helps = lambda self, keys: not asked.append(keys)
        expected = run(Path(root))
        shmloader.torch.install()
        assert run(Path(root)) == expected and asked

    with tempfile.TemporaryDirectory() as root:
        passes_in_a_fork(check)


class Buckets:
    def __init__(self, groups):
        self.groups, self.size = groups, 10

    def __len__(self):
        return sum(len(group) // self.size for group in self.groups)


class Redrawing(Buckets):
    def __len__(self):
        return random.randrange(9, 11)


class Counting:
    def __iter__(self):
        return iter([random.random()] * 10)

    def __len__(self):
        return sum(1 for _ in self)


class Wrapping:
    def __init__(self, sampler):
        self.sampler = sampler

    def __len__(self):
        return len(self.sampler)


def test_a_sweep_covers_the_keys_that_the_sampler_uses():
    def used(sampler, batch_size=10):
        keys = keys_used(sampler, range(100), batch_size)
        return keys and list(keys)

    def batched(sampler):
        return used(data.BatchSampler(sampler, 10, False))

    everything = list(range(100))
    assert batched(data.RandomSampler(range(100))) == everything
    assert batched(data.DistributedSampler(range(100), 8, 3)) == everything
    assert batched(data.SubsetRandomSampler([7, 3])) == used([[7], [3]]) == [7, 3]
    assert batched(data.WeightedRandomSampler([0, 1, 0, 2], 100)) == [1, 3]
    assert batched(data.RandomSampler(range(100), num_samples=10)) is None
    assert used(Buckets([range(40), range(60)])) == everything
    state = random.getstate()
    assert used(Buckets([range(20)])) is used(Redrawing([])) is used(iter([])) is None
    assert used(Counting()) is used(Wrapping(Redrawing([]))) is None
    assert used(type("Own", (data.BatchSampler,), {})(Redrawing([]), 1, False)) is None
    assert used(Wrapping(Buckets([range(100)]))) == everything
    assert random.getstate() == state
