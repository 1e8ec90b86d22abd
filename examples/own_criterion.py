r"""A criterion of your own: prune the units whose signal varies least from state to state.

growrl train --env breakout --frames 200k --strategy prune \
    --schedule.criterion examples.own_criterion:least_varying
"""

import torch


def least_varying(units) -> torch.Tensor:
    """One score for each unit. The lowest go first."""
    spread = units.activations.std(dim=0)  # activations: (states, units)
    return spread * units.outgoing.norm(dim=1)  # outgoing: (units, fan_out)


least_varying.needs = ("batches",)  # optional: a tracker without batches is refused at once
