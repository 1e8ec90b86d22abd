r"""A dendrite of your own: a cheap one for Linear layers, which scales each unit by its context.

growrl train --env breakout --frames 200k --strategy dendrites --schedule.layers hidden \
    --schedule.kind examples.own_dendrite:LowRankGate
"""

import torch

import growrl


class LowRankGate(growrl.Dendrite):
    """The layer adds `gate * forward(...)` to its output, with a gate that starts at zero."""

    def build(self, layer):
        self.down = torch.nn.Linear(layer.in_features, 2)
        self.up = torch.nn.Linear(2, layer.out_features)

    def forward(self, x, output, earlier):
        return output * torch.tanh(self.up(self.down(x)))
