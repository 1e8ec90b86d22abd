"""The built-in Q-networks. Each takes a batch of observations as the environment gives them."""

import math

import torch
from torch import nn


class ConvQNetwork(nn.Module):
    """3x3 convolution, ReLU, an optional linear 1x1 bottleneck, hidden layer, ReLU, head.

    Maps (batch, height, width, planes), of any dtype, to (batch, actions).
    """

    def __init__(
        self,
        observation_shape: tuple[int, ...],
        actions: int,
        channels: int,
        units: int,
        bottleneck: int | None = None,
    ) -> None:
        super().__init__()
        height, width, planes = observation_shape
        self.conv = nn.Conv2d(planes, channels, kernel_size=3)
        # The empty slot lets distillation give a bottleneck to a network that began without one.
        self.bottleneck = nn.Conv2d(channels, bottleneck, 1) if bottleneck else nn.Identity()
        self.hidden = nn.Linear((bottleneck or channels) * (height - 2) * (width - 2), units)
        self.head = nn.Linear(units, actions)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        planes = observations.permute(0, 3, 1, 2).to(self.conv.weight.dtype)
        features = self.bottleneck(torch.relu(self.conv(planes))).flatten(1)
        values: torch.Tensor = self.head(torch.relu(self.hidden(features)))
        return values


class MlpQNetwork(nn.Module):
    """Hidden layers with ReLU on the flattened observation, then a head.

    Maps (batch, ...), of any dtype, to (batch, actions).
    """

    def __init__(
        self, observation_shape: tuple[int, ...], actions: int, units: tuple[int, ...]
    ) -> None:
        super().__init__()
        inputs = (math.prod(observation_shape), *units[:-1])
        self.hidden = nn.ModuleList(nn.Linear(*pair) for pair in zip(inputs, units, strict=True))
        self.head = nn.Linear(units[-1], actions)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        features = observations.flatten(1).to(self.head.weight.dtype)
        for layer in self.hidden:
            features = torch.relu(layer(features))
        values: torch.Tensor = self.head(features)
        return values
