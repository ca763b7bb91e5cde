"""Which epoch an iterator gives, and when workers start and stop."""

import copy
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import (
    Computed,
    Numbers,
    Threaded,
    epochs,
    frozen,
    labels,
    resources,
    run_script,
    workers,
)

import shmloader.loader
from shmloader import DataLoader, SequentialLoader, ShmLoaderError

persistence = pytest.mark.parametrize("persistent", [False, True])


def expected(epoch, size=50):
    oracle = SequentialLoader(Numbers(size), 4, True)
    oracle.set_epoch(epoch)
    return labels(oracle)


def shuffled(persistent, **options):
    return DataLoader(Numbers(50), 4, True, persistent_workers=persistent, **options)


@persistence
@pytest.mark.slow
def test_each_iter_starts_the_next_epoch_unless_set_epoch_chooses(persistent):
    with shuffled(persistent) as loader:
        assert [labels(loader), labels(loader)] == [expected(0), expected(1)]
        for epoch in (7, 7, 8, 0):
            loader.set_epoch(epoch)
            assert labels(loader) == expected(epoch)
    assert expected(0) != expected(1)


@persistence
@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.slow
def test_an_abandoned_epoch_leaves_no_trace_in_the_next(persistent, slots):
    with shuffled(persistent, batch_slots=slots, read_slots=slots) as loader:
        for epoch in range(12):
            batches = iter(loader)
            assert labels(next(batches) for _ in range(epoch)) == expected(epoch)[: 4 * epoch]
        assert labels(loader) == expected(12)


@persistence
def test_two_iterators_can_be_interleaved(persistent):
    with shuffled(persistent) as loader:
        first, second = zip(*zip(loader, loader, strict=True), strict=True)
    assert [labels(first), labels(second)] == [expected(0), expected(1)]


def test_two_loaders_do_not_keep_each_others_workers_alive():
    with shuffled(True) as first, shuffled(True) as second:
        assert labels(first) == expected(0)
        first_workers = workers()
        assert labels(second) == expected(0)
        first.close()
        assert not any(process.is_running() for process in first_workers)
        assert labels(second) == expected(1)


def test_persistent_workers_stay_until_close():
    loader = shuffled(True)
    list(loader)
    before = {process.pid for process in workers()}
    list(loader)
    assert before and {process.pid for process in workers()} == before
    loader.close()
    loader.close()
    assert not workers()
    assert labels(loader) == expected(2)


def test_nothing_is_left_the_moment_a_loop_ends():
    before = resources()
    loader = shuffled(False)
    assert resources() == before
    for _ in loader:
        break
    assert not workers()
    with pytest.raises(ZeroDivisionError):
        for _ in loader:
            raise ZeroDivisionError
    assert not workers()
    batches = iter(loader)
    for _ in range(len(loader)):
        next(batches)
    assert resources() == before


@persistence
def test_an_iterator_keeps_its_loader_alive(persistent):
    assert labels(iter(shuffled(persistent))) == expected(0)
    assert not workers()


@pytest.mark.parametrize("kind", [SequentialLoader, DataLoader, Threaded])
def test_a_closed_epoch_does_not_look_finished(kind):
    with kind(Numbers(50), 4) as loader:
        batches = iter(loader)
        next(batches)
    with pytest.raises(ShmLoaderError, match="closed"):
        next(batches)


@pytest.mark.slow
def test_close_from_another_thread_wakes_a_waiting_loop():
    loader = DataLoader(Computed(4, lambda i: time.sleep(600)))
    batches = iter(loader)
    timer = threading.Timer(0.3, loader.close)
    timer.start()
    with pytest.raises(ShmLoaderError, match="closed"):
        next(batches)
    timer.join()


def test_workers_outlive_the_thread_that_started_them():
    with shuffled(True) as loader:
        thread = threading.Thread(target=lambda: list(loader))
        thread.start()
        thread.join()
        assert labels(loader) == expected(1)


@persistence
@pytest.mark.slow
def test_a_dataset_may_grow_between_epochs(persistent):
    with shuffled(persistent) as loader:
        list(loader)
        loader.dataset.size = 61
        assert labels(loader) == expected(1, 61)


def test_a_deep_copy_has_workers_of_its_own():
    with shuffled(True) as loader:
        list(loader)
        assert labels(copy.deepcopy(loader)) == labels(loader) == expected(1)


