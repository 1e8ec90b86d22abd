"""Students learn on standardised observations, and are then made to take the raw ones."""

import torch
from torch import Tensor, nn

from growrl import surgery
from growrl.compression.students import is_grid, is_screens


class Standardiser:
    """By feature, or by plane of a grid. Booleans need none, and Atari networks have their own."""

    def __init__(self, states: Tensor) -> None:
        shape = tuple(states.shape[1:])
        self._needed = states.dtype != torch.bool and not is_screens(shape)
        if self._needed:
            sample = states[:: 1 + states.numel() // 10**7].float()
            axes = (0, 1, 2) if is_grid(shape) else (0,)
            spread, self._mean = torch.std_mean(sample, axes, correction=0)
            self._spread = spread.where(spread > 0, 1)

    def __call__(self, states: Tensor) -> Tensor:
        return (states.float() - self._mean) / self._spread if self._needed else states

    @torch.no_grad()
    def folded_into(self, student: nn.Module) -> nn.Module:
        """A copy that gives for raw states what `student` gives for standardised ones."""
        net = surgery.copy_of(student)
        if self._needed:
            layer = next(m for m in net.modules() if isinstance(m, nn.Conv2d | nn.Linear))
            weight, bias = layer.get_parameter("weight"), layer.get_parameter("bias")
            along_inputs = (-1, *[1] * (weight.ndim - 2))
            weight.div_(self._spread.reshape(along_inputs))
            bias.sub_((weight * self._mean.reshape(along_inputs)).flatten(1).sum(1))
        return net
