"""A subset gives its parent's samples, in every way that a dataset can be loaded."""

import copy
import inspect
import pickle
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import PNG, Threaded, augment, epochs, frozen, labels, tar_with, zip_of

from shmloader import (
    DataLoader,
    DatasetError,
    ImageFolder,
    ImageList,
    ImageShards,
    ImageTable,
    OptionError,
    SampleError,
    SequentialLoader,
)
from shmloader import transforms as T
from shmloader.datasets.source import ImageSource, source_for
from shmloader.datasets.subsets import Selection

pytestmark = pytest.mark.filterwarnings("ignore:The row groups of", "ignore:The images are stored")

CHOSEN = [20, 3, 3, -1, 9, 10, 11, 0, 15]
FIXED = T.Resize((8, 8))


class OwnRead(ImageFolder):
    def read(self, index):
        return super().read(len(self) - 1 - index)


class AsyncRead(ImageFolder):
    async def read(self, index):
        return super().read(len(self) - 1 - index)


class OwnDecode(ImageFolder):
    ages = range(100, 123)

    def decode(self, index, data):
        return super().decode(index, data)[0], self.ages[index]


class OwnItems(ImageFolder):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.ages = list(range(100, 123))

    def __getitem__(self, index):
        return super().__getitem__(index)[0], self.ages[index]


