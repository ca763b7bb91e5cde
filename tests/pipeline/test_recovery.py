"""Decoders that die, and samples that never finish. Each case runs in a child, with a deadline."""

import os
import signal
import time

import pytest
from support import run_script, script

DEATHS = {
    "SIGKILL": "os.kill(os.getpid(), signal.SIGKILL)",
    "SIGSEGV": "__import__('ctypes').string_at(0)",
    "SIGABRT": "os.abort()",
    "code 3": "os._exit(3)",
}


@pytest.mark.parametrize("death", DEATHS.values(), ids=DEATHS)
@pytest.mark.slow
def test_a_decoder_that_dies_halfway_through_a_row_changes_no_byte(tmp_path, death):
    run_script(
        f"""
        from pathlib import Path
        trainer = os.getpid()
        class Fuse:  # goes off when the array before it has been written
            def __init__(self, i): self.i = i
            def __array__(self, *_, **__):
                mark = Path(sys.argv[1], str(self.i))
                if os.getpid() != trainer and self.i % 17 == 0 and not mark.exists():
                    mark.touch()
                    {death}
                return np.array(self.i)
        class Fragile(Numbers):
            def decode(self, i, data):
                return np.random.rand(50) + int(data), Fuse(i), str(i)
        loader = DataLoader(Fragile(200), 8, n_decoders=3)
        assert epochs(loader) == epochs(SequentialLoader(Fragile(200), 8))
        assert len(os.listdir(sys.argv[1])) == 12 and loader.errors == []
        """,
        tmp_path,
    )


@pytest.mark.parametrize("named", DEATHS)
@pytest.mark.slow
def test_a_sample_that_always_kills_is_singled_out(named):
    run_script(f"""
        warnings.filterwarnings("ignore", "In epoch")
        class Poisoned(Numbers):
            def decode(self, i, data):
                if i in (0, 77):
                    {DEATHS[named]} if os.getpid() != trainer else 1 / 0
                return super().decode(i, data)
        trainer = os.getpid()
        for policy in ("skip", "replace"):
            loader = DataLoader(Poisoned(200), 16, on_error=policy)
            assert epochs(loader) == epochs(SequentialLoader(Poisoned(200), 16, on_error=policy))
            assert [error.index for error in loader.errors] == [0, 77]
            assert all({named!r} in str(error) for error in loader.errors)
    """)


@pytest.mark.slow
def test_while_decoders_are_killed_at_random_a_slow_sample_is_not_blamed_for_it(tmp_path):
    run_script(
        """
        warnings.filterwarnings("ignore", "In epoch")
        def struck(i):  # most once, sample 20 twelve times, and sample 25 always
            marks = Path(sys.argv[1], str(i))
            with marks.open("a") as file:
                file.write(".")
            if marks.stat().st_size <= {20: 12, 25: 999}.get(i, 1):
                os.kill(os.getpid(), signal.SIGKILL)
            return i, i
        loader = DataLoader(Computed(30, struck), 4, on_error="skip", n_decoders=1)
        assert labels(loader) == [i for i in range(30) if i != 25]
        assert Path(sys.argv[1], "25").stat().st_size <= 50
        """,
        tmp_path,
    )


@pytest.mark.slow
def test_decoders_that_wear_out_blame_no_sample():
    run_script("""
        calls = 0
        def leaky(i):
            global calls
            calls += 1
            if calls == 30:
                os._exit(1)
            return i, i
        assert labels(DataLoader(Computed(600, leaky), 100)) == list(range(600))
    """)


@pytest.mark.slow
def test_idle_decoders_are_replaced_too():
    run_script("""
        import psutil
        dataset = Computed(40, lambda i: (os.getpid(), i))
        with DataLoader(dataset, 4, persistent_workers=True) as loader:
            for _ in range(4):
                batches = list(loader)
                assert labels(batches) == list(range(40))
                time.sleep(0.05)
                for pid in {int(pid) for pids, _ in batches for pid in pids}:
                    if psutil.pid_exists(pid):
                        os.kill(pid, signal.SIGKILL)
    """)


@pytest.mark.slow
def test_a_decoder_that_closes_its_descriptors_does_not_hang_the_loop():
    out = run_script("""
        try:
            list(DataLoader(Computed(9, lambda i: os.closerange(3, 999) or time.sleep(600))))
        except SampleError as error:
            print(error.index)
    """)
    assert out == "0\n"


