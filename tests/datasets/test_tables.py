"""ImageTable gives the samples of the folder that its table was made from."""

import itertools
import os
import pickle
import sys
import time
import warnings
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Threaded, augment, epochs, frozen, labels, run_script

from shmloader import (
    DataLoader,
    DatasetError,
    ImageFolder,
    ImageTable,
    OptionError,
    SampleError,
    SequentialLoader,
)
from shmloader.datasets.tables import row_groups, scratch
from shmloader.datasets.tables.rows import GROUP, IN_COPY, IN_FILE

pa = pytest.importorskip("pyarrow", minversion="18")
pq = pytest.importorskip("pyarrow.parquet")

pytestmark = pytest.mark.filterwarnings("ignore:The row groups of")


@pytest.fixture(scope="module")
def images(folder):
    return ImageFolder(folder, augment())


@pytest.fixture(scope="module")
def table(images):
    rows = [{"bytes": images.read(n), "path": f"{n}.jpg"} for n in range(len(images))]
    return pa.table({"label": list(images.targets), "image": rows})


@pytest.fixture
def unpacked(monkeypatch):
    """Counts how often each row group is read in this process."""
    counts, read = Counter(), row_groups.RowGroups._images

    def counted(self, state, group):
        counts[group] += 1
        return read(self, state, group)

    monkeypatch.setattr(row_groups.RowGroups, "_images", counted)
    return counts


def parquet(table, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **{"row_group_size": 5} | options)
    return path


def arrow(table, path, new=pa.ipc.new_stream, **options):
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, 5)
    return path


def settled(path):
    time.sleep(0.03)  # a file has no version until the clock has moved on
    return path


def contents(dataset):
    return [(dataset.read(n), dataset.targets[n]) for n in range(len(dataset))]


def groups(dataset):
    return set(dataset._files._places[:, GROUP].tolist())


def with_classes(table, names):
    features = f'{{"info": {{"features": {{"label": {{"names": {names}}}}}}}}}'
    return table.replace_schema_metadata({"huggingface": features.replace("'", '"')})


