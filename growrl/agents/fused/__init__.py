"""Compiled training for networks whose recorded graph the kernels cover. See docs/speed.md."""

from growrl.agents.fused.distillation import compile_distillation
from growrl.agents.fused.errors import UncoveredError
from growrl.agents.fused.learner import AutoLearner, FusedLearner, greedy_actor

__all__ = ["AutoLearner", "FusedLearner", "UncoveredError", "compile_distillation", "greedy_actor"]
