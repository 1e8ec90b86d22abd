"""A fair match between the best-validated network and the latest one.

The best of many short validations is often an early network that was lucky. So before it teaches
or is exported, it has to beat the latest network on episodes that played no part in choosing it.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from growrl import surgery
from growrl.agents.environments import Environment, dimensions
from growrl.agents.fused import greedy_actor
from growrl.agents.layers import as_policy
from growrl.agents.seeds import REEVALUATION_EPISODE
from growrl.agents.torch_learner import greedy_action
from growrl.evaluation.protocol import Evaluation, Protocol
from growrl.surgery.analysis.calling import placement


@dataclass
class Reevaluation:
    protocol: Protocol
    env: Environment
    episodes: int
    """The validation episodes that each of the two networks plays."""
    compiled: bool = False
    unreported: list[dict[str, Any]] = field(default_factory=list)
    """The events of the matches that the run has yet to log."""

    def latest_wins(self, best: nn.Module, latest: nn.Module, name: str = "latest") -> bool:
        """False, without a match, unless they have one size. The event calls `latest` `name`."""
        sizes = {surgery.count_parameters(net) for net in (best, latest)}
        if len(sizes) > 1 or _same(best, latest):
            return False
        old, new = self._play(best), self._play(latest)
        reason = (
            f"over {len(old.returns)} new episodes the best-validated network scores "
            f"{old.mean:.4g}, and the {name} {new.mean:.4g}; the "
            f"{'latest takes its place' if new.mean > old.mean else 'best-validated stays'}"
        )
        frames = old.frames + new.frames
        self.unreported.append({"kind": "playoff", "reason": reason, "validation_frames": frames})
        return new.mean > old.mean

    def _play(self, net: nn.Module) -> Evaluation:
        policy = as_policy(net)
        act = (
            greedy_actor(policy, *dimensions(self.env)[:2])
            if self.compiled
            else partial(greedy_action, policy, placement(policy)[0])
        )
        return self.protocol.play_validation(
            act, self.env, self.episodes, first=REEVALUATION_EPISODE
        )


def _same(one: nn.Module, other: nn.Module) -> bool:
    ours, theirs = one.state_dict(), other.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)
