"""Q-networks written as people write them, each with the layers that may be pruned."""

import math
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn import functional as F

import growrl
from growrl.agents.networks import ConvQNetwork, MlpQNetwork

ACTIONS = 3
IMAGE = (2, 6, 6)


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 8, 3)
        self.fc = nn.Linear(8 * 16, 12)
        self.out = nn.Linear(12, ACTIONS)

    def forward(self, x):
        x = F.relu(self.conv(x))
        return self.out(F.relu(self.fc(x.view(x.size(0), -1))))


class ChannelsLast(Functional):
    def forward(self, x):
        x = F.relu(self.conv(x)).permute(0, 2, 3, 1).flatten(1)
        return self.out(F.relu(self.fc(x)))


class HardCodedFlatten(Functional):
    def forward(self, x):
        return self.out(F.relu(self.fc(F.relu(self.conv(x)).view(-1, 128))))


def nested():
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(2, 8, 3), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        nn.Flatten(),
        nn.Sequential(nn.Linear(32, 12), nn.ReLU(inplace=True), nn.Linear(12, ACTIONS)),
    )


def head(inputs, units, outputs):
    return nn.Sequential(nn.Linear(inputs, units), nn.ReLU(), nn.Linear(units, outputs))


class Dueling(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(5, 12)
        self.value = head(12, 8, 1)
        self.advantage = head(12, 8, ACTIONS)

    def forward(self, x):
        x = F.relu(self.trunk(x))
        advantage = self.advantage(x)
        return self.value(x) + advantage - advantage.mean(1, keepdim=True)


class ChunkedDueling(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(5, 16)
        self.value = nn.Linear(8, 1)
        self.advantage = nn.Linear(8, ACTIONS)

    def forward(self, x):
        left, right = F.relu(self.fc(x)).chunk(2, dim=1)
        return self.value(left) + self.advantage(right)


class UnknownNoisyLinear(nn.Module):
    def __init__(self, inputs, units):
        super().__init__()
        self.inputs, self.units = inputs, units
        bound = 1 / math.sqrt(inputs)
        self.weight_mu = nn.Parameter(torch.empty(units, inputs).uniform_(-bound, bound))
        self.weight_sigma = nn.Parameter(torch.full((units, inputs), 0.5 * bound))
        self.bias_mu = nn.Parameter(torch.empty(units).uniform_(-bound, bound))
        self.register_buffer("weight_noise", torch.randn(units, inputs))

    def forward(self, x):
        noise = self.weight_sigma * self.weight_noise if self.training else 0
        return F.linear(x, self.weight_mu + noise, self.bias_mu)


class NoisyLinear(UnknownNoisyLinear):
    pass


growrl.register_layer(
    NoisyLinear,
    outputs={"weight_mu": 0, "weight_sigma": 0, "weight_noise": 0, "bias_mu": 0},
    inputs={"weight_mu": 1, "weight_sigma": 1, "weight_noise": 1},
    output_size="units",
    input_size="inputs",
)


def noisy(kind):
    layers = [nn.Linear(5, 12), nn.Linear(12, 10), kind(10, 8), kind(8, ACTIONS)]
    return nn.Sequential(*[m for layer in layers for m in (layer, nn.ReLU())][:-1])


def normalised(norm):
    return nn.Sequential(nn.Conv2d(2, 8, 3), norm, nn.ReLU(), nn.Flatten(), *head(128, 12, ACTIONS))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(2, 6, 3)
        self.first = nn.Conv2d(6, 8, 3, padding=1)
        self.second = nn.Conv2d(8, 6, 3, padding=1)
        self.out = nn.Linear(6 * 16, ACTIONS)

    def forward(self, x):
        x = F.relu(self.stem(x))
        x = x + self.second(F.relu(self.first(x)))
        return self.out(F.relu(x).flatten(1))


class Concatenation(nn.Module):
    def __init__(self):
        super().__init__()
        self.left = nn.Conv2d(2, 6, 3)
        self.right = nn.Linear(72, 10)
        self.out = nn.Linear(6 * 16 + 72 + 10, ACTIONS)

    def forward(self, x):
        flat = x.flatten(1)
        parts = [F.relu(self.left(x)).flatten(1), flat, F.relu(self.right(flat))]
        return self.out(torch.cat(parts, dim=1))


def grouped():
    return nn.Sequential(
        nn.Conv2d(2, 8, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(8, 12, 3, groups=2),
        nn.ReLU(),
        nn.Conv2d(12, 12, 3, groups=12),
        nn.PReLU(12),
        nn.Flatten(),
        nn.Linear(48, ACTIONS),
    )


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(5, 12)
        self.policy = head(12, 8, ACTIONS)
        self.value = nn.Linear(12, 1)

    def forward(self, x):
        x = torch.tanh(self.trunk(x))
        return self.policy(x), self.value(x.detach())


class CalledTwice(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(5, 10)
        self.again = nn.Linear(10, 10)
        self.out = nn.Linear(10, ACTIONS)

    def forward(self, x):
        x = F.relu(self.fc(x))
        return self.out(F.relu(self.again(F.relu(self.again(x)))))


def stack(bias=True):
    sizes = [(5, 8), (8, 8), (8, 8), (8, 10), (10, ACTIONS)]
    layers = [m for pair in sizes for m in (nn.Linear(*pair, bias=bias), nn.LeakyReLU(0.2))]
    return nn.Sequential(*layers[:-1])


def tied():
    net = stack()
    net[4].weight = net[2].weight
    return net


def frozen():
    net = stack()
    net[2].requires_grad_(False)
    return net


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(5, 6)
        self.gru = nn.GRU(6, 7, batch_first=True)
        self.out = head(7, 10, ACTIONS)

    def forward(self, x):
        states, _ = self.gru(F.relu(self.embed(x)))
        return self.out(states[:, -1])


class TupleInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 6, 3)
        self.fc = nn.Linear(5, 8)
        self.out = nn.Linear(6 * 16 + 8, ACTIONS)

    def forward(self, image, vector):
        parts = [F.relu(self.conv(image)).flatten(1), F.relu(self.fc(vector))]
        return self.out(torch.cat(parts, 1))


class DictInput(TupleInput):
    def forward(self, observation):
        q = super().forward(observation["image"], observation["vector"])
        return {"q": q, "value": q.max(1).values}


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(5, 12)
        self.up = nn.Linear(12, 8)
        self.down = nn.Linear(12, 8)
        self.out = nn.Linear(8, ACTIONS)

    def forward(self, x):
        features = F.relu(self.fc(x))
        if x.sum() > 0:
            return self.out(F.relu(self.up(features)))
        return self.out(F.relu(self.down(features)))


def sequence():
    return nn.Sequential(nn.Conv1d(4, 8, 2), nn.ReLU(), nn.Flatten(), *head(32, 10, ACTIONS))


@dataclass(frozen=True)
class Case:
    make: object
    shape: object
    prunable: str
    """The layers whose units can be removed, separated by spaces."""
    left_alone: dict = field(default_factory=dict)
    """Layers that `wrap` must warn of, with a word of the reason."""
    dtype: torch.dtype = torch.float32
    normalised: bool = False

    def build(self, seed=0):
        """A fresh network that is not wrapped."""
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return self.make().to(torch.float64 if self.dtype is torch.float64 else torch.float32)

    def inputs(self, n, seed=0):
        """A batch of `n`, as `wrap` takes it."""
        generator = torch.Generator().manual_seed(seed)

        def draw(shape):
            values = torch.randn(n, *shape, generator=generator)
            return values > 0.5 if self.dtype is torch.bool else values.to(self.dtype)

        if isinstance(self.shape, dict):
            return {key: draw(shape) for key, shape in self.shape.items()}
        return tuple(map(draw, self.shape)) if isinstance(self.shape, list) else draw(self.shape)


ZOO = {
    "functional": Case(Functional, IMAGE, "conv fc"),
    "channels_last": Case(ChannelsLast, IMAGE, "conv fc"),
    "nested": Case(nested, IMAGE, "0.0 2.0"),
    "dueling": Case(Dueling, (5,), "trunk value.0 advantage.0"),
    "chunked_dueling": Case(ChunkedDueling, (5,), "fc"),
    "noisy": Case(lambda: noisy(NoisyLinear), (5,), "0 2 4"),
    "noisy_unregistered": Case(
        lambda: noisy(UnknownNoisyLinear),
        (5,),
        "0",
        {"2": "feeds", "4": "register", "6": "register"},
    ),
    "layer_norm": Case(lambda: normalised(nn.LayerNorm([8, 4, 4])), IMAGE, "0 4", normalised=True),
    "batch_norm": Case(lambda: normalised(nn.BatchNorm2d(8)), IMAGE, "0 4"),
    "group_norm": Case(lambda: normalised(nn.GroupNorm(2, 8)), IMAGE, "0 4", normalised=True),
    "dropout": Case(lambda: normalised(nn.Dropout(0.2)), IMAGE, "0 4"),
    "residual": Case(Residual, IMAGE, "stem first second"),
    "concatenation": Case(Concatenation, IMAGE, "left right"),
    "grouped": Case(grouped, IMAGE, "0 2"),
    "two_heads": Case(TwoHeads, (5,), "trunk policy.0"),
    "called_twice": Case(CalledTwice, (5,), "fc again"),
    "tied": Case(tied, (5,), "6", {"0": "feeds", "2": "tied", "4": "tied"}),
    "frozen": Case(frozen, (5,), "4 6", {"0": "feeds", "2": "frozen"}),
    "no_bias": Case(lambda: stack(bias=False), (5,), "0 2 4 6"),
    "gru": Case(Recurrent, (4, 5), "out.0", {"embed": "feeds", "gru": "GRU"}),
    "tuple_input": Case(TupleInput, [IMAGE, (5,)], "conv fc"),
    "dict_input": Case(DictInput, {"image": IMAGE, "vector": (5,)}, "conv fc"),
    "hard_coded_flatten": Case(HardCodedFlatten, IMAGE, "fc", {"conv": "written into forward"}),
    "branching": Case(Branching, (5,), "fc up down"),
    "float64": Case(Functional, IMAGE, "conv fc", dtype=torch.float64),
    "conv1d": Case(sequence, (4, 5), "0 3"),
    "built_in_conv": Case(
        lambda: ConvQNetwork((6, 6, 2), ACTIONS, 8, 12, 4),
        (6, 6, 2),
        "conv bottleneck hidden",
        dtype=torch.bool,
    ),
    "built_in_mlp": Case(lambda: MlpQNetwork((5,), ACTIONS, (12, 8)), (5,), "hidden.0 hidden.1"),
}
