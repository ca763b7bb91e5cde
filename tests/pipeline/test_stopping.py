"""Workers that are stopped finish what they have begun, and begin nothing more."""

import asyncio
import bdb
import multiprocessing.util
import os
import threading
import time

import pytest
from support import Computed, Numbers, Threaded, labels, run_script, wait_until, workers

from shmloader import DataLoader, SampleError, SequentialLoader

pytestmark = pytest.mark.slow
KINDS = pytest.mark.parametrize("kind", [DataLoader, Threaded])


def write_slowly(path):
    with path.open("w") as file:
        time.sleep(1.2)
        file.write("whole")


def contents(folder):
    return [path.read_text() for path in folder.iterdir()]


@KINDS
def test_a_sample_that_has_begun_is_finished_and_the_rest_of_its_run_is_not(kind, tmp_path):
    dataset = Computed(9999, lambda i: (i >= 500 and write_slowly(tmp_path / str(i))) or i)
    with kind(dataset, 100, n_decoders=1) as loader:
        batches = iter(loader)
        assert [len(next(batches)) for _ in range(5)] == [100] * 5
        wait_until(lambda: os.listdir(tmp_path))
    assert contents(tmp_path) == ["whole"]


@KINDS
@pytest.mark.parametrize("is_async", [False, True])
def test_so_is_a_read(kind, is_async, tmp_path):
    class Downloads(Numbers):
        def read(self, i):
            return (i == 3 and write_slowly(tmp_path / "3")) or super().read(i)

    class AsyncDownloads(Downloads):
        async def read(self, i):
            return await asyncio.to_thread(super().read, i)

    with kind((AsyncDownloads if is_async else Downloads)(4)) as loader:
        next(batches := iter(loader))
        wait_until(lambda: os.listdir(tmp_path) and batches)
    assert contents(tmp_path) == ["whole"]


def test_a_decoders_finalizers_and_threads_run_to_their_end(tmp_path):
    def sample(i):
        multiprocessing.util.Finalize(None, write_slowly, [tmp_path / "final"], exitpriority=1)
        threading.Thread(target=write_slowly, args=[tmp_path / "thread"]).start()
        return i

    assert len(list(DataLoader(Computed(1, sample)))) == 1
    assert contents(tmp_path) == ["whole"] * 2


@KINDS
def test_idle_workers_do_not_wait_for_the_grace_period(kind, monkeypatch):
    for module in ("supervisor", "threads"):  # the test's own deadline would end it
        monkeypatch.setattr(f"shmloader.pipeline.backends.{module}.GRACE", 600)
    monkeypatch.setattr("shmloader.pipeline.backends.processes._STOP_TIMEOUT", 600)
    with kind(Numbers(8), 4, persistent_workers=True) as loader:
        assert labels(loader) == list(range(8))
    assert not workers()


def test_a_loop_that_catches_ctrl_c_goes_on_with_new_workers():
    run_script("""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        batches = iter(DataLoader(Numbers(400), 4))
        seen, first = [next(batches)], workers()
        try:
            os.killpg(0, signal.SIGINT)
            time.sleep(20)
        except KeyboardInterrupt:
            wait_until(lambda: not any(map(is_alive, first)))
        assert labels([*seen, *batches]) == list(range(400))
    """)


@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("kind", [SequentialLoader, DataLoader])
def test_quitting_the_debugger_ends_the_loop(kind, on_error):
    def sample(i):
        if i == 1:
            raise bdb.BdbQuit
        return i

    with pytest.raises(bdb.BdbQuit if kind is SequentialLoader else SampleError):
        list(kind(Computed(40, sample), 8, on_error=on_error))


@pytest.mark.slow
def test_a_sigterm_to_the_job_ends_no_sample_of_the_drop_in():
    run_script("""
        import multiprocessing, shmloader.torch
        multiprocessing.set_start_method("fork")
        signal.signal(signal.SIGTERM, lambda *_: None)
        dataset = Computed(12, lambda index: time.sleep(0.05) or os.getpid())
        pids = set()
        for step, batch in enumerate(shmloader.torch.DataLoader(dataset, 2, num_workers=1)):
            pids.update(batch.tolist())
            if step == 0:
                os.kill(min(pids), signal.SIGTERM)
        assert len(pids) == 1

        def rank():  # it ends with workers that run on
            global batches
            next(batches := iter(shmloader.torch.DataLoader(dataset, num_workers=1)))
        (child := multiprocessing.Process(target=rank)).start()
        child.join()
        assert child.exitcode == 0
        """)
