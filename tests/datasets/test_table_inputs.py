"""The columns, files and objects that ImageTable accepts, and those that it refuses."""

import itertools
import os
import sys
import warnings

import numpy as np
import pytest
import table_support
from support import Threaded, augment, epochs, labels, run_script
from table_support import WRITERS, arrow, contents, pa, parquet, with_classes

from shmloader import (
    DataLoader,
    DatasetError,
    ImageTable,
    OptionError,
    SequentialLoader,
)
from shmloader.datasets.tables import IN_COPY, IN_FILE

images, table = table_support.images, table_support.table
pytestmark = pytest.mark.filterwarnings("ignore:The row groups of")


@pytest.mark.parametrize("kind", WRITERS)
def test_rows_may_have_bytes_a_path_or_nothing(images, tmp_path, kind):
    paths = [path for path, _ in images.samples]
    rows = [{"bytes": images.read(0), "path": "gone.jpg"}, {"bytes": None, "path": paths[1]}, None]
    rows += [{"bytes": None, "path": None}, {"bytes": images.read(4), "path": None}]
    rows += [{"bytes": None, "path": paths[5]}, {"bytes": None, "path": paths[6]}]
    written = pa.table({"image": rows, "label": [0, 1, 2, 3, 4, 5, None]})
    dataset = ImageTable(WRITERS[kind](written, tmp_path / "t"), augment())
    assert [dataset.read(n) for n in (0, 1, 4, 5)] == [images.read(n) for n in (0, 1, 4, 5)]
    with Threaded(dataset, 7, on_error="skip", max_errors=3) as loader, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert labels(loader) == [0, 1, 4, 5]
        messages = [str(error) for error in loader.errors]
    assert ["image is null" in message for message in messages] == [True, True, False]
    assert "label is null" in messages[2] and ("row 2" in messages[0] or "t#2" in messages[0])


@pytest.mark.parametrize("start", ["data", "."])
def test_relative_paths_start_at_the_table_or_else_here(images, tmp_path, monkeypatch, start):
    monkeypatch.chdir(tmp_path)
    parquet(pa.table({"image": ["a.jpg"], "label": [3]}), tmp_path / "data/t.parquet")
    (tmp_path / start / "a.jpg").write_bytes(images.read(0))
    dataset = ImageTable("data/t.parquet")
    monkeypatch.chdir("/")
    assert contents(dataset) == [(images.read(0), 3)]


@pytest.mark.parametrize(
    "column",
    [
        pa.array(["cat", "dog"]),
        pa.array(["cat", "dog"]).dictionary_encode(),
        pa.array([1, -1], pa.int8()),
        pa.array([0.5, 1.5], pa.float32()),
        pa.array([True, False]),
        pa.array([[1, 0], [0, 1]]),
        pa.array([[1.0], [2.0]], pa.list_(pa.float32(), 1)),
    ],
    ids=lambda column: str(column.type),
)
@pytest.mark.parametrize("kind", ["snappy", "stream", "memory"])
def test_labels_keep_their_values(table, tmp_path, column, kind):
    written = table[:2].set_column(0, "label", column)
    [(_, found)] = SequentialLoader(
        ImageTable(WRITERS[kind](written, tmp_path / "t"), augment()), 2
    )
    assert np.asarray(found).tolist() == column.to_pylist()


@pytest.mark.parametrize(
    ("column", "message"),
    [([[1], [1, 2]], "one length"), ([{"a": 1}] * 2, "label=None"), ([None] * 2, "every row")],
)
def test_labels_that_cannot_be_batched_are_refused(table, column, message):
    written = table[:2].set_column(0, "label", pa.array(column))
    with pytest.raises(DatasetError, match=message):
        ImageTable(written)
    assert ImageTable(written, label=None).targets == [0, 0]


