"""ImageTable gives the samples of the folder that its table was made from."""

import os
import pickle
import sys
import warnings

import pytest
import table_support
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Threaded, augment, epochs, frozen, labels, run_script
from table_support import WRITERS, contents, groups, pa, parquet, settled

from shmloader import (
    DataLoader,
    DatasetError,
    ImageTable,
    SampleError,
    SequentialLoader,
)
from shmloader.datasets.tables import IN_FILE, files, reading

images, table, unpacked = table_support.images, table_support.table, table_support.unpacked
pytestmark = pytest.mark.filterwarnings("ignore:The row groups of")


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
    monkeypatch.setattr(files.RowStore, "put", None)
    epochs(Threaded(ImageTable(parquet(table, tmp_path / "t"), augment()), 4, shuffle))
    assert unpacked == dict.fromkeys(range(5), 1)


def test_a_huge_row_group_is_never_held(images, table, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_LARGEST_HELD", 100)
    monkeypatch.setattr(reading.RowGroups, "_hold", None)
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
