import torch

from growrl.surgery.analysis.units import Units


def magnitude(units: Units) -> torch.Tensor:
    """The norm of a unit's incoming weights and bias, times that of its outgoing weights.

    Unlike either norm alone, the product stays the same when a ReLU unit is rescaled.
    """
    incoming = torch.cat([units.incoming, units.bias], 1).square().sum(1)
    return (incoming * units.outgoing.square().sum(1)).sqrt().masked_fill(units.dead, -torch.inf)
