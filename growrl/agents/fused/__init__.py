"""Compiled training for the built-in networks. See docs/speed.md."""

from growrl.agents.fused.coverage import skip_reason
from growrl.agents.fused.distillation import compile_distillation
from growrl.agents.fused.learner import AutoLearner, FusedLearner, greedy_actor

__all__ = ["AutoLearner", "FusedLearner", "compile_distillation", "greedy_actor", "skip_reason"]
