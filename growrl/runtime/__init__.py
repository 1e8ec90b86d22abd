"""Runs an exported policy with numpy and safetensors alone."""

from growrl.runtime.policy import Policy, load_policy

__all__ = ["Policy", "load_policy"]
