"""From a torch network to a policy file, ONNX or C, and back."""

from growrl.policies.exporting import export
from growrl.policies.loading import load

__all__ = ["export", "load"]
