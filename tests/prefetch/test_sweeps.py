"""Reading all files in the order in which they lie, and deciding when to."""

import os
import time
from contextlib import nullcontext

import pytest
from slow_storage import FILES, JPEG, slow
from support import augment, epochs, run_script

from shmloader import DataLoader, ImageFolder, SequentialLoader, system
from shmloader.diagnostics.counters import EpochCounters
from shmloader.diagnostics.usage import SlowReads
from shmloader.pipeline.feeder.tuning import WaitMeter
from shmloader.prefetch import planner, sweep
from shmloader.storage import files

SIZE = 8192
A_DISK = SlowReads(10**9, 10, 10 * SIZE)


@pytest.fixture
def paths(tmp_path):
    made = [tmp_path / f"class{number % 3}" / str(number * 7 % 100) for number in range(100)]
    for path in made:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(bytes(SIZE))
    return sorted(map(str, made))


@pytest.fixture
def pulled(monkeypatch):
    """The files that sweeps read. Their lock is this test's own."""
    read, pull_all, lock = [], files.pull_all, system.machine_lock
    monkeypatch.setattr(files, "pull_all", lambda some, n: read.extend(some) or pull_all(some, n))
    monkeypatch.setattr(system, "machine_lock", lambda name: lock(f"test-{os.getpid()}"))
    return read


def planner_of(paths, keys=range(100), reserved=0):
    subject = planner.Subject(None, paths.__getitem__, lambda: keys, reserved)
    return planner.Planner(subject, EpochCounters(0, {}))


def sweeps(plan, reads=A_DISK, check=lambda: None):
    plan.note_slow_reads(reads)
    return plan.may_sweep and plan.sweep(nullcontext, check)


def test_each_file_is_read_once_in_the_order_of_the_inodes(paths, pulled, tmp_path):
    (link := tmp_path / "link").symlink_to(paths.pop())
    os.mkfifo(pipe := tmp_path / "pipe")
    existing = [*paths, str(link), str(pipe)]
    plan = planner_of([*existing, paths[0], "/missing/file"], range(103))
    assert sweeps(plan) and not sweeps(plan)
    assert pulled == sorted(existing, key=lambda path: os.stat(path).st_ino)
    assert plan._counters.swept_bytes == 100 * SIZE


def test_the_reads_of_large_files_are_queued_file_by_file(paths, monkeypatch):
    def will_read(fd, start, length):
        requested.append(fd)
        time.sleep(0.001)

    requested = []
    monkeypatch.setattr(system, "will_read", will_read)
    for path in paths[:3]:
        os.truncate(path, 1 << 20)
    assert files.pull_all(paths[:4], 4) == (3 << 20) + SIZE
    assert len(requested) == 24 and all(len(set(requested[n : n + 8])) == 1 for n in (0, 8, 16))


def test_a_subset_reads_only_its_own_files(paths, pulled):
    assert sweeps(planner_of(paths, [5, 50, 7]))
    assert sorted(pulled) == [paths[5], paths[7], paths[50]]
    assert not sweeps(planner_of(paths, None))


@pytest.mark.parametrize("seen", [SIZE, 1])
def test_files_that_do_not_fit_in_memory_are_not_read(paths, pulled, monkeypatch, seen):
    """With `seen` at 1, the first files have made the set look small."""
    monkeypatch.setattr(planner.Planner, "_room", lambda self: 99 * SIZE)
    sweeps(planner_of(paths), A_DISK._replace(bytes=10 * seen))
    assert not pulled


def test_the_cache_counts_as_taken_memory(paths, pulled):
    assert not sweeps(planner_of(paths, reserved=system.available_memory()))


def test_a_long_sweep_starts_only_after_a_long_wait(paths, pulled, monkeypatch):
    monkeypatch.setattr(planner, "_DISK_BYTES", SIZE)  # it would take 100 s
    plan = planner_of(paths)
    assert [sweeps(plan) for _ in range(20)] == [False] * 19 + [True]


def test_quick_reads_are_never_swept(paths, pulled):
    assert not sweeps(planner_of(paths), SlowReads(10**9, 5000, 5000 * SIZE))


