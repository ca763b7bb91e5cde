"""Pinning and `device=`. The tests marked `gpu` use CUDA, and the others use mocks of it."""

import copy
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest
from cuda_mock import cuda as cuda
from support import REPO, Computed, augment, count_warnings, run_script, workers
from torch_support import Ours, assert_same, torch

from shmloader import ImageFolder, SampleError, ShmLoaderError
from shmloader import transforms as T
from shmloader.batch.formats import RowFormat

pytestmark = pytest.mark.slow
REFUSED = 801  # cudaErrorNotSupported


copying = pytest.mark.parametrize(
    "options", [dict(pin_memory=True), dict(device="cuda")], ids=["pin_memory", "device"]
)


def transfer_threads():
    return [thread for thread in threading.enumerate() if thread.name == "shmloader-transfer"]


def until_one_ahead(batches, cuda):
    """Take batches [0], [1], ... until the copy of the following one has begun. Returns its number.

    That copy is slow, so it is still under way.
    """
    begun, earlier = set(), cuda.before_pin
    cuda.before_pin = lambda tensor: (begun.add(int(tensor)), time.sleep(0.2), earlier(tensor))
    for batch in batches:
        time.sleep(0.05)
        if int(batch) + 1 in begun:
            cuda.before_pin = earlier
            return int(batch) + 1
    raise AssertionError("no batch was copied ahead of the loop")


def images_of(folder):
    return ImageFolder(folder, T.Resize((8, 8)))


@copying
def test_the_next_batch_is_copied_ahead_and_counts_only_when_it_is_yielded(cuda, options):
    cuda.set_device(3)
    threads = torch.get_num_threads()
    loader = Ours(range(30), num_workers=1, **options)
    following = until_one_ahead(batches := iter(loader), cuda)
    assert loader.state_dict()["batches"] == following
    assert list(map(int, batches)) == list(range(following, 30))
    assert [values for values, _, _ in cuda.pinned] == [[number] for number in range(30)]
    assert threading.current_thread() not in [thread for _, thread, _ in cuda.pinned[:-1]]
    assert {device for _, _, device in cuda.pinned} == {3}
    assert not transfer_threads() and torch.get_num_threads() == threads


@copying
def test_a_batch_is_not_held_back_by_the_next_one(cuda, options, tmp_path):
    def sample(i):
        while i and not (tmp_path / str(i - 1)).exists():
            time.sleep(0.01)
        return i

    for batch in Ours(Computed(4, sample), num_workers=1, timeout=30, **options):
        (tmp_path / str(int(batch))).touch()
    assert sorted(os.listdir(tmp_path)) == list("0123")


@copying
@pytest.mark.parametrize("num_workers", [0, 1])
def test_the_sampler_runs_in_the_loop_at_the_same_moments(cuda, options, num_workers):
    def story(**options):
        events = []

        def keys():
            for key in range(40):
                events.append(("key", threading.current_thread()))
                yield key

        def sample(i):
            events.append(("sample", threading.current_thread()))
            return i

        for batch in Ours(Computed(40, sample), sampler=keys(), num_workers=num_workers, **options):
            events.append(int(batch))
            time.sleep(0.005)
        return events

    assert story(**options) == story()


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


