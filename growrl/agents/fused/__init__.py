"""Compiled training for the built-in networks. See docs/speed.md."""

from growrl.agents.fused.coverage import obstacle
from growrl.agents.fused.learner import FusedLearner
from growrl.agents.fused.student import FusedStudent, Lesson

__all__ = ["FusedLearner", "FusedStudent", "Lesson", "obstacle"]
