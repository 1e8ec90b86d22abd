"""From a torch network to a policy file or ONNX, and back."""

from growrl.policies.exporting import export
from growrl.policies.loading import load

__all__ = ["export", "load"]
