"""What a researcher brings: a dataset, a loss, and changes to the model."""

import numpy as np
import torch
from torch import nn

from swinmesh.engine import Classify, Hook


class Blobs:
    """Three classes of very different sizes, each with a colour of its own under the noise."""

    classes = ("red", "green", "blue")

    def __init__(self, count, seed=0):
        self.targets = [(i % 4 == 0) + (i % 12 == 0) for i in range(count)]
        self.seed = seed

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        image = np.random.default_rng([self.seed, index]).integers(0, 200, (18, 20, 3), np.uint8)
        image[..., self.targets[index]] += 50
        return image, self.targets[index]


class Focal(Classify):
    """With a term that is not 0 for filler, which so must never reach it."""

    def __init__(self, gamma=2.0):
        self.gamma = gamma

    def loss(self, logits, targets, images):
        log_p = logits.log_softmax(1)
        focal = -(targets * (1 - log_p.exp()) ** self.gamma * log_p).sum(1)
        return focal + 0.1 * logits.logsumexp(1).square() + 0.01 * images.mean((1, 2, 3))

    def metrics(self, logits, labels, images):
        return {"margin": logits.gather(1, labels[:, None])[:, 0] - logits.mean(1)}


class Adapter(nn.Module):
    def __init__(self, base, rank):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def relu(model):
    for block in model.blocks():
        block.mlp.act = nn.ReLU()


def adapt(model, rank=2):
    """Adapters in the first stage, another activation in all, and a deeper head."""
    relu(model)
    for block in model.stages[0].blocks:
        block.attn.qkv = Adapter(block.attn.qkv, rank)
    width = model.head.in_features
    model.head = nn.Sequential(nn.Linear(width, 7), nn.Tanh(), nn.Linear(7, model.num_classes))
    return model


class Wrapped(nn.Module):
    """A module around the Swin, with parameters and a buffer of its own."""

    def __init__(self, model):
        super().__init__()
        self.colours = nn.Conv2d(3, 3, 1)
        self.register_buffer("prior", torch.randn(model.num_classes))
        self.classifier = nn.Linear(model.head.in_features, model.num_classes)
        model.head = nn.Identity()
        self.backbone = model

    def forward(self, images):
        return self.classifier(self.backbone(self.colours(images))) + self.prior


class FinishAt(Hook):
    def __init__(self, step, rank=None):
        self.step, self.rank = step, rank

    def after_step(self, trainer):
        if trainer.step == self.step and self.rank in (None, trainer.world.rank):
            trainer.finish()
