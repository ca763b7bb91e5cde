"""Which files make an ImageTable, and what happens when one of them is damaged or replaced."""

import os
import random
import re
import shutil
import tracemalloc
import uuid

import numpy as np
import pytest
from PIL import Image
from support import PNG, Threaded, encode, labels, shmloader
from table_support import arrow, pa, parquet, pq

from shmloader import DatasetError, ImageTable, OptionError, SequentialLoader

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def rows(numbers):
    images = [encode(Image.new("RGB", (8, 8), (n,) * 3), "BMP") for n in numbers]
    return pa.table({"image": images, "label": list(numbers)})


def write(folder, names):
    for number, name in enumerate(names):
        parquet(rows([number]), folder / f"{name}.parquet")


@pytest.mark.parametrize(
    "splits",
    [
        "training testing",
        "trainval test",
        "trainset holdout",
        "train/0,train/1 evaluation/0",
        "default/train/0000 default/unlabeled/0000",
        "data/train-00000-of-00001 data/train.hard-00000-of-00001",
        "a-00000-of-00002,a-00001-of-00002 a-b-00000-of-00001",
        "train-0,train-1 train-hard-0,train-hard-1",
        "cifar10/train cifar100/train",
        "train2014-0,train2014-1 train2017-0,train2017-1",
        "v1/part-0 v2/part-0",
        "fold_0 fold_1",
        "split=a/part-0 split=b/part-0",
        "use=train/part-0 use=test/part-0",
        "128/train 256/train 512/train 1024/train",
        "train_1 train_10 train_100",
        "20220301.en/train 20231101.en/train",
        "task1/train-00000-of-00001 task2/train-00000-of-00001",
        "9a3f5c0e7b1d4a62/train 3fa85f6457174562/train",
        "a-00000-of-00001 old/a-00000-of-00002,old/a-00001-of-00002",
        "part-00000-9a3f5c0e rejected/part-00000-7b1d4a62",
        "set1-00000-of-00001 set2-00000-of-00001",
    ],
)
def test_a_folder_with_several_series_is_refused_with_a_pattern_for_each(tmp_path, splits):
    series = [each.split(",") for each in splits.split()]
    write(tmp_path, names := [name for each in series for name in each])
    with pytest.raises(DatasetError, match="several splits") as caught:
        ImageTable(tmp_path)
    found = [list(ImageTable(each).targets) for each in re.findall('"(.*?)"', str(caught.value))]
    assert sorted(found) == sorted([names.index(name) for name in each] for each in series)
    with pytest.warns(UserWarning, match="different splits"):
        assert len(ImageTable(f"{tmp_path}/**/*.parquet")) == len(names)


@pytest.mark.parametrize(
    "names",
    [
        "0 1 2",
        "data1 data2",
        "train_7 train_8 train_9",
        "rows_0_1000 rows_1000_2000",
        "train-00000-of-00002-9a3f5c0e7b1d4a62 train-00001-of-00002-feedbeefcafefade",
        "train-1-of-2 train-2-of-2",
        " ".join(f"part-0000{n}-{uuid.UUID(int=7**45 + n)}-c000.snappy" for n in (0, 3)),
        "3fa85f6457174562b3fc2c963f66afa6-0 9c1185a5c5e9fc54612808977ee8f548-0",
        "day=2024-01-05/part-0 day=2024-03-09/part-0",
        "kind=cat/part-0 kind=dog/part-0",
        "2024-01-31 2024-06-15",
        "train-part0/0000 train-part1/0000",
    ],
)
def test_one_series_loads_whole(tmp_path, names):
    write(tmp_path, names.split())
    assert sorted(ImageTable(tmp_path).targets) == list(range(len(names.split())))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("a-00000-of-00003 a-00002-of-00003", "a-00001-of-00003 is missing"),
        ("a-00000-of-00001 a-00000-of-00002 a-00001-of-00002", "different saves"),
        ("a-00000-of-00001-9a3f5c0e a-00000-of-00001-7b1d4a62", "different saves"),
    ],
)
def test_numbered_shards_must_be_what_their_names_say(tmp_path, names, message):
    write(tmp_path, names.split())
    with pytest.raises(DatasetError, match=message):
        ImageTable(tmp_path)
    with pytest.warns(UserWarning, match=message):
        ImageTable(f"{tmp_path}/a-*")