WRITERS = {
    "snappy": parquet,
    "plain": lambda t, path: parquet(t, path, compression="none", use_dictionary=False),
    "dictionary": lambda t, path: parquet(t, path, compression="none"),
    "stream": arrow,
    "file": lambda t, path: arrow(t, path, pa.ipc.new_file),
    "memory": lambda t, path: t,
}


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_batches_are_those_of_the_folder(images, table, tmp_path, kind, shuffle):
    dataset = ImageTable(WRITERS[kind](table, tmp_path / "t"), augment())
    expected = epochs(SequentialLoader(images, 4, shuffle), 2)
    assert epochs(Threaded(dataset, 4, shuffle), 2) == expected
    assert (groups(dataset) == {IN_FILE}) == (kind not in ("snappy", "memory"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["snappy", "plain", "memory"])
@pytest.mark.parametrize("context", ["spawn", "fork"])
def test_worker_processes_give_them_too(images, table, tmp_path, kind, context, unpacked):
    dataset = ImageTable(WRITERS[kind](table, tmp_path / "t"), augment())
    loader = DataLoader(dataset, 4, True, multiprocessing_context=context)
    assert epochs(loader, 2) == epochs(SequentialLoader(images, 4, True), 2)
    assert contents(dataset) == contents(images)
    assert not unpacked  # the workers have done it for this process too


@pytest.mark.parametrize("kind", WRITERS)
def test_blocks_give_each_sample_once_on_all_ranks(images, table, tmp_path, kind):
    numbered = table.set_column(0, "label", pa.array(range(23)))
    dataset = ImageTable(WRITERS[kind](numbered, tmp_path / "t"), augment())
    seen = []
    for rank in range(2):
        options = dict(batch_size=4, shuffle="blocks", rank=rank, world_size=2)
        assert epochs(Threaded(dataset, **options)) == epochs(SequentialLoader(dataset, **options))
        seen += labels(SequentialLoader(dataset, **options))
    assert sorted(seen) == list(range(23))


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_a_state_resumes_on_a_moved_file_but_not_on_another(table, tmp_path, shuffle):
    def loader(rows, name):
        return Threaded(ImageTable(parquet(rows, tmp_path / name), augment()), 4, shuffle)

    with loader(table, "a/t.parquet") as first:
        batches = iter(first)
        next(batches)
        state = first.state_dict()
        rest = list(map(frozen, batches))
    (second := loader(table, "b/t.parquet")).load_state_dict(state)
    assert epochs(second) == [rest]
    with pytest.raises(DatasetError, match="another dataset"):
        loader(table[::-1], "c/t.parquet").load_state_dict(state)


@settings(max_examples=80)
@given(
    values=st.lists(
        st.none() | st.sampled_from([b"a", b"bb", b""]) | st.binary(max_size=300), min_size=1
    ),
    repeats=st.sampled_from([1, 12]),
    kind=st.sampled_from([pa.binary(), pa.large_binary()]),
    is_struct=st.booleans(),
    is_required=st.booleans(),
    options=st.fixed_dictionaries(
        dict(
            compression=st.sampled_from(["none", "none", "zstd"]),
            use_dictionary=st.booleans(),
            data_page_version=st.sampled_from(["1.0", "2.0"]),
            version=st.sampled_from(["1.0", "2.6"]),
            data_page_size=st.sampled_from([1, 1 << 20]),
            dictionary_pagesize_limit=st.sampled_from([50, 1 << 20]),
            write_batch_size=st.integers(1, 30),
            row_group_size=st.integers(3, 200),
            write_statistics=st.booleans(),
            write_page_checksum=st.booleans(),
        )
    ),
)
def test_any_parquet_layout_gives_the_values(
    tmp_path_factory, values, repeats, kind, is_struct, is_required, options
):
    values = [value or b"" if is_required else value for value in values] * repeats
    field = pa.field("bytes", kind, nullable=not is_required)
    rows = [None if v is None and n % 2 else {"bytes": v} for n, v in enumerate(values)]
    field = pa.field("image", pa.struct([field])) if is_struct else field.with_name("image")
    written = pa.table([pa.array(rows if is_struct else values, field.type)], pa.schema([field]))
    path = parquet(written, tmp_path_factory.mktemp("any") / "t.parquet", **options)
    dataset = ImageTable(path, label=None)
    assert len(dataset) == len(values)
    assert options["compression"] != "none" or max(groups(dataset)) < 0
    for index, value in enumerate(values):
        if value:
            assert dataset.read(index) == value
        else:
            with pytest.raises(OSError, match="null or empty"):
                dataset.read(index)


def test_an_encoding_that_moves_the_bytes_is_left_to_pyarrow(images, table, tmp_path):
    options = dict(compression="none", use_dictionary=False)
    encoding = {"image.bytes": "DELTA_BYTE_ARRAY"}
    dataset = ImageTable(parquet(table, tmp_path / "t", column_encoding=encoding, **options))
    assert contents(dataset) == contents(images)


def test_a_shuffle_unpacks_each_row_group_once_and_says_so_once(table, tmp_path, unpacked):
    dataset = ImageTable(parquet(table, tmp_path / "t"), augment())
    with pytest.warns(UserWarning, match='temporary file.*cache_dir=.*shuffle="blocks"') as said:
        epochs(Threaded(dataset, 4, True, n_readers=8), 3)
    assert (len(said), unpacked) == (1, dict.fromkeys(range(5), 1))


@pytest.mark.parametrize("shuffle", [False, "blocks"])
@pytest.mark.filterwarnings("error")
def test_storage_order_unpacks_nothing(table, tmp_path, unpacked, monkeypatch, shuffle):
    monkeypatch.setattr(scratch.RowStore, "put", None)
    epochs(Threaded(ImageTable(parquet(table, tmp_path / "t"), augment()), 4, shuffle))
    assert unpacked == dict.fromkeys(range(5), 1)


def test_a_huge_row_group_is_never_held(images, table, tmp_path, monkeypatch):
    monkeypatch.setattr(row_groups, "_LARGEST_HELD", 100)
    monkeypatch.setattr(row_groups.RowGroups, "_hold", None)
    dataset = ImageTable(parquet(table, tmp_path / "t"), augment())
    with pytest.warns(UserWarning, match="if a row group has under"):
        assert epochs(Threaded(dataset, 4)) == epochs(SequentialLoader(images, 4))


def test_a_later_run_finds_the_listing_and_the_images_in_cache_dir(
    images, table, tmp_path, unpacked, monkeypatch
):
    path, cache = settled(parquet(table, tmp_path / "t")), tmp_path / "cache"
    with pytest.warns(UserWarning, match="into cache_dir="):
        epochs(Threaded(ImageTable(path, augment()), 4, True, cache_dir=cache))
    monkeypatch.setattr("shmloader.datasets.tables.listing.Lister._list_parquet", None)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        again = epochs(Threaded(ImageTable(path, augment(), cache_dir=cache), 4, True))
    assert again == epochs(SequentialLoader(images, 4, True))
    assert unpacked == dict.fromkeys(range(5), 1)


def test_a_full_or_damaged_cache_costs_only_time(images, table, tmp_path, unpacked):
    path, cache = settled(parquet(table, tmp_path / "t")), tmp_path / "cache"
    dataset = ImageTable(path, augment())
    loader = Threaded(dataset, 4, True, cache_dir=cache, cache=40_000)
    assert epochs(loader) == epochs(SequentialLoader(images, 4, True))
    assert max(unpacked.values()) == 1
    for record in cache.glob("*/*/*/*"):
        record.write_bytes(record.read_bytes()[:-1])
    assert contents(dataset) == contents(ImageTable(path, cache_dir=cache)) == contents(images)


def test_a_full_disk_is_explained(table, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    dataset = ImageTable(parquet(table, tmp_path / "t"))
    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(DatasetError, match=r"No space left.*TMPDIR"):
        dataset.read(0)


@pytest.mark.parametrize("kind", ["snappy", "plain", "stream"])
def test_a_replaced_file_is_an_error_and_gives_no_old_pixels(table, tmp_path, kind):
    path = settled(WRITERS[kind](table, tmp_path / "t"))
    with Threaded(ImageTable(path, augment()), 4, True, cache_dir=tmp_path / "cache") as loader:
        list(loader)
        os.replace(WRITERS[kind](table[::-1], tmp_path / "new"), path)
        with pytest.raises(SampleError, match="has changed since"):
            list(loader)
    fresh = Threaded(ImageTable(settled(path), augment()), 4, cache_dir=tmp_path / "cache")
    assert epochs(fresh) == epochs(SequentialLoader(ImageTable(table[::-1], augment()), 4))


@pytest.mark.parametrize("kind", WRITERS)
def test_a_pickle_works_and_holds_no_images_of_a_file(images, table, tmp_path, kind):
    dataset = ImageTable(WRITERS[kind](table, tmp_path / "t"))
    early = pickle.dumps(dataset)
    assert contents(dataset) == contents(images)
    for pickled in (early, pickle.dumps(dataset), pickle.dumps(dataset, 5)):
        assert contents(pickle.loads(pickled)) == contents(images)
        assert kind == "memory" or len(pickled) < 10_000


@pytest.mark.slow
def test_reading_in_place_needs_no_pyarrow(table, tmp_path):
    len(dataset := ImageTable(WRITERS["plain"](table, tmp_path / "t")))
    (tmp_path / "pickle").write_bytes(pickle.dumps(dataset))
    source = """
        import pathlib, pickle
        pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())[3]
        print("pyarrow" in sys.modules)
    """
    assert run_script(source, tmp_path / "pickle") == "False\n"


def test_without_pyarrow_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(DatasetError, match="pip install pyarrow"):
        ImageTable("t.parquet")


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
    with pytest.raises(DatasetError, match="several splits: test, train") as caught:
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
            assert set(ours._files._places[:, {GROUP}]) == {{place}}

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
        pytest.raises(DatasetError, ImageTable, "splits").match("splits: first, second")
        pytest.raises(OptionError, ImageTable, splits).match("'first', 'second'")
        pytest.raises(OptionError, ImageTable, made.to_iterable_dataset()).match("streaming")
        print("equal")
    """
    assert run_script(source, folder, tmp_path) == "equal\n"
