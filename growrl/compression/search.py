"""Shrinking a trained policy: teach students of several shapes, refine the best, and test one."""

import random
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from growrl import surgery
from growrl.agents.environments import dimensions
from growrl.agents.episodes import EpisodeStream, gather
from growrl.agents.evaluation import Act, Evaluation, evaluate
from growrl.agents.factory import require_memory
from growrl.agents.fused import compile_distillation, greedy_actor
from growrl.agents.seeds import EpisodeSeeds, part_seed
from growrl.compression.settings import CompressionSettings
from growrl.compression.sources import read_teacher
from growrl.compression.students import Shape, build_student, shapes_within
from growrl.errors import SettingError
from growrl.files import PathLike, as_path, check_output, search_working_folder
from growrl.options import part_of
from growrl.runs.assembly import isolated_torch
from growrl.runs.display import Display
from growrl.runs.results import export_and_test
from growrl.runs.scoring import PolicyEvaluation, score_actions
from growrl.runs.settings import Settings
from growrl.runs.wording import format_return

_REFINED = 2
_FIRST_RATE, _REFINING_RATE = 1.6e-2, 8e-3
_VALUE_WEIGHT = 0.01  # enough to keep the values' scale, and little of the student's capacity


@dataclass(frozen=True)
class Candidate:
    """A network after `round` refinements. The teacher has no shape."""

    shape: Shape | None
    round: int
    net: nn.Module
    size: surgery.Size
    validation: Evaluation

    @property
    def name(self) -> str:
        return str(self.shape or "teacher")


@dataclass(frozen=True)
class CompressionResult:
    policy_path: Path
    teacher: Candidate
    students: list[Candidate]  # the best of each shape, the chosen one first
    teacher_test: PolicyEvaluation
    student_test: PolicyEvaluation
    teaching_frames: int
    validation_frames: int


def compress(
    source: PathLike | nn.Module,
    *,
    out: PathLike,
    overwrite: bool = False,
    progress: bool = True,
    **given: Any,
) -> CompressionResult:
    """Teach students of several shapes, and write to `out` the one that validates best.

    Args:
        source: A policy file, a run folder, or a module, which needs `env` and is not changed.
        progress: Show each candidate's validation.
        given: `target_parameters`, a count or a share such as "5%", and any other setting that
            `growrl compress --help` lists.
    """
    settings, path = CompressionSettings(**given), as_path(out)
    check_output(path, (".safetensors",), overwrite)
    search_working_folder()
    teacher, seed = read_teacher(source, settings.env), settings.seed
    whole, budget = surgery.count_parameters(teacher.net), settings.target_parameters
    budget = budget if isinstance(budget, int) else part_of(whole, budget)
    if budget >= whole:
        cause = f"the teacher has only {whole:,} parameters."
        raise SettingError("target_parameters", cause, "Ask for fewer.")
    protocol, display = teacher.protocol, Display(progress)
    with (
        isolated_torch(Settings(env=protocol.env, seed=seed)),
        closing(protocol.make_environment()) as env,
    ):
        observation, dtype, actions = dimensions(env)
        example = torch.tensor(env.reset(seed=0)[0][None])
        own_frames = settings.frames // 5
        frames = settings.frames + settings.rounds * _REFINED * own_frames
        require_memory(3 * frames * example.nbytes, f"frames: {frames:,} states", "Give fewer.")
        shapes = shapes_within(budget, example, actions)
        stream = EpisodeStream(env, EpisodeSeeds(part_seed(seed, "compression"), "training"))
        dice, seen = random.Random(seed), []

        def validated(shape: Shape | None, number: int, net: nn.Module, act: Act) -> Candidate:
            # Every candidate plays the same episodes, so that luck differs less between them.
            seeds, most = EpisodeSeeds(seed, "validation"), settings.validation_episodes
            result = evaluate(act, env, seeds, most, frame_allowance=own_frames)
            seen.append(Candidate(shape, number, surgery.copy_of(net), surgery.size(net), result))
            stage = f", refinement {number}" if number else ""
            score = format_return(result.mean, result.sem)
            display.say(f"{seen[-1].name}{stage}: validation return {score}")
            return seen[-1]

        validated(None, 0, teacher.net, teacher.act)
        states = [torch.from_numpy(gather(teacher.act, stream, actions, settings.frames, dice))]
        nets = {s: build_student(s, example, actions, part_seed(seed, str(s))) for s in shapes}
        acts: dict[Shape, Act] = {}
        seeder = np.random.default_rng(seed)
        for number in range(settings.rounds + 1):
            if number:
                shapes = [c.shape for c in _ranked(seen[1:])[:_REFINED] if c.shape]
                for shape in shapes:
                    met = gather(acts[shape], stream, actions, own_frames, dice)
                    states.append(torch.from_numpy(met))
            with torch.no_grad():
                values = torch.cat([teacher.net(part) for part in torch.cat(states).split(512)])
            for shape in shapes:
                compile_distillation(nets[shape])
                surgery.distill(
                    nets[shape],
                    values,
                    states,
                    steps=settings.steps,
                    learning_rate=_REFINING_RATE if number else _FIRST_RATE,
                    temperature=settings.temperature,
                    value_weight=_VALUE_WEIGHT,
                    seed=int(seeder.integers(2**31)),
                )
                acts[shape] = greedy_actor(nets[shape], observation, dtype)
                validated(shape, number, nets[shape], acts[shape])

        played = sum(map(len, states))
        students, checked = _ranked(seen[1:]), sum(c.validation.frames for c in seen)
        info = {"compression": {"frames": played, "validation_frames": checked, "seed": seed}}
        student_test = export_and_test(students[0].net, path, teacher.info | info, env, protocol)
        teacher_test = score_actions(teacher.act, env, protocol)
    return CompressionResult(path, seen[0], students, teacher_test, student_test, played, checked)


def _ranked(candidates: list[Candidate]) -> list[Candidate]:
    """Each shape's best candidate, the best first. Among equals the later has seen more."""
    best: dict[Shape | None, Candidate] = {}
    for candidate in sorted(candidates, key=lambda c: (-c.validation.mean, -c.round)):
        best.setdefault(candidate.shape, candidate)
    return list(best.values())
