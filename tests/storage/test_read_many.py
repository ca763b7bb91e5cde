"""A reader reads a run of local files in one call, with the results of reading them one by one."""

import os
import random
import threading
from array import array

import pytest
from support import augment, epochs, run_script

from shmloader import DataLoader, ImageFolder, ImageList, SequentialLoader
from shmloader.datasets.file_tables import LooseFiles
from shmloader.storage import files
from shmloader.storage.filesystem import FileSystem
from tools.fuzz.file_cases import check_read_many

native = pytest.mark.skipif(not files._HAS_NATIVE_READS, reason="the C module is not built")


def read_all(paths, buffer, lengths):
    table = LooseFiles(FileSystem(None), list(map(str, paths)))
    return table.read_many_into(range(len(paths)), buffer, 99, lengths)


@native
def test_it_reads_every_file_before_the_first_that_fails_or_is_too_large():
    assert {check_read_many(random.Random(seed)) for seed in range(60)} >= {0, 1, 2, 3}


@native
@pytest.mark.parametrize(("sent", "length"), [(0, 0), (7, 7), (8, 8), (20, 9)])
def test_a_pipe_is_read_to_its_end_or_to_one_byte_past_the_buffer(tmp_path, sent, length):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=[b"x" * sent])
    writer.start()
    buffer, lengths = memoryview(bytearray(8)), array("q", [-1])
    assert read_all([pipe], buffer, lengths) == 1
    writer.join()
    assert lengths[0] == length and bytes(buffer).count(b"x") == min(sent, 8)


@native
@pytest.mark.parametrize("seed", range(20))
def test_files_lie_end_to_end_until_one_does_not_fit(tmp_path, seed):
    rng = random.Random(seed)
    contents = [rng.randbytes(rng.randint(0, 9)) for _ in range(6)]
    for number, data in enumerate(contents):
        (tmp_path / str(number)).write_bytes(data)
    room, memory, lengths = rng.randint(0, 40), bytearray(60), array("q", [-1] * 6)
    paths = [tmp_path / str(number) for number in range(6)]
    done = read_all(paths, memoryview(memory)[:room], lengths)
    assert done == max(n for n in range(7) if len(b"".join(contents[:n])) <= room)
    assert memory == b"".join(contents[:done]).ljust(60, b"\0")
    assert list(lengths[:done]) == list(map(len, contents[:done]))


@native
def test_a_subset_reads_its_own_files_from_the_folder_that_it_was_made_in(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    subset = ImageFolder(folder.name).subset([5, 0, 9])
    monkeypatch.chdir("/")
    buffer, lengths = memoryview(bytearray(1 << 20)), array("q", [0, 0])
    assert subset._files.read_many_into([2, 0], buffer, 1 << 20, lengths) == 2
    assert buffer[: lengths[0]] == subset.read(2)
    assert buffer[lengths[0] : sum(lengths)] == subset.read(0)


@native
def test_a_url_is_never_taken_for_a_local_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "memory:").mkdir()
    (tmp_path / "memory:" / "a").write_bytes(b"local")
    buffer, lengths = memoryview(bytearray(20)), array("q", [-1, -1])
    assert read_all(["memory:/a", "memory://a"], buffer, lengths) == 1
    assert list(lengths) == [5, -1]


@pytest.mark.filterwarnings("ignore:In epoch")
@pytest.mark.parametrize("is_built", [files._HAS_NATIVE_READS, False])
def test_bad_and_large_files_in_a_run_change_no_other_sample(
    folder, tmp_path, monkeypatch, is_built
):
    monkeypatch.setattr(files, "_HAS_NATIVE_READS", is_built)
    paths = [path for path, _ in ImageFolder(folder).samples] * 6
    (large := tmp_path / "large").write_bytes(ImageList(paths).read(0) + bytes(600_000))
    paths[70], paths[71], paths[90], paths[100] = tmp_path / "absent", large, tmp_path, large
    dataset = ImageList(paths, range(len(paths)), augment())
    ours = DataLoader(dataset, 32, on_error="skip", multiprocessing_context="fork")
    assert epochs(ours) == epochs(SequentialLoader(dataset, 32, on_error="skip"))
    assert [error.index for error in ours.errors] == [70, 90]


@pytest.mark.filterwarnings("ignore:In epoch")
def test_a_path_that_cannot_be_encoded_fails_only_its_own_sample(folder):
    paths = [path for path, _ in ImageFolder(folder).samples] * 6
    dataset = ImageList(paths, range(len(paths)), augment())
    dataset._files.paths = [*paths[:70], "\ud800", *paths[71:]]  # the drop-in's are not encoded yet
    ours = DataLoader(dataset, 32, on_error="skip", multiprocessing_context="fork")
    assert epochs(ours) == epochs(SequentialLoader(dataset, 32, on_error="skip"))
    assert [error.index for error in ours.errors] == [70]


@pytest.mark.slow
def test_a_file_that_hangs_in_the_middle_of_a_run_is_named_in_the_warning(folder, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.jpg")
    out = run_script(
        """
        import shmloader.pipeline.feeder.watchdog
        shmloader.pipeline.feeder.watchdog.NOTICE_AFTER = 1
        warnings.filterwarnings("error", ".*sample_timeout")
        dataset = ImageList([sys.argv[1]] * 203 + [sys.argv[2]], None, augment())
        try:
            list(DataLoader(dataset, 32, multiprocessing_context="fork"))
        except UserWarning as warning:
            print(warning)
        """,
        folder / "class1" / "01.jpg",
        pipe,
    )
    assert out.startswith("Reading") and str(pipe) in out
