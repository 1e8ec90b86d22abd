"""Compiled training, for networks that only compute a graph which the kernels cover."""

from growrl.agents.fused.distillation import LogitLearner, descend
from growrl.agents.fused.errors import UncoveredError
from growrl.agents.fused.learner import AutoLearner, FusedLearner, compiled_outputs, greedy_actor

__all__ = [
    "AutoLearner",
    "FusedLearner",
    "LogitLearner",
    "UncoveredError",
    "compiled_outputs",
    "descend",
    "greedy_actor",
]
