import torch

from growrl.surgery.analysis.units import Units
from growrl.surgery.operations.criteria import needs


@needs("batches")
def activation(units: Units) -> torch.Tensor:
    """A unit's mean absolute value where other layers read it."""
    return units.absolute_activations.mean(0).masked_fill(units.dead, -torch.inf)
