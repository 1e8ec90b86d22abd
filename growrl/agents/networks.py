"""The built-in Q-networks. Each takes a batch of observations as the environment gives them."""

import math

import torch
from torch import nn
from torch.nn import functional


class ConvQNetwork(nn.Module):
    """3x3 convolution, ReLU, an optional linear 1x1 bottleneck, hidden layer, ReLU, head.

    Maps (batch, height, width, planes), of any dtype, to (batch, actions). With `norm`, the hidden
    layer has a LayerNorm before its ReLU.
    """

    def __init__(
        self,
        observation_shape: tuple[int, ...],
        actions: int,
        channels: int,
        units: int,
        bottleneck: int | None = None,
        norm: bool = False,
    ) -> None:
        super().__init__()
        height, width, planes = observation_shape
        self.conv = nn.Conv2d(planes, channels, kernel_size=3)
        # The empty slots let a student have a bottleneck that its teacher lacks, and no norm.
        self.bottleneck = nn.Conv2d(channels, bottleneck, 1) if bottleneck else nn.Identity()
        self.hidden = nn.Linear((bottleneck or channels) * (height - 2) * (width - 2), units)
        self.norm = nn.LayerNorm(units) if norm else nn.Identity()
        self.head = nn.Linear(units, actions)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        planes = observations.permute(0, 3, 1, 2).to(self.conv.weight.dtype)
        features = self.bottleneck(torch.relu(self.conv(planes))).flatten(1)
        values: torch.Tensor = self.head(torch.relu(self.norm(self.hidden(features))))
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
        features = observations.flatten(1).to(next(self.parameters()).dtype)
        for layer in self.hidden:
            features = torch.relu(layer(features))
        values: torch.Tensor = self.head(features)
        return values


class AtariQNetwork(nn.Module):
    """Three convolutions and a hidden layer, each with LayerNorm and ReLU, then a `stream`.

    Maps (batch, frames, height, width) bytes to (batch, actions).
    """

    def __init__(
        self,
        observation_shape: tuple[int, ...],
        actions: int,
        channels: tuple[int, ...],
        units: int,
    ) -> None:
        super().__init__()
        planes, height, width = observation_shape
        self.convs = nn.Sequential()
        for count, (side, stride) in zip(channels, ((8, 4), (4, 2), (3, 1)), strict=True):
            height, width = (height - side) // stride + 1, (width - side) // stride + 1
            self.convs += nn.Sequential(
                nn.Conv2d(planes, count, side, stride),
                nn.LayerNorm([count, height, width]),
                nn.ReLU(),
            )
            planes = count
        self.hidden = nn.Sequential(
            nn.Linear(planes * height * width, units), nn.LayerNorm(units), nn.ReLU()
        )
        self.head = stream(units, actions)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        frames = observations.to(next(self.parameters()).dtype) / 255
        values: torch.Tensor = self.head(self.hidden(self.convs(frames).flatten(1)))
        return values


class PixelQNetwork(nn.Module):
    """Three convolutions that each halve the screen, a hidden layer with LayerNorm, and a head.

    Maps (batch, frames, height, width) bytes to (batch, actions). It is made for small screens and
    a CPU. Standardising each stack brings the background near zero, so that what moves stands out.
    """

    def __init__(
        self,
        observation_shape: tuple[int, ...],
        actions: int,
        channels: tuple[int, ...],
        units: int,
    ) -> None:
        super().__init__()
        planes, height, width = observation_shape
        self.convs = nn.ModuleList()
        for count, side in zip(channels, (4, 3, 3), strict=True):
            self.convs.append(nn.Conv2d(planes, count, side, stride=2))
            planes, height, width = count, (height - side) // 2 + 1, (width - side) // 2 + 1
        self.hidden = nn.Linear(planes * height * width, units)
        self.norm = nn.LayerNorm(units)
        self.head = nn.Linear(units, actions)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        frames = observations.to(self.norm.weight.dtype)
        features = functional.layer_norm(frames, frames.shape[1:])
        for conv in self.convs:
            features = torch.relu(conv(features))
        values: torch.Tensor = self.head(torch.relu(self.norm(self.hidden(features.flatten(1)))))
        return values


def stream(units: int, outputs: int) -> nn.Module:
    """A layer of `units` with LayerNorm and ReLU, and a plain one for the outputs."""
    return nn.Sequential(
        nn.Linear(units, units), nn.LayerNorm(units), nn.ReLU(), nn.Linear(units, outputs)
    )
