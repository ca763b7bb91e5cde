"""Promise 5: a closed or dropped loader gives its memory back, whatever has been forked since."""

import gc
import weakref

import numpy as np
import pytest
from support import Computed, Pictures, frozen, is_alive, labels, run_script, workers

from shmloader import DataLoader, ImageFolder
from shmloader import transforms as T


@pytest.mark.parametrize("backend", ["process", "thread"])
@pytest.mark.parametrize("ending", ["loader.close()", "del loader, batches; gc.collect()"])
@pytest.mark.slow
def test_the_cache_and_the_rings_are_freed_while_a_later_fork_lives(backend, ending):
    out = run_script(f"""
        import gc
        warnings.simplefilter("ignore", DeprecationWarning)
        class Large(Pictures):
            side = 200
        def held_by(pid):
            files = [os.stat(f"/proc/{{pid}}/fd/{{fd}}") for fd, _ in descriptors(pid)]
            return sum(512 * file.st_blocks for file in files if not file.st_nlink)
        loader = DataLoader(Large(40, 100_000), 4, cache="64MB", backend={backend!r})
        assert labels(loader) == list(range(40))
        next(batches := iter(loader))
        if not (fork := os.fork()):
            signal.pause()
        print(held_by(fork))
        {ending}
        print(held_by(fork))
        os.kill(fork, signal.SIGKILL)
    """)
    before, after = map(int, out.split())
    assert before > 8_000_000 and after == 0


@pytest.mark.slow
def test_a_ring_that_was_never_received_does_not_stay_in_a_later_forks_socket():
    out = run_script("""
        warnings.simplefilter("ignore", DeprecationWarning)
        def unread(pid):
            infos = [Path(f"/proc/{pid}/fdinfo/{fd}") for fd, _ in descriptors(pid)]
            return sum("scm_fds: 1" in info.read_text() for info in infos)
        batches = iter(loader := DataLoader(Numbers(40), 4))
        if not (fork := os.fork()):
            signal.pause()
        wait_until(lambda: unread(fork))
        loader.close()
        print(unread(fork))
        os.kill(fork, signal.SIGKILL)
    """)
    assert out == "0\n"


@pytest.mark.slow
def test_a_fork_that_uses_the_loader_keeps_its_cache_when_the_parent_closes():
    run_script("""
        warnings.simplefilter("ignore", DeprecationWarning)
        loader = DataLoader(Pictures(40), 4, cache="1MB")
        expected = labels(loader)
        if not (fork := os.fork()):
            assert labels(loader) == expected
            os.kill(os.getpid(), signal.SIGSTOP)
            os._exit(labels(loader) != expected or loader.stats().cache_hits != 40)
        os.waitpid(fork, os.WUNTRACED)
        loader.close()
        os.kill(fork, signal.SIGCONT)
        assert os.waitpid(fork, 0)[1] == 0
    """)


@pytest.mark.slow
def test_an_unfinished_epoch_keeps_its_cache_when_a_new_one_replaces_it(folder):
    dataset = ImageFolder(folder, T.Resize((8, 8)))
    with DataLoader(dataset, cache="1MB", multiprocessing_context="fork") as loader:
        expected = [frozen(batch) for batch in loader]
        unfinished = iter(loader)
        dataset.transform = T.Resize((4, 4))
        assert {images.shape for images, _ in loader} == {(1, 4, 4, 3)}
        assert [frozen(batch) for batch in unfinished] == expected


@pytest.mark.slow
def test_an_epoch_that_outlasts_a_shrunken_dataset_gets_no_other_samples_bytes():
    dataset = Pictures(400)
    with DataLoader(dataset, 4, cache="1MB", read_slots=4) as loader:
        assert labels(loader) == list(range(400))
        unfinished = iter(loader)
        dataset.size = 8
        assert labels(loader) == list(range(8))
        assert labels(unfinished) == list(range(400))


@pytest.mark.parametrize("link", ["dataset", "transform"])
@pytest.mark.slow
def test_persistent_workers_stop_when_a_cycle_that_holds_their_loader_is_collected(folder, link):
    class DataModule:
        def __init__(self):
            data = Computed(4, self.same) if link == "dataset" else ImageFolder(folder, self.same)
            self.loader = DataLoader(data, persistent_workers=True)

        def same(self, value):
            return np.zeros(1)

    module = DataModule()
    assert len(list(module.loader)) == len(module.loader)
    started, owner = workers(), weakref.ref(module)
    del module
    gc.collect()
    assert started and owner() is None and not any(map(is_alive, started))