def test_links_and_temporary_folders_repeat_no_row(tmp_path):
    write(tmp_path, ["part-0", "part-1", "_temporary/0/part-0", "_old/part-0", ".cache/part-0"])
    (tmp_path / "here").symlink_to(".")
    (tmp_path / "part-0.metadata.json").touch()
    (tmp_path / "latest.parquet").symlink_to("part-1.parquet")
    assert list(ImageTable(tmp_path).targets) == [0, 1]
    assert list(ImageTable(f"{tmp_path}/*.parquet").targets) == [0, 1]
    (tmp_path / "_delta_log").mkdir()
    (tmp_path / "_delta_log/0.json").touch()
    with pytest.raises(DatasetError, match="Delta Lake"):
        ImageTable(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_the_rows_are_those_that_the_library_reads_or_the_error_says_why(
    tmp_path, monkeypatch, seed
):
    datasets, rng = pytest.importorskip("datasets"), random.Random(seed)
    dataset = pytest.importorskip("pyarrow.dataset")
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)  # or it would leave a thread

    def some_rows():
        return rows(rng.sample(range(200), rng.randint(4, 9)))

    for _ in range(rng.randint(1, 3)):  # each save leaves the shards of the earlier ones
        datasets.Dataset(some_rows()).save_to_disk(tmp_path / "saved", num_shards=rng.randint(1, 3))
    theirs = datasets.load_from_disk(tmp_path / "saved")
    assert list(ImageTable(tmp_path / "saved").targets) == list(theirs["label"])
    os.remove(rng.choice(theirs.cache_files)["filename"])
    with pytest.raises(DatasetError, match=r"missing, though state\.json"):
        ImageTable(tmp_path / "saved")

    for _ in range(2):
        names = rng.sample(["train", "0", "1", "extra.hard"], rng.randint(1, 2))
        splits = datasets.DatasetDict({name: datasets.Dataset(some_rows()) for name in names})
        splits.save_to_disk(tmp_path / "splits")
    if len(names) > 1:
        with pytest.raises(DatasetError, match="several splits"):
            ImageTable(tmp_path / "splits")
    ours = ImageTable(tmp_path / "splits" / (names[0] if len(names) > 1 else ""))
    assert list(ours.targets) == list(splits[names[0]]["label"])
    shutil.rmtree(tmp_path / "splits" / names[0])
    with pytest.raises(DatasetError, match=r"missing, though dataset_dict\.json"):
        ImageTable(tmp_path / "splits")

    table = some_rows()
    table = table.append_column("kind", [rng.choices(["a", "b c", "7"], k=len(table))])
    if seed % 2:
        pq.write_to_dataset(table, tmp_path / "parts", rng.choice([None, ["kind"]]))
    else:
        sizes = {"max_rows_per_file": 2, "max_rows_per_group": 2, "use_threads": False}
        dataset.write_dataset(table, tmp_path / "parts", format="parquet", **sizes)
    theirs, ours = pq.read_table(tmp_path / "parts"), ImageTable(tmp_path / "parts")
    assert [ours.read(n) for n in range(len(ours))] == theirs["image"].to_pylist()


