"""With `exact=True`, a training loop cannot tell the drop-in from PyTorch's loader."""

import json
import os
import signal
import sys
import time

import pytest
from support import Computed, run_script
from torch_support import Ours, assert_same, torch

from shmloader import OptionError

data = torch.utils.data


@pytest.mark.slow
def test_random_options_and_loops_see_pytorchs_batches_and_draws():
    run_script(
        """
        from torch_comparison import *
        class Lazy:
            def __init__(self, dataset):
                self.dataset = dataset
            def __iter__(self):
                self.dataset.mark += random.random()
                for _ in range(len(self.dataset)):
                    self.dataset.mark += 1
                    yield int(sum(draws()) * 3)
        class Restarting:  # it is its own iterator
            def __iter__(self):
                self.left = torch.randperm(9).tolist()
                return self
            def __next__(self):
                if not self.left:
                    random.random()
                    raise StopIteration
                return self.left.pop()
        def reseed(worker):
            np.random.seed(worker)
            data.get_worker_info().dataset.mark = random.random()
        SAMPLERS = [
            lambda d, g: dict(shuffle=True),
            lambda d, g: dict(shuffle=True, generator=g),
            lambda d, g: dict(sampler=Lazy(d), generator=g),
            lambda d, g: dict(sampler=Restarting(), batch_size=None),
            lambda d, g: dict(sampler=[]),
            lambda d, g: dict(sampler=data.RandomSampler(d, True, 35, g)),
            lambda d, g: dict(sampler=data.WeightedRandomSampler([1, 2, 3], 7)),
            lambda d, g: dict(sampler=data.DistributedSampler(range(9), 2, 1)),
        ]
        def train(kind, loop, seed):
            pick = random.Random(seed).choice
            dataset = Drawing(pick([1, 7, 14]), pick([{}, {}, {3: KeyError}, {5: StopIteration}]))
            options = SAMPLERS[seed % len(SAMPLERS)](dataset, loop.generator)
            size = options.setdefault("batch_size", pick([None, 2, 4]))
            options["drop_last"] = bool(size) and pick([False, True])
            options["collate_fn"] = pick([None, lambda samples: (samples, draws())])
            options["pin_memory"] = pick([False, True])
            if workers := pick([0, 1, 2, 3]):
                options |= dict(num_workers=workers, persistent_workers=pick([False, True]))
                options |= dict(prefetch_factor=pick([None, 1, 3]), timeout=pick([0, 60]))
                options["worker_init_fn"] = pick([None, reseed])
            loader = kind(dataset, **options)
            for _ in range(3):
                loop.epoch(loader, pick([None, None, 0, 1, 3]))
                dataset.size += pick([0, 0, 2])
        for seed in range(int(sys.argv[1])):
            compare(train, seed)
    """,
        os.environ.get("EXACT_CASES", 24),
    )


@pytest.mark.slow
def test_awkward_loops_and_samplers_see_the_same_too():
    run_script("""
        from torch_comparison import *
        def interleaved(kind, loop, **options):
            first, second = (kind(Drawing(size), 2, True, **options) for size in (9, 4))
            batches = iter(first)
            loop.step(batches)
            loop.epoch(second)
            again = iter(first)  # with persistent workers, this restarts `batches`
            while loop.step(batches) | loop.step(again):
                pass
        class Failing:  # it goes on after its error, and after its end
            def __init__(self, bad):
                self.bad = bad
            def __iter__(self):
                self.count = 0
                return self
            def __next__(self):
                self.count += 1
                if self.count == self.bad:
                    raise KeyError(self.count)
                if self.count == 9 or self.count > 11:
                    raise StopIteration
                return [self.count, int(sum(draws()))]
        def failing_sampler(kind, loop, bad, **options):
            loader = kind(Drawing(20), batch_sampler=Failing(bad), **options)
            loop.epoch(loader)
            loader.batch_sampler.bad = 7
            loop.epoch(loader)
        def changed_attributes(kind, loop, **options):
            loader = kind(Drawing(6), 2, **options)
            loop.epoch(loader)
            loader.dataset.size, loader.collate_fn = 9, list
            loader.num_workers //= 2
            loop.epoch(loader)
        for options in WORKERS:
            compare(interleaved, **options)
            compare(changed_attributes, **options)
            for bad in (2, 6):
                compare(failing_sampler, bad, **options)
        def failing_start(kind, loop, error):
            def start(worker):
                if worker:
                    raise error
            loop.epoch(kind(Drawing(3), num_workers=2, worker_init_fn=start))
        for error in (KeyError, StopIteration):
            compare(failing_start, error)
    """)


