"""Networks as researchers write them. Each is built from `(observation_shape, actions)`."""

import torch
from torch import nn
from torch.nn import functional

import growrl


class Wave(growrl.Dendrite):
    """A kind of dendrite that the kernels do not cover."""

    def forward(self, x, output, earlier):
        return self.drive(x, earlier).sin()


def flat_size(shape, channels):
    return channels * (shape[0] - 2) * (shape[1] - 2)


class Standard(nn.Module):
    def __init__(self, shape, actions, channels=5, units=11):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(shape[2], channels, 3), nn.ReLU(inplace=True))
        self.fc = nn.Linear(flat_size(shape, channels), units)
        self.out = nn.Linear(units, actions)

    def trunk(self, x):
        x = self.features(x.permute(0, 3, 1, 2).float())
        return functional.relu(self.fc(x.reshape(x.size(0), -1)))

    def forward(self, x):
        return self.out(self.trunk(x))


class Functional(nn.Module):
    """No layer objects, height and width swapped, and a flatten with the channels last."""

    def __init__(self, shape, actions):
        super().__init__()
        self.filters = nn.Parameter(0.3 * torch.randn(4, shape[2], 3, 3))
        self.offsets = nn.Parameter(0.3 * torch.randn(4))
        self.hidden = nn.Parameter(0.2 * torch.randn(flat_size(shape, 4), 9))
        self.weight = nn.Parameter(0.3 * torch.randn(actions, 9))
        self.bias = nn.Parameter(torch.zeros(actions))

    def forward(self, x):
        x = functional.conv2d(x.transpose(1, 3).to(torch.float32), self.filters, self.offsets)
        x = x.relu().movedim(1, -1).contiguous().view(len(x), -1)
        return functional.linear((x @ self.hidden).relu(), self.weight, self.bias)


class AsFloat(nn.Module):
    def forward(self, x):
        return x.float()


def planes_first(shape, actions):
    return nn.Sequential(
        AsFloat(),
        nn.Conv2d(shape[0], 3, 3, padding="same", bias=False),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(3 * shape[1] * shape[2], actions),
    )


class TwoStreams(nn.Module):
    """The dueling network of Wang et al. (2016), with a hidden layer in each stream."""

    def __init__(self, shape, actions):
        super().__init__()
        self.conv = nn.Conv2d(shape[2], 4, 3)
        self.value, self.advantage = (
            nn.Sequential(nn.Linear(flat_size(shape, 4), 10), nn.ReLU(), nn.Linear(10, outputs))
            for outputs in (1, actions)
        )

    def forward(self, x):
        x = self.conv(x.permute(0, 3, 1, 2).float()).relu().flatten(1)
        advantage = self.advantage(x)
        return self.value(x).expand_as(advantage) + (advantage - advantage.mean(-1)[:, None])


class Normalized(nn.Module):
    def __init__(self, shape, actions):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(shape[2], 3, 3), nn.LayerNorm([3, shape[0] - 2, shape[1] - 2]), nn.ReLU()),
            nn.Flatten(),
            *(nn.Linear(flat_size(shape, 3), 70), nn.LayerNorm(70), nn.ReLU()),
            *(nn.Linear(70, 20), nn.LayerNorm(20, elementwise_affine=False), nn.ReLU()),
            *(nn.Linear(20, 9), nn.ReLU(), nn.Linear(9, actions)),
        )

    def forward(self, x):
        return self.layers(x.permute(0, 3, 1, 2).float())


class NormalizedChannels(Standard):
    def __init__(self, shape, actions):
        super().__init__(shape, actions)
        self.norm = nn.LayerNorm(5)

    def trunk(self, x):
        x = self.features[0](x.permute(0, 3, 1, 2).float()).permute(0, 2, 3, 1)
        return self.fc(self.norm(x).relu().flatten(1)).relu()


class Residual(nn.Module):
    def __init__(self, shape, actions):
        super().__init__()
        self.register_buffer("spread", torch.linspace(1, 2, shape[0]))
        self.first, self.second = nn.Linear(shape[0], 12), nn.Linear(12, 12)
        self.head = nn.Linear(12, 1 + actions)

    def forward(self, x):
        x = functional.leaky_relu(self.first((x - 0.1) / self.spread), 0.2)
        x = functional.elu(x + functional.silu(-self.second(x)))
        outputs = self.head(functional.softsign(x))
        return outputs[:, :1] + outputs[:, 1:] - outputs[:, 1:].sum(1, keepdim=True) / 3


def two_convolutions(shape, actions):
    return nn.Sequential(
        *(AsFloat(), nn.Conv2d(shape[0], 5, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(5, 11, (3, 2), stride=(2, 1), padding=(1, 0), dilation=(1, 2)), nn.ReLU()),
        *(nn.Conv2d(11, 3, 1, bias=False), nn.Flatten(), nn.Linear(3 * 3 * 4, actions)),
    )


def along_a_line(shape, actions):
    return nn.Sequential(
        nn.Conv1d(shape[0], 3, 4, stride=2), nn.Tanh(), nn.Flatten(), nn.Linear(12, actions)
    )
