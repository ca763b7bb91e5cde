"""backend="thread", and free-threaded Python. After each test no thread or descriptor is left."""

import asyncio
import gc
import os
import random
import sys
import sysconfig
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    SHARED,
    Computed,
    Numbers,
    Pictures,
    Threaded,
    augment,
    encode,
    epochs,
    frozen,
    is_shared,
    labels,
    mapping_of,
    needs_shared,
    photo,
    resources,
    run_script,
    wait_until,
    workers,
)
from test_same_bytes import orders, shapes

from shmloader import (
    DataLoader,
    ImageFolder,
    OptionError,
    SampleError,
    SequentialLoader,
    ShmLoaderError,
    decode_image,
    system,
)
from shmloader import transforms as T
from shmloader.pipeline.pipeline import Pipeline

quiet = pytest.mark.filterwarnings("ignore:In epoch")


@pytest.fixture(autouse=True)
def frequent_switches():
    """So that races show under the GIL too."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def await_stuck_threads():
    wait_until(lambda: not any(t.name.startswith("shmloader") for t in threading.enumerate()))


@settings(max_examples=40)
@given(orders, shapes, st.sampled_from([None, "1GB", "100KB"]))
@pytest.mark.slow
def test_built_in_steps_give_the_sequential_bytes(folder, order, shape, cache):
    dataset = ImageFolder(folder, augment())
    loader = Threaded(dataset, **order, **shape, cache=cache)
    assert epochs(loader, 2) == epochs(SequentialLoader(dataset, **order), 2)


@needs_shared
@pytest.mark.parametrize("name", ["imagenet-sample", "ffhq-sample"])
@pytest.mark.slow
def test_real_images_give_the_bytes_of_processes(name):
    dataset = ImageFolder(SHARED / name, augment(64))
    assert epochs(Threaded(dataset, 8, True, n_decoders=6)) == epochs(DataLoader(dataset, 8, True))


def test_built_in_steps_beside_a_users_give_the_bytes_of_processes(folder):
    steps = T.Compose([T.RandomCrop(30), lambda image: image.rotate(90), augment()])
    dataset = ImageFolder(folder, steps)
    before = random.getstate()
    assert epochs(Threaded(dataset, 4, n_decoders=4), 2) == epochs(DataLoader(dataset, 4), 2)
    assert random.getstate() == before


def test_no_process_is_started_and_batches_are_views_of_one_mapping():
    dataset = Computed(40, lambda i: (np.zeros(9999), os.getpid()))
    for rows, pids in Threaded(dataset, 4, n_decoders=4):
        assert is_shared(rows) and set(pids) == {os.getpid()} and not workers()
        with open("/proc/self/maps") as maps:
            assert maps.read().count(mapping_of(rows)[0]) == 1


@pytest.mark.parametrize("cache", [None, "1GB"])
@pytest.mark.parametrize("ending", ["finished", "break", "unstarted", "error", "persistent"])
@pytest.mark.slow
def test_nothing_is_left_the_moment_a_loop_ends_even_with_no_collector(folder, ending, cache):
    steps = augment() if ending != "error" else T.RandomCrop(999)
    before = resources()
    gc.disable()
    try:
        options = dict(cache=cache, persistent_workers=ending == "persistent")
        loader = Threaded(ImageFolder(folder, steps), 2, **options)
        if ending == "error":
            with pytest.raises(SampleError):
                list(loader)
        elif ending == "finished":
            assert len(labels(loader)) == 23
        else:
            iter(loader) if ending == "unstarted" else next(iter(loader))
        if cache or ending == "persistent":
            loader.close()
        assert resources() == before
    finally:
        gc.enable()


def test_a_loader_may_be_collected_in_one_of_its_own_threads():
    go = threading.Event()
    cycle = [iter(Threaded(Computed(9, lambda i: go.wait() and gc.collect()), n_decoders=1))]
    cycle.append(cycle)
    del cycle
    go.set()
    await_stuck_threads()


class Sticky(Pictures):
    """Samples 0 and 30 stay in `method` until they are let go."""

    def __init__(self, method):
        super().__init__(60)
        self.method, self.go, self.stuck = method, threading.Event(), threading.Event()

    def stay(self, method, i):
        if method == self.method and i in (0, 30):
            self.stuck.set()
            self.go.wait()

    def read(self, i):
        self.stay("read", i)
        return super().read(i)

    def decode(self, i, data):
        self.stay("decode", i)
        return super().decode(i, data)


@quiet
@pytest.mark.parametrize("method", ["read", "decode"])
@pytest.mark.parametrize("cache", [None, "1MB"])
@pytest.mark.slow
def test_a_sample_that_comes_back_after_its_timeout_spoils_no_row_and_no_cache(method, cache):
    dataset = Sticky(method)
    options = dict(read_slots=1, batch_slots=3, persistent_workers=True, cache=cache)
    with Threaded(dataset, 4, on_error="skip", sample_timeout=0.5, **options) as loader:
        held = []
        for rows, indices in loader:
            held.append((rows, indices))
            if indices[0] == 40:
                time.sleep(0.1)  # until every slot has been reused
                dataset.go.set()
                time.sleep(0.1)
        assert [error.index for error in loader.errors] == [0, 30]
        assert f"{method[:5]}ing it timed out" in str(loader.errors[0])
        assert labels(held) == [i for i in range(60) if i not in (0, 30)]
        held += list(loader)
        assert all((rows == indices[:, None]).all() for rows, indices in held)
        assert len(labels(held)) == 58 + 60


@pytest.mark.parametrize("method", ["read", "decode"])
@pytest.mark.slow
def test_a_thread_that_outstays_close_writes_to_no_reused_descriptor(tmp_path, method):
    dataset = Sticky(method)
    with Threaded(dataset, 4, cache="1MB") as loader:
        batches = iter(loader)
        assert dataset.stuck.wait(20)
    paths = [tmp_path / str(number) for number in range(40)]
    files = [path.open("w+b") for path in paths]
    dataset.go.set()
    await_stuck_threads()
    for file in files:
        file.close()
    assert not any(path.read_bytes() for path in paths) and batches


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_sample_that_ends_its_thread_is_singled_out():
    def sample(i):
        if i == 5:
            raise asyncio.CancelledError
        return i, i

    loader = Threaded(Computed(40, sample), 4, on_error="skip")
    with pytest.warns(UserWarning, match="sample 5.*its decoder died"):
        assert labels(loader) == [i for i in range(40) if i != 5]


def test_an_async_read_keeps_its_loop_between_epochs_and_is_cancelled_by_a_break():
    class WithSession(Numbers):
        loop, stuck, cancelled = None, threading.Event(), threading.Event()

        async def read(self, i):
            self.loop = self.loop or asyncio.get_running_loop()
            assert self.loop is asyncio.get_running_loop()
            if i == 20:
                try:
                    self.stuck.set()
                    await asyncio.sleep(600)
                finally:
                    self.cancelled.set()
            return super().read(i)

    with Threaded(dataset := WithSession(9), 4) as loader:
        assert labels(loader) == labels(loader) == list(range(9))
        dataset.size = 21
        for _ in loader:
            assert dataset.stuck.wait(20)
            break
        assert dataset.cancelled.wait(20)


def crops_by_seed(i):
    random.seed(i)


def crops_by_state(i):
    np.random.set_state(np.random.get_state())


@pytest.mark.parametrize("function", [crops_by_seed, crops_by_state])
def test_code_that_reseeds_a_global_generator_is_warned_of(function):
    with pytest.warns(UserWarning, match=f"{function.__name__} calls .*random.se.*mask"):
        Threaded(Computed(1, function))


def test_code_that_only_draws_is_not_warned_of_and_does_not_repeat():
    class Drawing(Numbers):
        seed = 3

        def decode(self, i, data):
            return random.random() + self.seed, np.random.rand(), random.Random(i).random()

    loader = Threaded(Drawing(16), 16)
    assert len(np.unique([next(iter(loader))[:2] for _ in range(2)])) == 64


def test_stats_are_kept_as_for_processes(folder):
    dataset = ImageFolder(folder, augment())
    ours, theirs = (kind(dataset, 4, n_readers=2) for kind in (Threaded, DataLoader))
    assert epochs(ours) == epochs(theirs)
    ours, theirs = ours.stats(), theirs.stats()
    for name in ("images", "batches", "bytes_read", "pillow_fallbacks", "restarts"):
        assert getattr(ours, name) == getattr(theirs, name)
    changed = {"backend": "thread", "multiprocessing_context": None}
    assert dict(ours.parameters) == dict(theirs.parameters) | changed and ours.decoders.busy > 0


@pytest.mark.skipif(not system.has_gil(), reason="needs a GIL")
@pytest.mark.parametrize("splits", [True, False])
@pytest.mark.slow
def test_threads_that_wait_for_the_gil_are_told_so_and_get_no_company(splits):
    class Busy(Numbers):
        def decode(self, i, data):
            return sum(number for number in range(600_000)), i  # many switch intervals

    sys.setswitchinterval(0.005)
    dataset = Busy(64) if splits else Computed(64, lambda i: Busy(1).decode(i, b""))
    epochs(loader := Threaded(dataset, 4, n_decoders=4 if splits else None))
    if splits:
        assert "wait for the GIL" in loader.stats().advice
    else:
        assert loader.stats().parameters["n_decoders"] <= 2 * system.cpu_share()


@pytest.mark.parametrize(
    "options", [{"backend": "threads"}, {"backend": "thread", "multiprocessing_context": "fork"}]
)
def test_options_that_make_no_sense_are_refused(options):
    with pytest.raises(OptionError, match="backend"):
        DataLoader(Numbers(1), **options)


@pytest.mark.slow
def test_formats_whose_plugins_load_late_open_in_many_threads_at_once(tmp_path):
    for number in range(16):
        photo(20, 20).save(tmp_path / f"{number}.{['webp', 'tiff'][number % 2]}")
    program = """
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-6)
        files = [path.read_bytes() for path in Path(sys.argv[1]).iterdir()]
        print(len(list(ThreadPoolExecutor(16).map(decode_image, files))))
    """
    assert run_script(program, tmp_path) == "16\n"


def test_the_kernels_give_one_result_from_many_threads():
    files = [encode(photo(200, 150, n), kind) for n in range(4) for kind in ("JPEG", "PNG")]
    steps = T.Compose([T.CenterCrop(120), T.Resize(50, "bicubic"), T.ToTensor()])
    expected = [frozen(decode_image(file, steps)) for file in files]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda f: frozen(decode_image(f, steps)), files * 99)) == expected * 99


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs no GIL")
def test_no_import_turns_the_gil_on(folder):
    out = run_script(
        """
        import pkgutil, importlib, shmloader
        left_out = ("shmloader.torch", "shmloader.datasets.tables", "shmloader.__main__")  # extras
        need_torch = "compose", "moves", "resize", "translation"
        left_out += tuple(f"shmloader.hooks.{name}" for name in need_torch)
        for module in pkgutil.walk_packages(shmloader.__path__, "shmloader.", lambda name: None):
            if not module.name.startswith(left_out):
                importlib.import_module(module.name)
        epochs(Threaded(ImageFolder(sys.argv[1], augment()), 4, cache="1GB"))
        print(sys._is_gil_enabled())
        """,
        folder,
    )
    assert out == "False\n"


@pytest.mark.slow
def test_many_threads_read_one_cache():
    with Threaded(Pictures(600), 50, cache="1GB", n_decoders=8) as loader:
        assert all(labels(loader) == list(range(600)) for _ in range(6))
        assert loader.stats().cache_hits == 600


def test_a_transform_replaced_within_an_epoch_under_a_cache_is_an_error(folder):
    dataset = ImageFolder(folder, T.Resize((8, 8)))
    with Threaded(dataset, cache="1GB", batch_slots=2) as loader:
        next(batches := iter(loader))
        dataset.transform = T.CenterCrop(8)
        with pytest.raises(SampleError, match="call close"):
            labels(batches)


@pytest.mark.slow
def test_other_loaders_are_not_forked_while_threads_run_a_users_code():
    def context(dataset):
        loader = DataLoader(dataset)
        assert labels(loader) == [0]
        return loader.stats().parameters["multiprocessing_context"]

    (unpicklable := Numbers(1)).lock = threading.Lock()
    with Threaded(Numbers(99)) as threaded:
        batches = iter(threaded)
        assert context(Numbers(1)) == "spawn"
        with pytest.warns(UserWarning, match="held lock"):
            assert context(unpicklable) == "fork"
    assert context(Numbers(1)) == "fork" and batches


@pytest.mark.parametrize("kind", [Threaded, DataLoader])
def test_a_close_while_an_epoch_starts_ends_that_epoch(kind, monkeypatch):
    loader, submit = kind(Numbers(9)), Pipeline.submit
    monkeypatch.setattr(Pipeline, "submit", lambda *given: loader.close() or submit(*given))
    with pytest.raises(ShmLoaderError, match="was closed"):
        next(iter(loader))
