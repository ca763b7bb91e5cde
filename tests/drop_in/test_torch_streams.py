"""An IterableDataset runs on our pipeline, and means what it means in PyTorch."""

import itertools
import json
import os
import signal
import time

import pytest
from support import count_warnings, run_script, wait_until
from torch_support import Ours, torch

from shmloader import OptionError

data = torch.utils.data


class Generated(data.IterableDataset):
    def __init__(self, function):
        self.function = function

    def __iter__(self):
        return self.function()


@pytest.mark.slow
def test_replicas_turns_errors_and_draws_are_pytorchs():
    run_script(
        """
        from torch_comparison import *
        def train(kind, loop, seed):
            pick = random.Random(seed).choice
            lengths = [pick([0, 1, 4, 6, 11]) for _ in range(3)]
            options = dict(batch_size=(size := pick([None, 2, 3])))
            options["drop_last"] = bool(size) and pick([False, True])
            options["collate_fn"] = pick([None, lambda samples: (samples, draws())])
            options["generator"] = pick([None, loop.generator])
            if workers := seed % 4:
                options |= dict(num_workers=workers, persistent_workers=pick([False, True]))
                options["prefetch_factor"] = pick([None, 1, 3])
            loader = kind(Stream(lengths, pick([{}, {2: KeyError}])), **options)
            loop.epoch(loader), loop.epoch(loader)
            assert kind is not Ours or (loader.stats() and "IterableDataset" in loader.explain())
        for seed in range(int(sys.argv[1])):
            compare(train, seed, ours=Ours)
        def breaking(kind, loop, **options):
            loader = kind(Stream([10**9] * 2), 2, **options)
            for steps in (1, 0, 5):
                loop.epoch(loader, steps)
        def stopping(kind, loop, **options):
            collate = lambda rows: next(iter(rows if rows[0][0] != 2 else []))
            loop.epoch(kind(Stream([9, 2]), 2, collate_fn=collate, **options))
        for options in WORKERS:
            compare(breaking, ours=Ours, **options)
            compare(stopping, ours=Ours, **options)
        def piped(kind, loop, workers):
            pipe = data.datapipes.iter.IterableWrapper(range(9)).shuffle().sharding_filter()
            loop.epoch(kind(pipe, 2, num_workers=workers))
        for workers in (0, 2):
            compare(piped, workers, ours=Ours)
    """,
        os.environ.get("EXACT_CASES", 20),
    )


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_stream_that_is_longer_than_it_said_gets_pytorchs_warning(num_workers):
    class Sized(Generated):
        def __len__(self):
            return 3

    loader = Ours(Sized(lambda: iter(range(4))), num_workers=num_workers)
    count = sum(1 for _ in loader)  # there is no warning until `len` has been called
    assert len(loader) == 3 and loader.stats().images == count == 4 * (num_workers or 1)
    with pytest.warns(UserWarning, match="Length of IterableDataset .* reported to be 3") as given:
        assert sum(1 for _ in loader) == count
    assert count_warnings(given, "Length of") == count - 3
    with pytest.raises(TypeError):
        len(Ours(Generated(list)))


def test_a_dead_worker_raises():
    def samples():
        yield 1
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(RuntimeError, match="could not continue"):
        list(Ours(Generated(samples), num_workers=1))


def test_an_error_in_iter_is_raised_once_for_each_replica():
    batches = iter(Ours(Generated(lambda: 1 / 0), num_workers=2))
    for worker in range(2):
        with pytest.raises(ZeroDivisionError, match=f"worker process {worker}"):
            next(batches)
    assert list(batches) == []


def test_the_loop_can_go_on_after_a_timeout(tmp_path):
    def samples():
        wait_until(lambda: os.listdir(tmp_path))
        yield from range(3)

    batches, seen = iter(Ours(Generated(samples), num_workers=1, timeout=0.05)), []
    while len(seen) < 3:
        try:
            seen.append(int(next(batches)))
        except RuntimeError as error:
            assert "timed out" in str(error)
            (tmp_path / "go").touch()
    assert seen == [0, 1, 2]


@pytest.mark.slow
def test_and_after_ctrl_c(tmp_path):
    def samples():
        yield 0
        wait_until((tmp_path / "waiting").exists)
        time.sleep(0.3)
        os.kill(consumer, signal.SIGINT)
        wait_until((tmp_path / "go").exists)
        yield from (1, 2)

    consumer = os.getpid()
    batches = iter(Ours(Generated(samples), num_workers=1))
    next(batches)
    with pytest.raises(KeyboardInterrupt):
        (tmp_path / "waiting").touch()
        next(batches)
    (tmp_path / "go").touch()
    assert torch.cat(list(batches)).tolist() == [1, 2]


def test_an_unfinished_generator_cleans_up(tmp_path):
    def samples():
        try:
            yield from itertools.count()
        finally:
            (tmp_path / "cleaned").touch()

    assert next(iter(Ours(Generated(samples), num_workers=1))) == 0
    assert os.listdir(tmp_path) == ["cleaned"]


def test_a_state_from_the_middle_has_no_position():
    with Ours(Generated(lambda: iter(range(5))), num_workers=1) as loader:
        next(iter(loader))
        state = json.loads(json.dumps(loader.state_dict()))
        with pytest.warns(UserWarning, match="starts from its beginning"):
            loader.load_state_dict(state)
        assert state["batches"] is None and len(list(loader)) == 5


def test_a_stream_whose_replicas_must_not_wait_for_each_other_goes_to_pytorch():
    assert "own iterator" in Ours(Generated(list), num_workers=2, in_order=False).explain()


def test_device_applies_and_on_error_does_not():
    stream = Generated(lambda: iter(range(2)))
    assert [batch.is_meta for batch in Ours(stream, num_workers=1, device="meta")] == [True] * 2
    with pytest.raises(OptionError, match="IterableDataset"):
        Ours(stream, on_error="skip")
