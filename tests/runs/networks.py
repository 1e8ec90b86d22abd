"""Networks as a user would hand them to `--network package.module:factory`."""

import math

import torch
from torch import nn


class Floats(nn.Module):
    def forward(self, observations):
        return observations.float().flatten(1)


def with_dropout(shape, actions):
    layers = nn.Linear(math.prod(shape), 6), nn.ReLU(), nn.Dropout(0.2), nn.Linear(6, actions)
    return nn.Sequential(Floats(), *layers)


def dead(shape, actions):
    hidden = nn.Linear(math.prod(shape), 8)
    nn.init.constant_(hidden.bias, -100)
    return nn.Sequential(Floats(), hidden, nn.ReLU(), nn.Linear(8, actions))


def linear(shape, actions):
    return nn.Sequential(Floats(), nn.Linear(math.prod(shape), actions))


def forgets_to_convert(shape, actions):
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), actions))


class Branching(nn.Module):
    """It takes no arguments, and its `if` keeps it from being exported stand-alone."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(400, 6), nn.Linear(6, 6)

    def forward(self, observations):
        hidden = self.body(observations.float().flatten(1))
        return self.head(torch.relu(hidden) if hidden.sum() > 0 else torch.tanh(hidden))
