"""The shapes of real training scripts, and their checkpoints."""

import gc
import itertools
import json
import zipfile

import numpy as np
import pytest
from support import Computed, run_script, workers
from torch_support import Ours, assert_same, needs, torch

from shmloader import DatasetError

from torchvision import datasets, transforms  # isort: skip

data = torch.utils.data


def noisy(size=23):
    return Computed(size, lambda i: (torch.rand(2), i))


def test_mixup_in_collate_fn():
    def mixup(rows):
        images, labels = data.default_collate(rows)
        share, targets = np.random.beta(1, 1), torch.eye(12)[labels]
        return [share * x + (1 - share) * x.roll(1, 0) for x in (images, targets)]

    dataset = Computed(12, lambda i: (torch.full((3, 30, 30), float(i)), i))
    batches = list(Ours(dataset, 4, True, num_workers=2, collate_fn=mixup))
    for images, targets in batches:
        assert_same(images[:, 0, 0, 0], targets @ torch.arange(12.0), 1e-5)
    assert len({float(targets.max()) for _, targets in batches}) == 3


def test_an_endless_sampler_with_only_the_iterator_kept():
    drawn = []

    def endless():
        for number in itertools.count():
            drawn.append(number)
            yield number % 5

    loader = Ours(noisy(5), 2, sampler=endless(), num_workers=2)
    assert not drawn
    batches = iter(loader)
    del loader
    gc.collect()
    assert [int(next(batches)[1][0]) for _ in range(50)] == [2 * n % 5 for n in range(50)]
    assert len(drawn) <= 2 * (50 + 7)
    del batches
    assert not workers()


def test_with_no_workers_a_sampler_sees_every_step_before_it_is_asked_again():
    history = []
    for batch in Ours(range(9), sampler=(len(history) for _ in range(4))):
        history.append(int(batch))
    assert history == [0, 1, 2, 3]