@pytest.mark.slow
def test_a_fork_of_the_program_leaves_the_parents_workers_and_batches_alone():
    run_script("""
        warnings.simplefilter("ignore", DeprecationWarning)
        loader = DataLoader(Numbers(50, 5000), 4, persistent_workers=True)
        batches = iter(loader)
        held = next(batches)
        if not (pid := os.fork()):
            assert labels(loader) == list(range(50))
            loader.close()
            sys.exit()
        assert os.waitpid(pid, 0)[1] == 0
        assert labels([held, *batches]) == list(range(50)) and (held[0][3] == 3).all()
    """)


def test_a_slow_start_is_mentioned_once(monkeypatch):
    monkeypatch.setattr(shmloader.loader, "_SLOW_START", 0)
    with pytest.warns(UserWarning, match="persistent_workers") as caught:
        epochs(shuffled(False), 3)
    assert [w.filename for w in caught if w.category is UserWarning] == [
        epochs.__code__.co_filename
    ]


@pytest.mark.parametrize("context", ["fork", "spawn", None])
@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_runs_once(context):
    out = run_script(f"""
        from collections import namedtuple
        print("started")
        Pair = namedtuple("Pair", "value tag")
        class Tag:
            pass
        class Mine:
            double = staticmethod(lambda i: 2 * i)
            def __len__(self): return 5
            def __getitem__(self, i): return Pair(self.double(i), Tag())
        [batch] = DataLoader(Mine(), 5, multiprocessing_context={context!r})
        print(batch.value.tolist(), type(batch) is Pair, type(batch.tag[0]) is Tag)
        print("torch" in sys.modules)
    """)
    assert out == "started\n[0, 2, 4, 6, 8] True True\nFalse\n"


@pytest.mark.slow
def test_what_a_dataset_prints_is_not_lost():
    out = run_script("list(DataLoader(Computed(3, lambda i: print(i) or i), n_decoders=1))")
    assert out == "0\n1\n2\n"


def test_a_dataset_is_never_called_in_a_process_that_forks(tmp_path):
    (tmp_path / "file").write_bytes(bytes(range(200)))

    class Lazy:
        file = None

        def __len__(self):
            return 200

        def __getitem__(self, i):
            if self.file is None:
                self.file, self.opener = open(tmp_path / "file", "rb", 0), os.getpid()  # noqa: SIM115
            self.file.seek(i)
            return self.file.read(1)[0], self.opener == os.getpid()

    [[(values, own)]] = [list(DataLoader(Lazy(), 200, n_decoders=3))]
    assert values.tolist() == list(range(200)) and own.all()


@pytest.mark.slow
def test_a_dataset_may_hold_a_manager_and_run_in_a_daemon_process():
    run_script("""
        import multiprocessing
        warnings.simplefilter("ignore", DeprecationWarning)
        context = multiprocessing.get_context("fork")
        def train():
            assert table[3] == 9
            [batch] = DataLoader(Computed(300, lambda i: table[i]), 300, n_decoders=3)
            assert batch.tolist() == [i * i for i in range(300)]
        with context.Manager() as manager:
            table = manager.dict({i: i * i for i in range(300)})
            daemon = context.Process(target=train, daemon=True)
            daemon.start()
            daemon.join()
        assert daemon.exitcode == 0
    """)


@pytest.mark.slow
def test_batches_of_thousands_of_long_strings_do_not_clog_the_channels():
    dataset = Computed(60_000, lambda i: str(i).ljust(100))
    assert frozen(list(DataLoader(dataset, 30_000))) == frozen(
        list(SequentialLoader(dataset, 30_000))
    )


def test_threads_can_share_a_persistent_loader():
    with shuffled(True) as loader, ThreadPoolExecutor(3) as pool:
        iterators = [iter(loader) for _ in range(3)]
        assert list(pool.map(labels, iterators)) == [expected(epoch) for epoch in range(3)]


def test_forked_workers_do_not_share_a_position_in_a_file_that_was_open(tmp_path):
    (tmp_path / "file").write_bytes(bytes(range(100)))
    with open(tmp_path / "file", "rb", 0) as file:

        def sample(i):
            file.seek(i)
            time.sleep(0.001)
            return file.read(1)[0]

        file.seek(7)
        [values] = DataLoader(Computed(100, sample), 100, n_decoders=3)
        assert values.tolist() == list(range(100)) and file.tell() == 7
