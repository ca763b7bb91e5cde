"""Tensors are made in the batch slot, and that never changes a batch or what a dataset keeps."""

import contextvars
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import MEAN, STD, Computed, is_shared, noise
from torch_support import Ours, assert_same, torch

from shmloader.hooks import registry

from torchvision import datasets, transforms as v1  # isort: skip

data = torch.utils.data
pytestmark = pytest.mark.skipif(bool(registry.why_off()), reason="needs the native engine")
STEPS = v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD)])


@pytest.fixture(autouse=True)
def small_tensors_are_placed_too(monkeypatch):
    monkeypatch.setattr("shmloader.torch.batches.placement._LEAST_BYTES", 1)


def image(i, side=24):
    return STEPS(noise(side, side, i))


def marked(i, side=24):
    return mark(image(i, side))


def mark(tensor):
    """Make the tensor's first value say where it is."""
    tensor[0, 0, 0] = (tensor.data_ptr() // 64) % 2**20 if is_shared(tensor.numpy()) else -1
    return tensor


class Together(Computed):
    def __getitems__(self, keys):
        return [self.function(key) for key in keys]


class Stream(data.IterableDataset):
    def __init__(self, size, function):
        self.size, self.function = size, function

    def __iter__(self):
        for i in range(self.size):
            sample = self.function(i)
            yield sample


def rows_in_place(stack):
    """Count the rows that have the offset in a page at which the worker made them."""
    marks = [(int(row[0, 0, 0]), row.data_ptr() // 64) for row in stack]
    return sum(there >= 0 and there % 64 == here % 64 for there, here in marks)


STRUCTURES = {
    "tuple": lambda i: (marked(i), i),
    "dict": lambda i: {"name": str(i), "image": marked(i), "mask": marked(i + 1, 20)},
    "crops": lambda i: ([marked(i, side) for side in (24, 24, 20, 20)], i),
    "shape by batch": lambda i: marked(i, 20 + 4 * (i // 4 % 2)),
    "after a dropped tensor": lambda i: (image(i), marked(i))[1],
}


@pytest.mark.parametrize("kind", [Computed, Together, Stream])
@pytest.mark.parametrize("structure", STRUCTURES)
def test_default_collation_does_not_copy_the_pixels(structure, kind):
    with Ours(kind(14, STRUCTURES[structure]), 4, num_workers=1, persistent_workers=True) as loader:
        counts = [
            {rows_in_place(each) for each in leaves if torch.is_tensor(each) and each.ndim == 4}
            for _ in range(2)
            for leaves in map(torch.utils._pytree.tree_leaves, loader)
        ]
    full = {3 if kind is Stream else 4}  # its generator still holds the batch's last sample
    assert counts == [{0}, full, full, {2}, full, full, full, {2}]


@pytest.mark.parametrize(
    "options",
    [
        dict(batch_size=4, worker_init_fn=abs),
        dict(batch_sampler=[range(4), range(2), range(4)]),
        dict(batch_size=4, exact=True),
    ],
)
def test_nor_with_other_arguments(options):
    loader = Ours(Computed(12, marked), num_workers=1, **options)
    assert [rows_in_place(batch) == len(batch) for batch in loader] == [False, True, True]


def test_nor_for_a_native_image_folder_with_a_worker_init_fn(folder):
    steps = v1.Compose([v1.Resize((24, 24)), STEPS, mark])
    loader = Ours(datasets.ImageFolder(folder, steps), 8, num_workers=1, worker_init_fn=abs)
    assert [rows_in_place(images) for images, _ in loader] == [0, 8, 7]
    assert "decoded natively" in loader.explain()


def test_a_collate_fn_that_calls_default_collate_stacks_into_the_slot():
    def collate(samples):
        stack = data.default_collate(samples).mul_(2)
        return stack, is_shared(stack.numpy())

    batches = list(Ours(Computed(12, image), 4, num_workers=1, collate_fn=collate))
    assert [placed for _, placed in batches] == [False, True, True]
    assert_same(torch.cat([b for b, _ in batches]), torch.stack([image(i) * 2 for i in range(12)]))


class Habits:
    """Each method makes sample i in a way that could spoil a tensor in the slot."""

    def __init__(self):
        self.kept = []

    def plain(self, i):
        return image(i), image(i + 1)

    def keeps(self, i):
        self.kept.append(image(i))
        return self.kept[-1], self.kept[len(self.kept) // 4]

    def keeps_a_view(self, i):
        self.kept.append((tensor := image(i))[:].numpy())
        return tensor, torch.as_tensor(self.kept[0])

    def changes_an_earlier_one(self, i):
        self.kept.append(image(i))
        return self.kept[-1], self.kept[len(self.kept) // 2].add_(1).clone()

    def returns_twice(self, i):
        return (tensor := image(i)), tensor

    def repeats(self, i):
        self.kept = self.kept[-1:] if i % 2 and self.kept else [image(i)]
        return self.kept[0], image(i)

    def swaps(self, i):
        return self.plain(i)[::-1]

    def changes(self, i):
        return image(i).mul_(3), image(i + 1).transpose_(1, 2)

    def slices(self, i):
        return image(i)[:2], image(i + 1)[1:]

    def copies_some(self, i):
        return image(i).flip(2) if i % 3 else image(i), torch.ones(3, 24, 24) * i

    def makes_more(self, i):
        return [image(i + extra) for extra in range(2 + i % 3)][-2:]

    def makes_fewer(self, i):
        return image(i), image(i + 1) if i % 2 else torch.zeros(3, 24, 24)

    def grows(self, i):
        return image(i, 30), image(i, 8)

    def differs(self, i):
        return image(i, 24 + i % 2), image(i)

    def raises(self, i):
        return image(i), image(1 // (i % 4 != 2))

    def uses_a_thread(self, i):
        with ThreadPoolExecutor(2) as pool:
            made = [pool.submit(contextvars.copy_context().run, image, i + n) for n in range(2)]
        return tuple(each.result() for each in made)


HABITS = [name for name in vars(Habits) if not name.startswith("_")]


def outcomes(kind, plan, keys, **options):
    """Return copies of the batches. Like a training loop, it changes them and holds some."""
    habits, seen, held = Habits(), [], []
    dataset = Computed(4 * len(plan), lambda i: getattr(habits, plan[i // 4])(i))
    batches = iter(kind(dataset, batch_sampler=keys, **options))
    for _ in keys:
        try:
            held = [*held[-1:], next(batches)]
        except (ZeroDivisionError, RuntimeError) as error:
            seen.append(type(error))
            continue
        for each in held:
            for stack in each:
                seen.append(stack.clone())
                stack.sub_(7)
    return seen


def check(plan, sizes, **options):
    keys = [range(4 * number, 4 * number + size) for number, size in enumerate(sizes)]
    ours = outcomes(Ours, plan, keys, num_workers=1, prefetch_factor=1, exact=True, **options)
    assert_same(ours, outcomes(data.DataLoader, plan, keys, **options))


@pytest.mark.parametrize("start", [0, 2])
@pytest.mark.parametrize("habit", HABITS)
def test_no_habit_of_a_dataset_changes_a_batch(habit, start):
    check(["plain"] * start + [habit] * 5 + ["plain"] * 2, [4] * (start + 7))


@pytest.mark.slow
@pytest.mark.parametrize("collate_fn", [None, lambda samples: data.default_collate(samples)])
def test_nor_does_any_sequence_of_habits_and_batch_sizes(collate_fn):
    pick = random.Random(0).choices
    for _ in range(10):
        check(pick(HABITS + ["plain"] * 8, k=14), pick([1, 3, 4, 4], k=14), collate_fn=collate_fn)


@pytest.mark.filterwarnings("ignore:In epoch")
def test_the_rows_close_up_around_a_skipped_sample():
    dataset = Computed(16, lambda i: (image(i), 1 // (i not in (5, 11, 12)))[0])
    batches = list(Ours(dataset, 4, num_workers=1, on_error="skip", max_errors=3))
    expected = [image(i) for i in range(16) if i not in (5, 11, 12)]
    assert_same(torch.cat(batches), torch.stack(expected))


def test_a_stream_may_start_to_buffer_its_tensors():
    class Buffering(data.IterableDataset):
        def __iter__(self):
            yield from map(image, range(8))
            yield from reversed([image(i) for i in range(8, 40)])

    ours = [batch.clone() for batch in Ours(Buffering(), 4, num_workers=1)]
    assert_same(ours, list(data.DataLoader(Buffering(), 4)))


def test_a_batch_may_outgrow_its_slot_after_some_rows_were_placed(monkeypatch):
    monkeypatch.setattr("shmloader.pipeline.sizing._SPARSE_SLOT_BYTES", 40_960)
    check(["plain"] * 4, [4] * 4)