def test_a_lazily_opened_zip(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for number in range(300):
            archive.writestr(str(number), str(number) * 999)

    class Zipped:
        archive = None

        def __len__(self):
            return 300

        def __getitem__(self, i):
            self.archive = self.archive or zipfile.ZipFile(tmp_path / "a.zip")
            return self.archive.read(str(i)) == str(i).encode() * 999

    loader = Ours(dataset := Zipped(), 3, True, num_workers=3)
    assert all(batch.all() for _ in range(2) for batch in loader) and dataset.archive is None


def test_set_epoch_with_persistent_workers():
    sampler = data.DistributedSampler(range(23), 2, 0)
    with Ours(noisy(), 4, sampler=sampler, num_workers=2, persistent_workers=True) as loader:
        next(iter(loader))
        pids = {process.pid for process in workers()}
        for epoch in (3, 1, 4):
            sampler.set_epoch(epoch)
            assert torch.cat([y for _, y in loader]).tolist() == list(sampler)
        assert pids and {process.pid for process in workers()} >= pids


def seeded():
    return torch.Generator().manual_seed(5)


SAMPLERS = {
    "sequential": dict,
    "shuffle": lambda: dict(shuffle=True),
    "generator": lambda: dict(shuffle=True, generator=seeded()),
    "two generators": lambda: dict(
        sampler=data.RandomSampler(range(23), True, 23, seeded()), generator=seeded()
    ),
    "weighted": lambda: dict(sampler=data.WeightedRandomSampler(range(23), 23)),
    "subset": lambda: dict(sampler=data.SubsetRandomSampler(range(23))),
    "distributed": lambda: dict(sampler=data.DistributedSampler(range(23), 1, 0)),
}


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("stop", [2, 6, 9])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_resumed_run_gives_the_bytes_of_an_unbroken_one(folder, sampler, stop, persistent):
    def run(loader, first):
        for epoch in range(first, 3):
            getattr(loader.sampler, "set_epoch", int)(epoch)
            for batch in loader:
                yield batch, torch.rand(1)  # as dropout would

    def make(num_workers):
        steps = transforms.Compose([transforms.RandomResizedCrop(8), transforms.ToTensor()])
        dataset = datasets.ImageFolder(folder, steps) if stop == 9 else noisy()
        keeps = persistent and num_workers > 0
        return Ours(
            dataset, 4, num_workers=num_workers, persistent_workers=keeps, **SAMPLERS[sampler]()
        )

    torch.manual_seed(0)
    with make(1) as loader:
        steps = run(loader, 0)
        list(itertools.islice(steps, stop))
        state, generator = json.dumps(loader.state_dict()), torch.get_rng_state()
        rest = list(steps)
    assert len(state) < 9000
    with make(2 * persistent) as loader:
        loader.load_state_dict(json.loads(state))
        assert loader.state_dict() == json.loads(state)
        torch.set_rng_state(generator)
        assert_same(list(run(loader, stop // 6)), rest)


def test_the_interrupted_epoch_needs_nothing_but_the_state_and_loads_no_sample_again():
    loaded = []
    dataset = Computed(23, lambda i: loaded.append(i) or (torch.rand(2), i))
    batches = iter(first := Ours(dataset, 4, True))
    next(batches), next(batches)
    state, rest = first.state_dict(), list(batches)
    (second := Ours(dataset, 4, True)).load_state_dict(state)
    iter(second)  # frameworks make one and drop it
    assert_same(list(second), rest)
    assert len(loaded) == 23 + 15 and len(list(second)) == 6


def test_one_ranks_state_serves_another():
    def make(rank):
        torch.manual_seed(0)
        return Ours(noisy(), 2, sampler=data.DistributedSampler(range(23), 2, rank))

    runs = []
    for rank in range(2):
        (loader := make(rank)).sampler.set_epoch(4)
        next(batches := iter(loader))
        runs.append((loader.state_dict(), list(batches)))
    (loader := make(1)).load_state_dict(runs[0][0])
    assert_same(list(loader), runs[1][1])
    loader.load_state_dict(runs[0][0])
    loader.sampler.set_epoch(5)
    assert len(list(loader)) == 6


def test_other_samplers_never_make_a_state_raise():
    def make(batch_size=2):
        return Ours(noisy(), batch_size, sampler=itertools.cycle(range(23)))

    next(iter(first := make()))
    (second := make()).load_state_dict(json.loads(json.dumps(first.state_dict())))
    with pytest.warns(UserWarning, match="passed over"):
        assert next(iter(second))[1].tolist() == [2, 3]
    (third := make(3)).load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match="afresh"):
        assert next(iter(third))[1].tolist() == [0, 1, 2]
    with pytest.raises(DatasetError, match="another dataset"):
        Ours(noisy(24)).load_state_dict(first.state_dict())


def test_lightning_fits_and_resumes(tmp_path):
    needs("lightning")
    run_script(
        """
        import logging
        import lightning
        from torch_support import Ours, torch
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer, self.seen = torch.nn.Linear(2, 1), {}
            def training_step(self, batch, _):
                self.seen.setdefault(self.current_epoch, []).extend(batch[1].tolist())
                return self.layer(batch[0]).sum()
            def on_train_batch_end(self, *_):
                if self.global_step == 2:
                    self.trainer.save_checkpoint(sys.argv[2])
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)
        def fit(checkpoint=None, **limit):
            loader = Ours(Computed(23, lambda i: (torch.rand(2), i)), 4, True, num_workers=2)
            quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
            quiet |= dict(accelerator="cpu", enable_checkpointing=False)
            trainer = lightning.Trainer(**quiet, **limit)
            trainer.fit(model := Model(), loader, ckpt_path=checkpoint)
            trainer.save_checkpoint(sys.argv[1])
            assert loader.stats().images > 0 and loader.stats().decoders.busy > 0
            return model.seen
        every = list(range(23))
        before = fit(max_epochs=2)
        assert list(map(sorted, before.values())) == [every, every]
        assert [sorted(seen) for seen in fit(sys.argv[1], max_epochs=3).values()] == [every]
        after = fit(sys.argv[2], max_epochs=2)
        assert sorted(before[0][:8] + after[0]) == sorted(after[1]) == every, (before, after)
        """,
        tmp_path / "last.ckpt",
        tmp_path / "step 2.ckpt",
    )


def test_an_accelerate_loop_with_the_loader_kept_out_of_prepare():
    needs("accelerate")
    run_script("""
        from accelerate import Accelerator
        from torch_support import Ours, torch
        warnings.simplefilter("ignore")
        accelerator, model = Accelerator(cpu=True), torch.nn.Linear(2, 1)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        dataset = Computed(23, lambda i: (torch.rand(2), i))
        ranks = accelerator.num_processes, accelerator.process_index
        sampler = torch.utils.data.DistributedSampler(dataset, *ranks)
        loader = Ours(dataset, 4, sampler=sampler, num_workers=2, device=accelerator.device)
        seen = []
        for images, indices in loader:
            accelerator.backward(model(images).sum())
            optimizer.step()
            seen += indices.tolist()
        assert sorted(seen) == list(range(23))
        assert loader.stats().images == 23 and loader.stats().decoders.busy > 0
    """)