def test_an_unknown_class_is_reported(table):
    written = with_classes(table[:2].set_column(0, "label", pa.array([1, -1])), ["a", "b"])
    with pytest.warns(UserWarning, match="1 of 2 rows have the label -1"):
        dataset = ImageTable(written)
    assert (dataset.targets, dataset.class_to_idx) == ([1, -1], {"a": 0, "b": 1})


@pytest.mark.parametrize("kind", ["snappy", "stream", "memory"])
def test_the_constructor_names_the_columns(table, tmp_path, kind):
    written = WRITERS[kind](table, tmp_path / "t")
    with pytest.raises(DatasetError, match=r"no column 'img'. Its columns are 'label', 'image'"):
        ImageTable(written, image="img")
    with pytest.raises(DatasetError, match="label=None"):
        ImageTable(written, label="cls")
    with pytest.raises(DatasetError, match="has the type int64"):
        ImageTable(written, image="label", label=None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"PAR1 and then it ends", "download it again"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "t.parquet").write_bytes(content)
    with pytest.raises(DatasetError, match=f"t.parquet.*{message}"):
        ImageTable(tmp_path / "t.parquet")


@pytest.mark.parametrize("given", [None, 3, [], [b"a", 3], {"train": 1}])
def test_what_is_no_table_is_refused(given):
    with pytest.raises(OptionError):
        ImageTable(given)


def test_shards_may_differ_in_all_but_meaning(images, table, tmp_path):
    data = table["image"].combine_chunks().field("bytes")
    narrow = pa.table({"image": data.cast(pa.large_binary()), "label": table["label"].cast("int8")})
    parquet(table[:0], tmp_path / "0.parquet")
    parquet(narrow[:9], tmp_path / "1.parquet")
    arrow(table[9:15], tmp_path / "2.arrow")
    parquet(table[15:], tmp_path / "sub/3.parquet")
    (tmp_path / "README.md").touch()
    names = [tmp_path / "[01].parquet", tmp_path / "2.arrow", tmp_path / "sub"]
    assert contents(ImageTable(tmp_path)) == contents(ImageTable(names)) == contents(images)
    with pytest.raises(DatasetError, match="no rows"):
        len(ImageTable(tmp_path / "0.parquet"))


def test_shards_whose_labels_differ_in_meaning_are_refused(table, tmp_path):
    parquet(table, tmp_path / "0.parquet")
    for other, message in [
        (with_classes(table, ["a"]), "other class names"),
        (table.set_column(0, "label", table["label"].cast("string")), "the type"),
        (table.drop_columns("label"), "no column"),
    ]:
        parquet(other, tmp_path / "1.parquet")
        with pytest.raises(DatasetError, match=f"1.parquet has {message}"):
            len(ImageTable(tmp_path))


@pytest.mark.parametrize(
    "name", ["data/{}-00000-of-00001.parquet", "default/{}/0000.parquet", "cats_{}.parquet"]
)
def test_a_folder_that_mixes_splits_is_refused_with_a_pattern_that_works(table, tmp_path, name):
    parquet(table[:3], tmp_path / name.format("train"))
    parquet(table[:2], tmp_path / name.format("test"))
    with pytest.raises(DatasetError, match=r"several splits.*train.*test") as caught:
        ImageTable(tmp_path)
    assert len(ImageTable(str(caught.value).split('"')[1])) == 3


def test_a_compressed_arrow_file_is_copied_with_a_message(images, table, tmp_path):
    path = arrow(table, tmp_path / "t.feather", pa.ipc.new_file, compression="lz4")
    with pytest.warns(UserWarning, match="temporary file"):
        assert contents(ImageTable(path)) == contents(images)


def test_slices_and_other_arrow_types_work(images, table):
    assert contents(ImageTable(table[7:12])) == contents(images)[7:12]
    data = table["image"].combine_chunks().field("bytes")
    for column in (data.dictionary_encode(), pa.array(data.to_pylist(), pa.binary_view())):
        batch = pa.record_batch({"image": column, "label": table["label"].combine_chunks()})
        assert contents(ImageTable(batch)) == contents(images)