@pytest.mark.slow
def test_augmented_images_are_pytorchs_bit_for_bit(folder):
    run_script(
        """
        from torch_comparison import *
        from torchvision import datasets, transforms as v1
        from torchvision.transforms import v2
        def train(kind, loop, steps, **options):
            crop = [steps.RandomResizedCrop(24), steps.RandomHorizontalFlip(), steps.RandAugment()]
            last = [v1.ToTensor()] if steps is v1 else [v2.ToImage(), v2.ToDtype(torch.float, True)]
            transform = steps.Compose([*crop, *last, steps.Normalize(MEAN, STD)])
            loader = kind(datasets.ImageFolder(sys.argv[1], transform), 3, True, **options)
            loop.epoch(loader), loop.epoch(loader)
        for options in WORKERS:
            compare(train, v1, **options)
        compare(train, v2, num_workers=1)
    """,
        folder,
    )


def noisy(size=12):
    return Computed(size, lambda i: (i, torch.rand(())))


@pytest.mark.parametrize("die", [lambda: os.kill(os.getpid(), signal.SIGKILL), sys.exit])
def test_a_dead_worker_raises_and_the_next_epoch_starts_afresh(die, tmp_path):
    def sample(i):
        return die() if i == 3 and not os.listdir(tmp_path) else i

    with Ours(Computed(6, sample), num_workers=2, exact=True, persistent_workers=True) as loader:
        with pytest.raises(RuntimeError, match=r"DataLoader worker 1|SystemExit"):
            list(loader)
        (tmp_path / "mended").touch()
        assert torch.cat(list(loader)).tolist() == list(range(6))


def test_sample_timeout_ends_the_epoch():
    dataset = Computed(4, lambda i: time.sleep(600 * (i == 1)) or i)
    batches = iter(Ours(dataset, num_workers=1, exact=True, sample_timeout=0.2))
    with pytest.raises(RuntimeError, match="sample_timeout"):
        list(batches)
    with pytest.raises(RuntimeError, match="start a new epoch"):
        next(batches)


@pytest.mark.filterwarnings("ignore:In epoch")
@pytest.mark.parametrize("sampler", [None, range(8)])
@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_on_error_leaves_the_other_workers_batches_as_they_are(on_error, sampler):
    def run(bad):
        torch.manual_seed(0)
        dataset = Computed(8, lambda i: (i // (i != bad), torch.rand(())))
        options = dict(on_error=on_error, max_errors=1, num_workers=2, exact=True)
        return list(Ours(dataset, 2, sampler=sampler, **options))

    clean, mended = run(None), run(2)
    assert_same(mended[::2], clean[::2])
    assert len(mended[1][0]) == 1 + (on_error == "replace") and 2 not in mended[1][0]


def resumed(steps, **options):
    """Return the batches before a state was saved, those after it, and a loader that loaded it."""
    torch.manual_seed(0)
    first, second = (Ours(noisy(), 2, True, exact=True, **options) for _ in range(2))
    with first:
        batches = iter(first)
        before = [next(batches) for _ in range(steps)]
        state, generator = json.loads(json.dumps(first.state_dict())), torch.get_rng_state()
        after = list(batches) or list(first)
    second.load_state_dict(state)
    torch.set_rng_state(generator)
    return before, after, second


@pytest.mark.parametrize("steps, persistent", [(2, False), (2, True), (6, True)])
def test_a_state_restores_the_order_and_says_that_the_augmentation_differs(steps, persistent):
    before, after, loader = resumed(steps, num_workers=2, persistent_workers=persistent)
    with loader, pytest.warns(UserWarning, match="augmentation differs"):
        rest, following = list(loader), list(loader)
    assert_same([batch[0] for batch in rest], [batch[0] for batch in after])
    noise = torch.cat([batch[1] for batch in before + rest + following]).tolist()
    assert len(set(noise)) == len(noise)


@pytest.mark.parametrize("steps, workers", [(0, 2), (6, 2), (0, 0), (2, 0)])
def test_a_state_is_exact_if_no_worker_has_to_continue(steps, workers):
    _, after, loader = resumed(steps, num_workers=workers)
    assert_same(list(loader), after)


def test_options_that_cannot_apply_are_refused():
    with pytest.raises(OptionError, match="cache="):
        Ours(noisy(), exact=True, cache="1MB", native=False)
    pipe = data.datapipes.map.SequenceWrapper(range(3))
    with pytest.raises(OptionError, match="DataPipe"):
        iter(Ours(pipe, exact=True, device="meta"))