@pytest.mark.slow
def test_a_dead_feeder_raises_at_once_even_with_batches_ready():
    out = run_script("""
        class Telling(Numbers):
            def read(self, i):
                return str(os.getpid()).encode()
        batches = iter(DataLoader(Telling(100), batch_slots=20))
        os.kill(next(batches)[0][0, 0], signal.SIGKILL)
        time.sleep(0.5)
        try:
            next(batches)
        except WorkerError as error:
            print(error)
        assert not workers()
    """)
    assert "feeder" in out and "SIGKILL" in out


@pytest.mark.parametrize("method", ["read", "decode"])
@pytest.mark.parametrize("shape", ["", "n_readers=1, n_decoders=1, read_slots=1, batch_slots=1"])
@pytest.mark.slow
def test_a_stuck_sample_times_out_and_the_rest_load(method, shape):
    out = run_script(f"""
        warnings.filterwarnings("ignore", "In epoch")
        class Sticky(Numbers):
            def {method}(self, i, *data):
                if i in (0, 150):
                    time.sleep(600)
                return super().{method}(i, *data)
        loader = DataLoader(Sticky(200), 16, on_error="skip", sample_timeout=0.5, {shape})
        assert labels(loader) == [i for i in range(200) if i not in (0, 150)]
        print(loader.errors[1])
    """)
    assert f"sample 150: {method[:5]}" in out and "sample_timeout=0.5" in out


@pytest.mark.slow
def test_a_read_that_returns_after_its_timeout_cannot_spoil_a_reused_slot():
    run_script("""
        warnings.filterwarnings("ignore", "In epoch")
        class Late(Numbers):
            def read(self, i):
                if i == 3:
                    time.sleep(1)
                return b"%03d" % i
        rings = dict(read_slots=1, batch_slots=2)
        loader = DataLoader(Late(40), 2, **rings, on_error="skip", sample_timeout=0.4)
        for number, (rows, indices) in enumerate(loader):
            time.sleep(1.2 * (number == 3))  # the rings are full when the late read returns
            assert (rows == indices[:, None]).all()
        assert [error.index for error in loader.errors] == [3]
    """)


@pytest.mark.slow
def test_time_spent_queued_or_waiting_for_the_loop_is_not_a_samples_time():
    run_script("""
        dataset = Computed(24, lambda i: time.sleep(0.05) or (i, i))
        loader = DataLoader(dataset, 12, n_decoders=1, batch_slots=1, sample_timeout=0.5)
        for number, _ in enumerate(loader):
            time.sleep(0.7)
        assert number == 1
    """)


@pytest.mark.slow
def test_a_suspended_job_resumes_with_no_timeouts():
    with script("""
        dataset = Computed(30, lambda i: time.sleep(0.05) or time.sleep(0.05) or (i, i))
        for number, _ in enumerate(DataLoader(dataset, sample_timeout=0.8)):
            if number == 2:
                print(flush=True)
    """) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGSTOP)
        time.sleep(1.5)
        os.killpg(process.pid, signal.SIGCONT)
        assert (process.communicate(timeout=30)[1], process.returncode) == ("", 0)


@pytest.mark.slow
def test_a_blocked_file_is_named_by_its_path(folder, tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    out = run_script(
        """
        try:
            list(DataLoader(ImageList(sys.argv[1:]), sample_timeout=0.3))
        except SampleError as error:
            print(error.path)
        """,
        folder / "class1" / "01.jpg",
        tmp_path / "pipe.jpg",
    )
    assert out.strip() == str(tmp_path / "pipe.jpg")


@pytest.mark.parametrize(("method", "doing"), [("read", "Reading"), ("decode", "Decoding")])
@pytest.mark.slow
def test_with_no_timeout_a_stuck_sample_is_named_in_a_warning(method, doing):
    out = run_script(f"""
        import shmloader.pipeline.feeder.watchdog
        shmloader.pipeline.feeder.watchdog.NOTICE_AFTER = 0.5
        class Sticky(Numbers):
            def {method}(self, i, *data):
                time.sleep(600 * (i == 5))
                return super().{method}(i, *data)
        warnings.filterwarnings("error", ".*sample_timeout")
        try:
            list(DataLoader(Sticky(9)))
        except UserWarning as warning:
            print(warning)
        assert not workers()
    """)
    assert out.startswith(f"{doing} sample 5 has taken")


@pytest.mark.parametrize("method", ["read", "decode"])
@pytest.mark.slow
def test_close_returns_while_a_sample_holds_the_gil_for_ever(method):
    run_script(f"""
        import ctypes
        class Frozen(Numbers):
            def {method}(self, i, *data):
                ctypes.PyDLL(None).sleep(600)
        with DataLoader(Frozen(9)) as loader:
            batches = iter(loader)
            time.sleep(0.3)
        assert not workers()
    """)
