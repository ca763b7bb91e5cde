"""The drop-in's seeds and saved generators."""

import random
import time

import numpy as np
import pytest
from support import Computed, count_warnings, noise, run_script
from torch_support import Ours, both_give, needs, torch

from shmloader import OptionError
from shmloader import transforms as T

from torchvision import datasets, transforms as v1  # isort: skip

data = torch.utils.data


def test_initial_seed_fits_an_int64():
    seeds = torch.cat(list(Ours(Computed(32, lambda i: torch.tensor(torch.initial_seed())))))
    assert len(seeds.unique()) == 32


@pytest.mark.parametrize(
    "init",
    [lambda w: random.seed(7), lambda w: np.random.seed(7 + w), lambda w: torch.manual_seed(7)],
)
def test_a_fixed_seed_in_worker_init_fn_draws_one_warning(init):
    with pytest.warns(UserWarning, match="worker_init_fn sets has no effect") as said:
        list(Ours(range(8), num_workers=2, worker_init_fn=init))
    assert count_warnings(said, "worker_init_fn") == 1


@pytest.mark.parametrize(
    "init",
    [
        lambda w: np.random.seed(torch.initial_seed() % 2**32),
        lambda w: random.seed(data.get_worker_info().seed),
        lambda w: np.random.seed(np.random.get_state()[1][0] + w),
    ],
)
def test_a_seed_that_is_derived_from_the_workers_draws_none(init):
    assert len(list(Ours(range(4), num_workers=1, worker_init_fn=init))) == 4


def test_a_worker_init_fn_that_hangs_is_reported():
    options = dict(worker_init_fn=lambda _: time.sleep(60), sample_timeout=0.2)
    with pytest.raises(UserWarning, match="worker_init_fn has not returned after"):
        list(Ours(range(4), num_workers=1, **options))


def test_reseeding_torch_around_our_steps_draws_a_warning():
    image, crop = noise(20, 20), T.Compose([T.RandomCrop(4), T.ToTensor()])

    def pair(i):
        return [(torch.manual_seed(i), crop(image))[1] for _ in range(2)]

    with pytest.warns(UserWarning, match=r"pair calls torch.manual_seed\(\)"):
        list(Ours(Computed(4, pair), num_workers=1))


def test_torchvisions_steps_follow_a_seed_that_a_users_step_sets(folder):
    def reseed(image):
        torch.manual_seed(image.width)
        return image

    dataset = datasets.ImageFolder(folder, v1.Compose([reseed, v1.RandomCrop(8), v1.ToTensor()]))
    both_give(dataset, batch_size=4, draws=True)


@pytest.mark.parametrize(
    "damage",
    [
        dict(generators={}),
        dict(generators={"global": 5}),
        dict(generators={"global": "eJwDAAAAAAE="}),
        dict(generators={"global": "eJxz"}),
        dict(generators=[]),
        dict(sampler_epoch="3"),
        dict(sampler=None),
        dict(batches=11),
        dict(seed=None),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(damage):
    loader = Ours(range(20), 2, shuffle=True)
    next(iter(loader))
    with pytest.raises(OptionError, match="state"):
        loader.load_state_dict(loader.state_dict() | damage)
    assert len(list(loader)) == 10


def test_loading_the_state_of_a_stream_says_that_it_starts_again():
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(range(4))

    loader = Ours(Stream())
    with pytest.warns(UserWarning, match="IterableDataset cannot be resumed"):
        loader.load_state_dict(loader.state_dict())


@pytest.mark.slow
def test_lightnings_worker_seeds_and_predict_keep_the_cache(folder):
    needs("lightning")
    run_script(
        """
        import logging, lightning
        from torchvision import datasets, transforms as v1
        from torch_support import Ours, torch
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        class Model(lightning.LightningModule):
            def predict_step(self, batch):
                return batch[1]
        lightning.seed_everything(1, workers=True)
        steps = v1.Compose([v1.Resize((8, 8)), v1.ToTensor()])
        dataset = datasets.ImageFolder(sys.argv[1], steps)
        trainer = lightning.Trainer(accelerator="cpu", barebones=True)
        labels = trainer.predict(Model(), Ours(dataset, 4, num_workers=1, cache="8MB"))
        assert torch.cat(labels).tolist() == dataset.targets
        """,
        folder,
    )