@copying
def test_errors_arrive_in_order(cuda, options):
    def refuse(tensor):
        if int(tensor) == 9:
            raise MemoryError

    cuda.before_pin = refuse
    dataset = Computed(12, lambda i: i // (i != 6))
    with Ours(dataset, num_workers=1, persistent_workers=True, **options) as loader:
        batches, seen = iter(loader), []
        for _ in range(12):
            time.sleep(0.02)
            try:
                seen.append(int(next(batches)))
            except (ZeroDivisionError, MemoryError) as error:
                seen.append(type(error))
        assert seen == [*range(6), ZeroDivisionError, 7, 8, MemoryError, 10, 11]
        assert list(batches) == []


def test_a_batch_that_cannot_be_unpickled_raises_in_its_turn(cuda):
    dataset, seen = Computed(9, lambda i: Unreadable() if i == 5 else i), []
    with pytest.raises(ValueError, match="not a number"):
        for batch in Ours(dataset, collate_fn=list, num_workers=1, pin_memory=True):
            seen += batch
            time.sleep(0.02)
    assert seen == list(range(5))


@copying
@pytest.mark.parametrize("persistent", [False, True])
def test_no_thread_is_left_by_a_break_or_by_close(cuda, options, persistent):
    loader = Ours(range(30), num_workers=1, persistent_workers=persistent, **options)
    until_one_ahead(iter(loader), cuda)
    assert not transfer_threads()
    assert list(map(int, loader)) == list(range(30))
    until_one_ahead(batches := iter(loader), cuda)
    loader.close()
    assert not transfer_threads() and not workers()
    with pytest.raises(ShmLoaderError, match="closed"):
        next(batches)


def test_iterators_that_take_turns_with_persistent_workers_get_their_own_batches(cuda):
    with Ours(range(30), num_workers=1, persistent_workers=True, pin_memory=True) as loader:
        following = until_one_ahead(first := iter(loader), cuda)
        assert list(map(int, loader)) == list(range(30))
        assert list(map(int, first)) == list(range(following, 30))


@copying
def test_ctrl_c_during_a_copy_loses_no_batch(cuda, options):
    handled, seen = threading.Event(), []

    def interrupt(tensor):
        if int(tensor) == 3 and not handled.is_set():
            time.sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            assert handled.wait(30)

    cuda.before_pin = interrupt
    batches = iter(loader := Ours(range(8), num_workers=1, **options))
    with pytest.raises(KeyboardInterrupt):
        seen.extend(map(int, batches))
    handled.set()
    assert loader.state_dict()["batches"] == len(seen) == 3
    assert list(map(int, batches)) == [3, 4, 5, 6, 7]


def test_a_copy_that_never_ends_holds_up_neither_close_nor_the_exit():
    source = """
        import threading, torch
        from shmloader.torch import DataLoader
        torch.accelerator.is_available = lambda: True
        torch.accelerator.current_accelerator = lambda: torch.device("cuda")
        torch.accelerator.current_device_index = torch.accelerator.set_device_index = lambda *_: 0
        class Stuck:
            def __init__(self, samples):
                pass
            def pin_memory(self):
                os.kill(os.getpid(), signal.SIGINT)
                threading.Event().wait()
        try:
            with DataLoader(range(9), num_workers=1, collate_fn=Stuck, pin_memory=True) as loader:
                list(loader)
        except KeyboardInterrupt:
            print(workers())
        """
    assert run_script(source) == "[]\n"


def test_a_loader_keeps_one_stream_for_each_device_and_can_be_copied(cuda):
    loader = Ours(list(range(4)), 2, device="cuda")
    for index in (0, 0, 1, 0, 1):
        cuda.set_device(index)
        expected = list(loader)
    assert cuda.streams == [0, 1]
    for clone in (copy.copy(loader), copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert_same(list(clone), expected)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_ring_is_page_locked_once_and_unlocked_at_its_end(cuda, folder, persistent):
    dataset = images_of(folder)
    with Ours(dataset, 4, num_workers=1, persistent_workers=persistent, device="cuda") as loader:
        assert_same([list(loader), list(loader)], [list(Ours(dataset, 4))] * 2)
        next(batches := iter(loader))
        assert (cuda.attempts, len(cuda.registered)) == (1 if persistent else 3, 1)
    assert not cuda.registered
    next(batches := iter(loader))
    del batches, loader
    gc.collect()
    assert not cuda.registered


def test_a_refused_page_lock_gives_one_warning_and_pinned_copies(cuda, folder):
    cuda.register_code = REFUSED
    loader = Ours(dataset := images_of(folder), 4, num_workers=1, device="cuda")
    with pytest.warns(UserWarning, match=f"refused to page-lock.*{REFUSED}") as caught:
        assert_same([list(loader), list(loader)], [list(Ours(dataset, 4))] * 2)
    assert count_warnings(caught, "page-lock") == 1
    assert (cuda.attempts, len(cuda.pinned)) == (1, 2 * 6 * 2)


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("options", [{}, {"device": "cpu"}, {"device": "cuda"}, {"pin_memory": 1}])
def test_threads_that_share_an_iterator_get_each_sample_once(cuda, options, num_workers):
    def drain():
        for batch in batches:
            seen.extend(batch.tolist())

    cuda.before_pin = lambda tensor: time.sleep(0.002)
    dataset = Computed(60, lambda i: time.sleep(0.002) or i)
    batches, seen = iter(loader := Ours(dataset, 2, num_workers=num_workers, **options)), []
    threads = [threading.Thread(target=drain) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(seen) == list(range(60)) and loader.state_dict()["batches"] is None


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("fault", ["died", "timed out"])
def test_a_dead_or_stuck_worker_raises_a_runtime_error(folder, monkeypatch, fault, by_row):
    def fail(*_):
        return os._exit(1) if fault == "died" else time.sleep(60)

    monkeypatch.setattr(RowFormat, "write", fail)  # by row, a worker runs only our own code
    dataset = images_of(folder) if by_row else Computed(4, fail)
    limit = None if fault == "died" else 0.3
    with pytest.raises(SampleError, match=fault) as caught:
        list(Ours(dataset, num_workers=1, sample_timeout=limit, multiprocessing_context="fork"))
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, RuntimeError) and isinstance(error, OSError) == by_row
        assert (str(error), error.index, error.path) == (str(caught.value), 0, caught.value.path)


def test_a_bad_file_raises_no_runtime_error(tmp_path):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat" / "0.jpg").write_text("not an image")
    with pytest.raises(OSError) as caught:
        list(Ours(images_of(tmp_path), num_workers=1))
    assert isinstance(caught.value, SampleError) and not isinstance(caught.value, RuntimeError)


def test_the_benchmark_runs_on_the_cpu_and_fails_without_a_gpu(folder):
    def run(options):
        command = [sys.executable, "-m", "tools.transfer", "--data", folder, *options.split()]
        hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        return subprocess.run(command, cwd=REPO, env=hidden, capture_output=True, text=True)

    done = run("--device cpu --batches 2 --batch-size 2 --workers 1 --step-ms 0")
    assert (done.returncode, len(done.stdout.splitlines())) == (0, 7), done.stderr
    assert (done := run("")).returncode == 1 and "no GPU" in done.stderr


@pytest.mark.gpu
@copying
@pytest.mark.parametrize("native", [True, False])
def test_batches_stay_right_while_the_gpu_lags_behind(folder, options, native):
    def sums(**options):
        torch.manual_seed(0)
        dataset, found = ImageFolder(folder, augment(256)), []
        order = list(range(23)) * 8
        for images, _ in Ours(dataset, 4, sampler=order, num_workers=2, native=native, **options):
            images = images.to("cuda", non_blocking=True)
            torch.cuda._sleep(20_000_000)  # cycles; later copies overtake the sum
            found.append(images.double().mean((1, 2, 3)))
        return torch.cat(found).cpu()

    torch.testing.assert_close(sums(**options), sums(), atol=1e-5, rtol=0)


@pytest.mark.gpu
def test_gpu_memory_does_not_grow_with_the_epochs(folder):
    loader, reserved = Ours(ImageFolder(folder, augment(256)), 23, device="cuda"), []
    for _ in range(12):
        assert all(images.is_cuda for images, _ in loader)
        torch.cuda.synchronize()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[3]


@pytest.mark.gpu
def test_cuda_works_after_it_has_refused_to_page_lock(folder, monkeypatch):
    real = torch.cuda.cudart()
    refusing = SimpleNamespace(cudaHostRegister=lambda *_: real.cudaHostRegister(0, 0, 0))
    monkeypatch.setattr(torch.cuda, "cudart", lambda: refusing)
    dataset = images_of(folder)
    with pytest.warns(UserWarning, match="refused to page-lock"):
        batches = [images.add(0).cpu() for images, _ in Ours(dataset, 4, num_workers=1, device=0)]
    assert_same(batches, [images for images, _ in Ours(dataset, 4)])
