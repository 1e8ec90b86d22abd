"""A step of your own: shrink the weights and add noise, so that the network can learn anew.

growrl train --env breakout --frames 200k --schedule.plan examples.own_step:ShrinkAndPerturb
"""

import torch

import growrl


class ShrinkAndPerturb(growrl.Step):
    """Its fields are its settings. It is rolled back if the return falls."""

    factor: float = 0.8
    noise: float = 0.01

    def apply(self, net, context):
        with torch.no_grad():
            for parameter in net.parameters():
                noise = torch.randn(parameter.shape, generator=context.generator)
                parameter.mul_(self.factor).add_(noise.to(parameter), alpha=self.noise)