class Doubled(ImageFolder):
    def __len__(self):
        return 2 * super().__len__()

    def __getitem__(self, index):
        return super().__getitem__(index // 2)[0], index


def shards(folder, tmp_path, transform, **options):
    images = ImageFolder(folder)
    members = [
        (f"{n}.{extension}", data)
        for n in range(len(images))
        for extension, data in [("cls", b"%d" % n), ("jpg", images.read(n)), ("txt", b"x" * n)]
    ]
    return ImageShards(tar_with(tmp_path / "a.tar", members), transform, **options)


def table(folder, tmp_path, transform):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    images = ImageFolder(folder)
    rows = pa.table({"image": [images.read(n) for n in range(23)], "label": range(23)})
    parquet.write_table(rows, tmp_path / "a.parquet", row_group_size=5)
    return ImageTable(tmp_path / "a.parquet", transform)


def archive(folder, tmp_path, transform):
    return ImageFolder(zip_of(folder, tmp_path / "a.zip"), transform)


def in_folder(kind):
    return lambda folder, _, transform: kind(folder, transform)


OURS = {
    "folder": in_folder(ImageFolder),
    "list": lambda folder, _, t: ImageList(sorted(folder.glob("*/*")), range(23), t),
    "zip": archive,
    "shards": shards,
    "table": table,
}
SUBCLASSES = [OwnRead, AsyncRead, OwnDecode, OwnItems, Doubled]
KINDS = OURS | {kind.__name__: in_folder(kind) for kind in SUBCLASSES}


def rows(loader):
    with loader:
        return [
            (image.tobytes(), int(label)) for b in loader for image, label in zip(*b, strict=True)
        ]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shuffle", [False, "blocks"])
def test_a_loader_gives_the_parents_samples_with_the_subsets_transform(
    folder, tmp_path, kind, shuffle
):
    dataset = KINDS[kind](folder, tmp_path, T.Resize((5, 5)))
    part = dataset.subset(CHOSEN, FIXED)
    dataset.transform = FIXED
    every = rows(SequentialLoader(dataset, 4))
    dataset.transform = None
    order = sorted if shuffle else list
    expected = order(every[index] for index in CHOSEN)
    with Threaded(part, 4, shuffle, cache="10MB") as loader:
        assert order(rows(loader)) == expected
    assert order(rows(SequentialLoader(pickle.loads(pickle.dumps(part)), 4, shuffle))) == expected


@pytest.mark.parametrize("kind", [*OURS, "OwnDecode"])
@pytest.mark.slow
def test_spawned_workers_and_their_cache_give_the_sequential_batches(folder, tmp_path, kind):
    part = KINDS[kind](folder, tmp_path, augment()).subset(CHOSEN)
    loader = DataLoader(part, 4, True, cache="10MB", multiprocessing_context="spawn", n_decoders=1)
    assert epochs(loader, 2) == epochs(SequentialLoader(part, 4, True), 2)
    assert loader.stats().cache_hits == len(CHOSEN)


@pytest.mark.parametrize("kind", KINDS)
def test_a_subset_is_loaded_in_the_same_way_as_its_parent(folder, tmp_path, kind):
    def way(dataset):
        s = source_for(dataset)
        return type(s), s.engine, s.traits, s.storage, s.mean_bytes, type(s.reader)

    dataset = KINDS[kind](folder, tmp_path, augment())
    assert way(dataset.subset(CHOSEN)) == way(dataset)
    assert kind not in OURS or isinstance(source_for(dataset[:5]), ImageSource)


def test_every_method_that_takes_an_index_is_overridden():
    for name, method in inspect.getmembers(ImageList, inspect.isfunction):
        if "index" in inspect.signature(method).parameters:
            assert name in vars(Selection)


@pytest.mark.parametrize("kind", OURS)
def test_a_subsets_table_answers_for_the_selected_rows(folder, tmp_path, kind):
    def answers(files, indices):
        each = [(files.paths[i], files.identity(i), files.location(i)) for i in indices]
        data = [bytes(files.read(i, 1 << 30)) for i in indices]
        together = list(files.read_together(indices, 1 << 30))
        return each, data, together, files.sizes(indices), files.neighbours(indices)

    dataset = KINDS[kind](folder, tmp_path, None)
    time.sleep(0.03)  # a file has no version until the clock has moved on
    part = dataset.subset(CHOSEN)
    assert answers(part._files, [4, 5, 6, 0]) == answers(dataset._files, [9, 10, 11, 20])


@pytest.fixture(scope="module")
def numbered(folder):
    return ImageList(sorted(folder.glob("*/*")), range(23), FIXED)


@given(st.data())
def test_subsets_of_subsets_choose_as_numpy_does(numbered, data):
    part, expected = numbered, np.arange(23)
    for _ in range(data.draw(st.integers(1, 4))):
        size = len(expected)
        masks = st.lists(st.booleans(), min_size=size, max_size=size)
        lists = st.lists(st.integers(-size, size - 1)) if size else st.just([])
        indices = data.draw(masks | lists | st.slices(size))
        part = part[indices] if isinstance(indices, slice) else part.subset(indices)
        expected = expected[indices]
    assert part.targets == part.indices.tolist() == part._labels.tolist() == expected.tolist()
    assert part.samples == [numbered.samples[index] for index in expected]
    assert labels(SequentialLoader(part[:5], 2)) == expected[:5].tolist()
    assert [frozen(sample) for sample in part[-2:]] == [frozen(numbered[i]) for i in expected[-2:]]


@pytest.mark.parametrize(
    "indices",
    [(1, 3), range(1, 5, 2), range(-22, -19, 2), np.array([1, 3], np.uint8), iter([1, 3])],
)
def test_indices_come_in_many_forms(numbered, indices):
    assert numbered.subset(indices).targets == [1, 3]


def test_the_indices_cannot_change_later(numbered):
    part = numbered.subset(indices := np.array([1, 3]))
    indices[0] = 2
    with pytest.raises(ValueError, match="read-only"):
        part.indices[0] = 2
    assert part.targets == [1, 3]


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([23], "Index 23 is out of range for a dataset of 23"),
        ([0, -24], "Index -24"),
        (np.array([2**64 - 1], np.uint64), "out of range"),
        ([True, False], "each of the 23 samples, but it has 2"),
        ([1.0], "whole numbers"),
        (["cat/0.jpg"], "whole numbers"),
        ([1, None], "whole numbers"),
        ([[1], [2, 3]], "flat list"),
        (np.where([True]), "one axis"),
        ({1, 2}, "sorted"),
        (5, r"range\(n\)"),
        (0.5, "split"),
        ("12", "must be a list"),
        (slice(0.5), "Cannot take"),
        (slice(0, 5, 0), "Cannot take"),
    ],
)
def test_bad_indices_get_a_clear_error(numbered, indices, message):
    with pytest.raises(OptionError, match=message):
        numbered.subset(indices)


def test_a_list_of_samples_gets_an_error_that_names_subset(numbered):
    with pytest.raises(OptionError, match=r"dataset\.subset"):
        ImageList(numbered.samples)


def test_each_subset_has_its_own_transform(folder):
    dataset = ImageFolder(folder, FIXED)
    first, second = dataset.split([0.5, 0.5])
    inner, twin = first[:2], copy.copy(first)
    first.transform = T.Resize((4, 4))
    assert [d[0][0].shape[0] for d in (dataset, first, second, inner, twin)] == [8, 4, 8, 8, 8]
    assert first[:1][0][0].shape[0] == 4 and dataset.subset([0], None)[0][0].shape[0] == 90
    assert (first.classes, first.class_to_idx) == (dataset.classes, dataset.class_to_idx)
    with pytest.raises(OptionError, match="wrap several in Compose"):
        dataset.subset([0], [FIXED])