DAMAGE = {
    "cut off": lambda data: data[: len(data) // 2],
    "zero-filled": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
    "zero-filled, as when": lambda data: bytes(len(data)),
    "Git LFS": lambda data: LFS,
}


@pytest.mark.parametrize("writer", [parquet, arrow])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named_and_the_others_can_load(tmp_path, writer, damage):
    first, _ = (writer(rows(range(n, n + 10)), tmp_path / f"{n:02}.arrow") for n in (0, 10))
    first.write_bytes(DAMAGE[damage](first.read_bytes()))
    with pytest.raises(DatasetError, match=rf"00\.arrow.*{damage}"):
        len(ImageTable(tmp_path))
    with pytest.warns(UserWarning, match="1 of the dataset's files are left out"):
        loader = SequentialLoader(dataset := ImageTable(tmp_path), 4, on_error="skip")
        assert labels(loader) == list(range(10, 20))
    assert [(error.index, error.path) for error in loader.errors] == [(-1, str(first))]
    with pytest.raises(DatasetError, match=damage):
        SequentialLoader(dataset.subset([0]))


@pytest.mark.slow
def test_check_goes_on_after_a_damaged_file(tmp_path):
    write(tmp_path, "012")
    (tmp_path / "0.parquet").write_bytes(LFS)
    out = (result := shmloader("check", tmp_path)).stdout
    assert result.returncode == 1 and "git lfs pull" in out and "2 good, 0 bad. 1 damaged" in out


@pytest.mark.parametrize("in_place", [False, True])
def test_a_file_with_the_old_size_and_time_gives_no_new_image_an_old_label(tmp_path, in_place):
    old, new = (
        parquet(rows(numbers), tmp_path / name, compression="none")
        for name, numbers in (("rows.parquet", [1, 2]), ("new", [2, 1]))
    )
    os.utime(old, (1, 1))
    len(dataset := ImageTable(old))
    old.chmod(0o600)  # that changes no row
    assert dataset[0][0][0, 0, 0] == dataset[0][1] == 1
    old.write_bytes(new.read_bytes()) if in_place else new.replace(old)
    os.utime(old, (1, 1))
    with pytest.raises(DatasetError, match="has changed"):
        dataset[0]


def labelled(**columns):
    return pa.table({"image": [PNG] * len(next(iter(columns.values()))), **columns})


@pytest.mark.parametrize("values", [[False, None, True], [-1, None, 3], ["a", None, "b"]])
def test_a_null_label_is_none_and_no_class(values):
    dataset = ImageTable(labelled(label=values))
    assert list(dataset.targets) == list(dataset._class_labels()) == values


def test_blank_labels_draw_a_warning():
    with pytest.warns(UserWarning, match="In 2 of 4 rows, column 'label' is blank"):
        ImageTable(labelled(label=["cat", " ", None, ""]))


def test_a_label_with_two_axes_keeps_its_shape(tmp_path):
    points = np.arange(12).reshape(2, 3, 2)
    for column in (pa.FixedShapeTensorArray.from_numpy_ndarray(points), points.tolist()):
        for table in (labelled(label=column), parquet(labelled(label=column), tmp_path / "0.pq")):
            assert np.array_equal(ImageTable(table)[1][1], points[1])


def test_listing_labels_takes_memory_in_proportion():
    values = np.zeros(2000 * 1000, np.int8)
    is_null = pa.array(np.arange(2000) == 5)
    table = labelled(label=pa.FixedSizeListArray.from_arrays(values, 1000, mask=is_null))
    ImageTable(table[:2])  # it imports modules
    tracemalloc.start()
    ImageTable(table)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * values.nbytes


def test_a_tuple_of_columns_gives_a_tuple_of_labels(tmp_path):
    table = labelled(kind=[0, 1, 0], name=["a", "b", None], box=[[1.0, 2.0]] * 3)
    for given in (table, parquet(table, tmp_path / "0.pq", compression="none")):
        dataset = ImageTable(given, label=("kind", "name", "box"))
        assert dataset.targets[2][:2] == (0, None)
        with pytest.raises(DatasetError, match="label is null"):
            dataset[2]
        [(_, (kinds, names, boxes))] = Threaded(dataset.subset([0, 1]), 2)
        assert (kinds.tolist(), names, boxes.shape) == ([0, 1], ["a", "b"], (2, 2))
    for wrong in ((), ("kind", "kind"), ("kind", "image"), ("kind", 3)):
        with pytest.raises(OptionError):
            ImageTable(table, label=wrong)
