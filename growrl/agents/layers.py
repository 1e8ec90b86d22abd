"""Layers that change how a built-in network learns, and their removal from a finished policy."""

import math
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from growrl import surgery

_INITIAL_NOISE = 0.5


class NoisyLinear(nn.Module):
    """`layer` with learned, factorised Gaussian noise (Fortunato et al. 2018), drawn in each call.

    In eval mode there is no noise.
    """

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        sigma = _INITIAL_NOISE / math.sqrt(layer.in_features)
        self.weight_sigma = nn.Parameter(torch.full_like(layer.weight, sigma))
        self.bias_sigma = nn.Parameter(torch.full_like(layer.bias, sigma))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs = functional.linear(inputs, self.weight, self.bias)
        if not self.training:
            return outputs
        normal = torch.randn(sum(self.weight.shape), dtype=inputs.dtype, device=inputs.device)
        by_unit, by_input = normal.abs().sqrt().copysign(normal).split(list(self.weight.shape))
        # The same as adding sigma * outer(by_unit, by_input) to the weight, without that matrix.
        noise = functional.linear(inputs * by_input, self.weight_sigma, self.bias_sigma)
        return torch.addcmul(outputs, noise, by_unit)

    def without_noise(self) -> nn.Linear:
        layer = nn.Linear(self.weight.shape[1], self.weight.shape[0], device="meta")
        layer.weight, layer.bias = self.weight, self.bias
        return layer


surgery.register_layer(
    NoisyLinear,
    outputs={"weight": 0, "weight_sigma": 0, "bias": 0, "bias_sigma": 0},
    inputs={"weight": 1, "weight_sigma": 1},
)


class DuelingHead(nn.Module):
    """Action values as a state's value plus advantages that are centred within that state."""

    def __init__(self, value: nn.Module, advantage: nn.Module) -> None:
        super().__init__()
        self.value, self.advantage = value, advantage

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        advantages = self.advantage(features)  # (batch, actions)
        values: torch.Tensor = self.value(features) + advantages - advantages.mean(1, keepdim=True)
        return values


class ActorCriticHead(nn.Module):
    """Gives the actions' logits, (batch, actions), and the state's value, (batch, 1)."""

    def __init__(self, actor: nn.Module, critic: nn.Module) -> None:
        super().__init__()
        self.actor, self.critic = actor, critic

    def forward(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.actor(features), self.critic(features)


def make_noisy(net: nn.Module) -> None:
    """Give every linear layer of `net` learned noise."""
    _replace(net, lambda layer: NoisyLinear(layer) if type(layer) is nn.Linear else layer)


def as_policy(net: nn.Module) -> nn.Module:
    """A copy of the wrapped `net` without what only training needs: noise and the critic."""

    def plain(layer: nn.Module) -> nn.Module:
        if isinstance(layer, NoisyLinear):
            return layer.without_noise()
        return layer.actor if isinstance(layer, ActorCriticHead) else layer

    policy = surgery.copy_of(net)
    _replace(policy, plain)
    return policy.eval()


def _replace(module: nn.Module, change: Callable[[nn.Module], nn.Module]) -> None:
    for name, child in list(module.named_children()):
        _replace(child, change)
        setattr(module, name, change(child))
