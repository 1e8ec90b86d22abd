"""The last frames of a run in which a student took over: it learns from its own return."""

from collections.abc import Callable

import torch
from torch import nn

from growrl.agents.fused import UncoveredError
from growrl.agents.layers import as_policy
from growrl.agents.reinforcement import reinforced
from growrl.agents.seeds import part_seed
from growrl.format.encoding import Array
from growrl.runs.assembly import Parts
from growrl.runs.settings import Settings
from growrl.surgery.analysis.calling import action_values
from growrl.tracking.steps.distill import Distill


def refined(
    student: nn.Module, settings: Settings, parts: Parts, notice: Callable[[str], None]
) -> tuple[nn.Module, int]:
    """The policy to export, and the frames that were played for it.

    That is what `student` becomes in `reinforce_frames`, if it then plays better on new episodes.
    """
    teacher, frames = as_policy(parts.tracker.teacher()).cpu(), settings.reinforce_frames

    @torch.no_grad()
    def critic(states: Array) -> Array:
        batches = torch.from_numpy(states).split(512)
        return torch.cat([action_values(teacher, teacher(part)) for part in batches]).numpy()

    temperature = settings.schedule.settings(Distill()).temperature
    seed = part_seed(settings.seed, "reinforcement")
    try:
        net = reinforced(student, critic, parts.validation_env, frames, temperature, seed)
    except UncoveredError as error:
        notice(f"The student cannot learn from its return: {error.reason}.")
        return student, 0
    wins = parts.reevaluation.latest_wins(student, net, "one that learned from its return")
    return net if wins else student, frames
