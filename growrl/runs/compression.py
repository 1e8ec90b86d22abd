"""Shrinking a trained policy: teach students of several shapes, refine the best, and test one."""

import random
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from growrl import surgery
from growrl.agents.environments import dimensions
from growrl.agents.episodes import EpisodeStream
from growrl.agents.evaluation import Act, Evaluation, evaluate
from growrl.agents.factory import require_memory
from growrl.agents.seeds import EpisodeSeeds, part_seed
from growrl.agents.shapes import Shape, build_student, shapes_within
from growrl.agents.teaching import Classroom, gather
from growrl.errors import GrowrlError
from growrl.policies import load
from growrl.runs.assembly import isolated_torch
from growrl.runs.compression_settings import CompressionSettings
from growrl.runs.results import export_and_test
from growrl.runs.scoring import Score, open_environment, protocol_for, score_actions
from growrl.runs.settings import Settings
from growrl.runtime import load_policy

_REFINED = 2
_FIRST_RATE, _REFINING_RATE = 1.6e-2, 8e-3


@dataclass(frozen=True)
class Candidate:
    """A network after `round` refinements. The teacher has no shape."""

    shape: Shape | None
    round: int
    net: nn.Module
    size: surgery.Size
    validation: Evaluation


@dataclass(frozen=True)
class Compression:
    teacher: Candidate
    students: list[Candidate]  # the best of each shape, the chosen one first
    teacher_test: Score
    student_test: Score
    teaching_frames: int
    validation_frames: int


def compress(
    source: Path,
    settings: CompressionSettings,
    out: Path,
    report: Callable[[Candidate], None] = lambda _: None,
) -> Compression:
    """Write to `out` the student that validates best. `report` hears of each candidate."""
    policy, seed = load_policy(source), settings.seed
    protocol = protocol_for(policy, source, {"env": settings.env} if settings.env else {})
    if settings.target_parameters >= policy.parameters:
        raise GrowrlError(
            f"target_parameters: {source} has only {policy.parameters:,} parameters. Ask for fewer."
        )
    with (
        isolated_torch(Settings(env=protocol.env, seed=seed)),
        closing(open_environment(policy, source, protocol)) as env,
    ):
        actions, example = dimensions(env)[2], torch.tensor(env.reset(seed=0)[0][None])
        own_frames = settings.frames // 5
        frames = settings.frames + settings.rounds * _REFINED * own_frames
        require_memory(3 * frames * example.nbytes, f"frames: {frames:,} states", "Give fewer.")
        shapes = shapes_within(settings.target_parameters, example, actions)
        stream = EpisodeStream(env, EpisodeSeeds(part_seed(seed, "compression"), "training"))
        dice, seen = random.Random(seed), []

        def validated(shape: Shape | None, number: int, net: nn.Module, act: Act) -> Candidate:
            # Every candidate plays the same episodes, so that luck differs less between them.
            seeds, most = EpisodeSeeds(seed, "validation"), settings.validation_episodes
            result = evaluate(act, env, seeds, most, frame_allowance=own_frames)
            seen.append(Candidate(shape, number, surgery.copy_of(net), surgery.size(net), result))
            report(seen[-1])
            return seen[-1]

        teacher = validated(None, 0, surgery.wrap(load(source), example), policy.act)
        room = Classroom(teacher.net, settings.temperature, seed)
        room.add(gather(policy.act, stream, actions, settings.frames, dice))
        nets = {s: build_student(s, example, actions, part_seed(seed, str(s))) for s in shapes}
        acts: dict[Shape, Act] = {}
        played = settings.frames
        for number in range(settings.rounds + 1):
            if number:
                shapes = [c.shape for c in _ranked(seen[1:])[:_REFINED] if c.shape]
                for shape in shapes:
                    room.add(gather(acts[shape], stream, actions, own_frames, dice))
                played += len(shapes) * own_frames
            for shape in shapes:
                rate = _REFINING_RATE if number else _FIRST_RATE
                acts[shape] = room.teach(nets[shape], settings.steps, rate)
                validated(shape, number, nets[shape], acts[shape])

        students, checked = _ranked(seen[1:]), sum(c.validation.frames for c in seen)
        info: dict[str, Any] = {
            key: policy.info[key] for key in ("actions", "frames", "seed") if key in policy.info
        }
        info["compression"] = {"frames": played, "validation_frames": checked, "seed": seed}
        student_test = export_and_test(students[0].net, out, info, env, protocol)
        teacher_test = score_actions(policy.act, env, protocol)
    return Compression(teacher, students, teacher_test, student_test, played, checked)


def _ranked(candidates: list[Candidate]) -> list[Candidate]:
    """Each shape's best candidate, the best first. Among equals the later has seen more."""
    best: dict[Shape | None, Candidate] = {}
    for candidate in sorted(candidates, key=lambda c: (-c.validation.mean, -c.round)):
        best.setdefault(candidate.shape, candidate)
    return list(best.values())
