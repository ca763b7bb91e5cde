"""Four training loops that know nothing of shmloader. Usage: framework_loops.py IMAGES OUT."""

import os
import random
import sys

import accelerate
import lightning
import numpy as np
import timm.data
import torch
import transformers
from PIL import Image
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchvision import datasets
from torchvision import transforms as T

ROOT, OUT = sys.argv[1:]
RANKS = int(os.environ.get("WORLD_SIZE", 1))


class Photos(torch.utils.data.Dataset):
    """It draws from the generators of torch, NumPy and Python."""

    def __init__(self):
        self.samples = datasets.ImageFolder(ROOT).samples
        steps = [T.RandomResizedCrop(16), T.RandomHorizontalFlip(), T.ToTensor()]
        self.transform = T.Compose([*steps, T.Normalize([0.5] * 3, [0.25] * 3)])

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        image = self.transform(Image.open(path).convert("RGB"))
        return {"images": image * random.random() + np.random.rand(), "labels": label}


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.dropout = torch.nn.Linear(3 * 16 * 16, 3), torch.nn.Dropout()

    def forward(self, images, labels):
        return {"loss": cross_entropy(self.layer(self.dropout(images.flatten(1))), labels)}


def photos(name):
    return type(name, (Photos,), {})()


def with_accelerate(network):
    accelerator = accelerate.Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(
        network,
        torch.optim.SGD(network.parameters(), 0.01),
        DataLoader(photos("ForAccelerate"), 4, shuffle=True, num_workers=2),
    )
    for batches in (accelerator.skip_first_batches(loader, 1), loader):
        for batch in batches:
            optimizer.zero_grad()
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()


def with_timm(network):
    model = torch.nn.parallel.DistributedDataParallel(network) if RANKS > 1 else network
    optimizer = torch.optim.SGD(network.parameters(), 0.01)
    options = dict(auto_augment="rand-m9", re_prob=0.5, device=torch.device("cpu"), num_workers=2)
    dataset = timm.data.create_dataset("", ROOT)
    loader = timm.data.create_loader(
        dataset, (3, 16, 16), 4, True, distributed=RANKS > 1, **options
    )
    for epoch in range(2):
        if RANKS > 1:
            loader.sampler.set_epoch(epoch)
        for images, labels in loader:
            optimizer.zero_grad()
            model(images, labels)["loss"].backward()
            optimizer.step()


def with_trainer(network):
    options = dict(use_cpu=True, report_to=[], save_strategy="no", eval_strategy="epoch")
    options |= dict(num_train_epochs=2, per_device_train_batch_size=4, dataloader_num_workers=2)
    arguments = transformers.TrainingArguments(OUT, **options)
    parts = dict(train_dataset=photos("ForTrainer"), eval_dataset=photos("ForTrainerEval"))
    transformers.Trainer(network, arguments, **parts).train()


def with_lightning(network):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network

        def training_step(self, batch):
            return self.network(**batch)["loss"]

        def validation_step(self, batch):
            self.network(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    lightning.seed_everything(0, workers=True)
    loader = DataLoader(photos("ForLightning"), 4, True, num_workers=2, persistent_workers=True)
    validation = DataLoader(photos("ForLightningEval"), 4)
    module = Module()
    for _ in range(2):  # the persistent workers are replaced in between
        options = dict(accelerator="cpu", devices=RANKS, max_epochs=2, barebones=True)
        lightning.Trainer(**options).fit(module, loader, validation)


weights = {}
for loop in (with_accelerate, with_timm, with_trainer, with_lightning):
    transformers.set_seed(0)
    loop(network := Network())
    weights[loop.__name__] = network.state_dict()
torch.save(weights, f"{OUT}/{os.environ.get('RANK', 0)}.pt")