def test_a_subclass_keeps_its_own_values_for_each_sample_to_itself(folder):
    part = OwnItems(folder, FIXED).subset([7, 2])[1:]
    assert part[0][1] == 102 and not hasattr(part, "ages")
    assert Doubled(folder).subset([45])[0][1] == 45


def test_labels_that_stay_in_their_shard_are_read_for_the_right_sample(folder, tmp_path):
    part = shards(folder, tmp_path, FIXED, label=("txt", "cls")).subset([3, 1])
    assert part.targets == [("xxx", 3), ("x", 1)] == [label for _, label in part]
    [(_, (texts, numbers))] = SequentialLoader(part, 2)
    assert (list(texts), numbers.tolist()) == (["xxx", "x"], [3, 1])


def test_an_error_has_the_subsets_index_and_the_files_path(folder):
    dataset = ImageList([*folder.glob("*/*"), folder / "missing.jpg"], transform=FIXED)
    with pytest.raises(SampleError) as raised:
        list(SequentialLoader(dataset.subset([0, -1])))
    assert (raised.value.index, raised.value.path) == (1, str(folder / "missing.jpg"))


@pytest.mark.parametrize("kind", OURS)
def test_a_cache_dir_shares_its_records_with_the_parent(folder, tmp_path, kind):
    dataset = KINDS[kind](folder, tmp_path, augment())
    time.sleep(0.03)  # a file has no version until the clock has moved on
    part = dataset.subset(CHOSEN)
    epochs(Threaded(dataset, 4, cache_dir=tmp_path / "cache"))
    loader = Threaded(part, 4, True, cache_dir=tmp_path / "cache")
    assert epochs(loader) == epochs(SequentialLoader(part, 4, True))
    assert loader.stats().cache_hits == len(CHOSEN)


def test_a_table_learns_the_cache_and_the_true_order_of_reading(folder, tmp_path):
    def is_sequential(part):
        source = source_for(part)
        source.expect_order(is_sequential=True)
        return source.direct_files._is_sequential

    dataset = table(folder, tmp_path, FIXED)
    assert is_sequential(dataset[::2]) and not is_sequential(dataset.subset(CHOSEN))
    Threaded(dataset[:5], cache_dir=tmp_path / "cache")
    assert dataset._files.row_groups.cache is not None


def test_blocks_are_read_in_the_order_of_the_archive(folder, tmp_path):
    files = archive(folder, tmp_path, None).subset(CHOSEN)._files
    locations = list(map(files.location, files.stored_order()))
    assert locations == sorted(locations)


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_ranks_share_a_subset_and_resume_it(folder, tmp_path, shuffle):
    dataset, seen = shards(folder, tmp_path, FIXED), []
    for rank in range(2):
        first, second = (
            SequentialLoader(dataset[3:19], 3, shuffle, rank=rank, world_size=2) for _ in range(2)
        )
        with first:
            seen += labels([next(iter(first))])
            second.load_state_dict(first.state_dict())
        seen += labels(second)
    assert sorted(seen) == list(range(3, 19))


@pytest.mark.parametrize("kind", [ImageFolder, Doubled])
@pytest.mark.filterwarnings("ignore:.* is the only class")
def test_a_state_of_another_subset_is_refused_even_if_the_names_are_equal(tmp_path, kind):
    for name in "abc":
        (tmp_path / "cat" / name).mkdir(parents=True)
        (tmp_path / "cat" / name / "0.png").write_bytes(PNG)
    dataset = kind(tmp_path)
    state = SequentialLoader(dataset.subset([0, 1])).state_dict()
    SequentialLoader(dataset.subset([1, 0]).subset([1, 0])).load_state_dict(state)
    (tmp_path / "cat/0.png").write_bytes(PNG)
    for other in [
        dataset,
        dataset.subset([0, 2]),
        dataset.subset([1, 0]),
        kind(tmp_path).subset([0, 1]),
    ]:
        with pytest.raises(DatasetError, match="another dataset"):
            SequentialLoader(other).load_state_dict(state)


@pytest.mark.slow
def test_large_arrays_of_indices_reach_spawned_workers(numbered):
    part = numbered.subset(np.arange(200_000)[::-1] % 23)
    with DataLoader(part, 4, n_decoders=1) as loader:
        assert labels([next(iter(loader))]) == part.targets[:4]