def test_a_sweep_goes_on_in_the_next_turn(paths, pulled, monkeypatch):
    monkeypatch.setattr(planner, "_LONGEST_TURN", 0)
    plan, turns = planner_of(paths), 0
    while sweeps(plan):
        turns += 1
    assert turns > 2 and sorted(pulled) == paths


def test_a_sweep_that_gains_nothing_stops_and_waits_longer(paths, pulled, monkeypatch):
    monkeypatch.setattr(sweep, "_GRACE", 0.01)
    plan = planner_of(paths)
    assert sweeps(plan, SlowReads(10**9, 900, 900 * SIZE), check=lambda: time.sleep(0.02))
    assert not pulled and not sweeps(plan)


@pytest.mark.skipif(not system.LINUX, reason="only Linux has the lock")
def test_a_second_rank_waits_for_the_first_and_reads_nothing(paths, pulled, monkeypatch):
    lock = system.machine_lock("")
    lock.__enter__()
    releases = iter([lambda: None] * 3 + [lambda: lock.__exit__(None, None, None)])
    assert sweeps(plan := planner_of(paths), check=lambda: next(releases)())
    assert not pulled and plan._counters.sweep_seconds > 0


@pytest.mark.skipif(not system.LINUX, reason="only Linux has the lock")
def test_a_sweep_that_never_ends_is_not_awaited_for_long(paths, pulled, monkeypatch):
    monkeypatch.setattr(planner, "_LONGEST_WAIT", 0.05)
    with system.machine_lock(""):
        assert sweeps(plan := planner_of(paths)) and not sweeps(plan)


def test_a_broken_standard_error_does_not_stop_a_sweep(paths, pulled, monkeypatch):
    monkeypatch.setattr("sys.stderr", None)
    assert sweeps(planner_of(paths)) and len(pulled) == 100


@pytest.mark.parametrize(
    ("speeds", "waiting", "is_reported"),
    [([100] * 4, 1, True), ([100, 400, 1600, 6400], 1, False), ([100] * 4, 0.5, False)],
)
def test_only_steady_waiting_counts_as_slow(speeds, waiting, is_reported):
    meter, now, reports = WaitMeter(), 0.0, []
    for speed in speeds:
        for step in range(11):
            meter.record(speed // 100, 1)
            now += 0.0095
            reports.append(meter.observe(now, is_waiting=step < 11 * waiting))
    assert any(reports) == is_reported


@pytest.mark.parametrize("kind", [DataLoader, SequentialLoader])
@pytest.mark.slow
def test_our_own_folder_is_swept_on_a_disk(tmp_path_factory, kind, capfd):
    with slow("disk", tmp_path_factory) as mount:
        dataset = ImageFolder(mount.path, augment())
        cold = epochs(loader := kind(dataset, 16, shuffle=True))
        assert loader.stats().swept_bytes > 0 and "the disk was swept" in str(loader.stats())
        assert cold == epochs(loader := SequentialLoader(dataset, 16, shuffle=True))
        assert not loader.stats().swept_bytes and loader.stats().paths_learnt is None
    assert mount.bytes_served < 1.1 * FILES * len(JPEG)
    assert "reading the files in disk order" in capfd.readouterr().err


@pytest.mark.slow
def test_ctrl_c_ends_a_sweep_and_leaves_nothing(tmp_path_factory):
    with slow("disk", tmp_path_factory) as mount:
        out = run_script(
            """
            from shmloader.storage import files
            sys.stderr = open(os.devnull, "w")
            pull_all = files.pull_all
            files.pull_all = lambda *given: os.kill(os.getpid(), signal.SIGINT) or pull_all(*given)
            loader = DataLoader(ImageFolder(sys.argv[1], augment()), 16, True)
            try:
                list(loader)
            except KeyboardInterrupt:
                files.pull_all = pull_all
                print(len(workers()), threading.active_count(), len(labels(loader)))
            """,
            mount.path,
        )
    assert out == f"0 1 {FILES}\n"