def test_a_data_frame_may_hold_bytes_or_paths(images, table, folder):
    frame = pytest.importorskip("pandas").DataFrame(table.to_pydict())[::-1]
    frame["other"] = object()
    assert contents(ImageTable(frame)) == contents(images)[::-1]
    frame["image"] = sorted(folder.glob("*/*"))[::-1]
    assert contents(ImageTable(frame)) == contents(images)[::-1]
    with pytest.raises(DatasetError, match="bytes or paths"):
        ImageTable(frame, image="other")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*is an Arrow file")
def test_files_may_be_at_urls(images, table, tmp_path):
    sys.path.insert(0, os.path.join(os.path.dirname(__file__), "../storage"))
    from test_urls import http_server

    del sys.path[0]
    parquet(table[:9], tmp_path / "train/0.parquet")
    WRITERS["plain"](table[9:18], tmp_path / "train/1.parquet")
    arrow(table[18:], tmp_path / "train/2.arrow")
    with http_server(tmp_path) as (url, _):
        for name, shuffle in itertools.product(["train", "train/*"], [False, True]):
            dataset = ImageTable(f"{url}/{name}", augment())
            expected = epochs(SequentialLoader(images, 4, shuffle))
            assert epochs(DataLoader(dataset, 4, shuffle)) == expected
        with pytest.raises(DatasetError, match="404"):
            ImageTable(f"{url}/missing.parquet")


@pytest.mark.slow
def test_what_the_datasets_library_makes_is_read_in_place(folder, tmp_path):
    pytest.importorskip("datasets.arrow_dataset")
    source = f"""
        os.environ.update(HF_HOME=sys.argv[2], HF_HUB_OFFLINE="1")
        import datasets, pytest
        from shmloader import ImageTable, OptionError, DatasetError
        datasets.disable_progress_bars()
        os.chdir(sys.argv[2])
        images = ImageFolder(sys.argv[1])
        rows = [{{"bytes": images.read(n), "path": None}} for n in range(23)]
        made = datasets.Dataset.from_dict({{"image": rows, "label": list(images.targets)}})
        made = made.cast_column("image", datasets.Image())
        made = made.cast_column("label", datasets.ClassLabel(names=images.classes))

        def check(given, like, place={IN_FILE}):
            ours = ImageTable(given)
            rows = like.cast_column("image", datasets.Image(decode=False))
            expected = [(row["image"]["bytes"], row["label"]) for row in rows]
            assert [(ours.read(n), label) for n, label in enumerate(ours.targets)] == expected
            assert ours.classes == images.classes
            assert {{group for _, group in ours._files._containers}} == {{place}}

        check(made, made, {IN_COPY})
        made.to_parquet("t.parquet")
        check("t.parquet", made)
        made.save_to_disk("saved", num_shards=3)
        mapped = datasets.load_from_disk("saved")
        for part in (
            mapped,
            mapped.select(range(3, 17)),
            mapped.select([5, 5, 20, 1]),
            mapped.shuffle(1).filter(lambda label: label != 1, input_columns="label"),
            mapped.train_test_split(0.3, seed=2)["test"],
            datasets.concatenate_datasets([mapped.shuffle(2), mapped]),
            datasets.Dataset.from_parquet("t.parquet"),
        ):
            check(part, part)
        check("saved", made)  # which now has the library's cache files too
        splits = datasets.DatasetDict(first=made, second=made)
        splits.save_to_disk("splits")
        pytest.raises(DatasetError, ImageTable, "splits").match("splits.*first.*second")
        pytest.raises(OptionError, ImageTable, splits).match("'first', 'second'")
        pytest.raises(OptionError, ImageTable, made.to_iterable_dataset()).match("streaming")
        print("equal")
    """
    assert run_script(source, folder, tmp_path) == "equal\n"
