import torch

from growrl.surgery.analysis.units import Units


def random(units: Units) -> torch.Tensor:
    """The baseline that a criterion has to beat. It does not even prefer dead units."""
    return torch.rand(len(units))
