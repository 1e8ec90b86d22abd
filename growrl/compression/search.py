"""Finding a student: teach several shapes, refine the best, and choose by validation return."""

import math
import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from growrl import surgery
from growrl.agents.environments import Environment, dimensions
from growrl.agents.episodes import EpisodeStream, gather
from growrl.agents.evaluation import Act, Evaluation, evaluate
from growrl.agents.factory import require_memory
from growrl.agents.fused import compile_distillation, greedy_actor
from growrl.agents.seeds import REEVALUATION_EPISODE, EpisodeSeeds, part_seed
from growrl.compression.budgets import Budget, Scales, describe, most_parameters
from growrl.compression.scaling import Standardiser
from growrl.compression.settings import CompressionSettings
from growrl.compression.sources import Teacher
from growrl.compression.students import Shape, build_student, shapes_within, smallest_student
from growrl.runs.observer import Observer
from growrl.runs.wording import format_return
from growrl.surgery.distillation.objective import is_masked

_REFINED = 2
_FIRST_RATE, _REFINING_RATE = 1.6e-2, 8e-3
_VALUE_WEIGHT = 0.01  # enough to keep the values' scale, and little of the student's capacity
# As a share of the usual gap between the best value and the mean of the others. On MinAtar that gap
# is 0.1 to 0.2, and a temperature of about 0.1 taught best.
_TEMPERATURE = 0.6
_CLOSE_ENOUGH = 1.3  # the search for the smallest student ends when its bounds are within this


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


def temperature_for(values: Tensor) -> float:
    """It scales with `values` [states, actions], so logits and any rewards need no tuning."""
    gaps = (values.amax(1, keepdim=True) - values).masked_fill(is_masked(values), 0)
    usual = gaps.sum(1)[gaps.any(1)] / gaps.count_nonzero(1)[gaps.any(1)]
    return _TEMPERATURE * float(usual.median()) if len(usual) else 1.0


class Search:
    """Serves any number of budgets from one teacher, and counts every frame that it plays."""

    def __init__(
        self,
        teacher: Teacher,
        env: Environment,
        settings: CompressionSettings,
        scales: Scales,
        observer: Observer,
    ) -> None:
        self._teacher, self._env, self._settings = teacher, env, settings
        self._scales, self._observer = scales, observer
        self._example, self._actions = torch.tensor(env.reset(seed=0)[0][None]), dimensions(env)[2]
        self._own_frames = settings.frames // 5
        frames = settings.frames + settings.rounds * _REFINED * self._own_frames
        # The states are held as they come, and twice as they are taught: perhaps as float32.
        each = self._example.nbytes + 2 * Standardiser(self._example)(self._example).nbytes
        require_memory(frames * each, f"frames: {frames:,} states", "Give fewer.")
        seeds = EpisodeSeeds(part_seed(settings.seed, "compression"), "training")
        self._stream, self._dice = EpisodeStream(env, seeds), random.Random(settings.seed)
        self.teaching_frames, self.validation_frames = 0, teacher.trial_frames

    def shapes(self, budget: Budget) -> list[Shape]:
        return shapes_within(budget, self._scales, self._example, self._actions)

    def meet_teacher(self) -> Candidate:
        """Validate the teacher, and gather the states that every student learns on."""
        teacher, say = self._teacher, self._observer.say
        judged = self._validated(None, 0, teacher.net, teacher.act)
        own, dice = judged.validation, random.Random(self._settings.seed)
        chance = self._play(lambda _: dice.randrange(self._actions))
        fed = f" The teacher takes its observations as {teacher.layout}." if teacher.layout else ""
        say(f"Random play scores {format_return(chance.mean, chance.sem)}.{fed}")
        if own.mean <= chance.mean + 2 * math.hypot(own.sem or 0, chance.sem or 0):
            self._observer.notice(
                "The teacher plays no better than at random, and so will its students. Check that "
                "this is its environment, and that it needs no other scaling or order of inputs."
            )
        self._taught = self._gather(teacher.act, self._settings.frames)
        self._standardise = Standardiser(self._taught[0])
        self.temperature = self._settings.temperature or temperature_for(self._taught[1])
        return judged

    def students(self, shapes: list[Shape]) -> list[Candidate]:
        """The best candidate of each shape, the best first."""
        settings, seed, data = self._settings, self._settings.seed, [self._taught]
        nets = {
            s: build_student(s, self._example, self._actions, part_seed(seed, str(s)))
            for s in shapes
        }
        acts: dict[Shape, Act] = {}
        seen: list[Candidate] = []
        seeder = np.random.default_rng(seed)
        for number in range(settings.rounds + 1):
            if number:
                shapes = [c.shape for c in _ranked(seen)[:_REFINED] if c.shape]
                data += [self._gather(acts[shape], self._own_frames) for shape in shapes]
            for shape in shapes:
                compile_distillation(nets[shape])
                surgery.distill(
                    nets[shape],
                    torch.cat([values for _, values in data]),
                    [self._standardise(states) for states, _ in data],
                    steps=settings.steps,
                    learning_rate=_REFINING_RATE if number else _FIRST_RATE,
                    temperature=self.temperature,
                    value_weight=_VALUE_WEIGHT,
                    seed=int(seeder.integers(2**31)),
                )
                net = self._standardise.folded_into(nets[shape])
                acts[shape] = self._actor(net)
                seen.append(self._validated(shape, number, net, acts[shape]))
        return _ranked(seen)

    def smallest(self, share: float, within: Budget) -> list[Candidate]:
        """The students of the smallest budget found at which the best keeps `share` of the return.

        The best of many validation returns is too high, so it is compared on new episodes.
        """
        own = self._play(self._teacher.act, first=REEVALUATION_EPISODE).mean
        bar, least = own - (1 - share) * abs(own), smallest_student(self._example)
        low = surgery.count_parameters(build_student(least, self._example, self._actions, 0))
        high = most_parameters(
            {"parameters": surgery.count_parameters(self._teacher.net), **within}
        )
        results: list[tuple[float, list[Candidate]]] = []
        while not results or high > max(_CLOSE_ENOUGH * low, low + 1):
            budget = {**within, "parameters": max(low, round(math.sqrt(low * high)))}
            students = self.students(self.shapes(budget))
            score = self._play(self._actor(students[0].net), first=REEVALUATION_EPISODE).mean
            self._observer.say(
                f"At {describe(budget)}, {students[0].name} scores {score:.2f} on new validation "
                f"episodes, where {bar:.2f} is needed."
            )
            results.append((score, students))
            low, high = (
                (low, budget["parameters"]) if score >= bar else (budget["parameters"], high)
            )
        if kept := [students for score, students in results if score >= bar]:
            return min(kept, key=lambda students: students[0].size.parameters)
        self._observer.notice(
            f"No student kept {share:.0%} of the validation return, so the best one is written. "
            "More --frames or --steps may help."
        )
        return max(results, key=lambda result: result[0])[1]

    def _actor(self, net: nn.Module) -> Act:
        return greedy_actor(net, *dimensions(self._env)[:2])

    def _gather(self, act: Act, frames: int) -> tuple[Tensor, Tensor]:
        """The states that `act` meets, and the teacher's values for them."""
        states = torch.from_numpy(gather(act, self._stream, self._actions, frames, self._dice))
        self.teaching_frames += frames
        with torch.no_grad():
            return states, torch.cat([self._teacher.net(part) for part in states.split(512)])

    def _play(self, act: Act, first: int = 0) -> Evaluation:
        # Every candidate plays the same episodes, so that luck differs less between them.
        seeds, most = (
            EpisodeSeeds(self._settings.seed, "validation"),
            self._settings.validation_episodes,
        )
        result = evaluate(
            act,
            self._env,
            seeds,
            most,
            first=first,
            frame_allowance=self._own_frames,
            epsilon=self._teacher.protocol.epsilon,
        )
        self.validation_frames += result.frames
        return result

    def _validated(self, shape: Shape | None, number: int, net: nn.Module, act: Act) -> Candidate:
        found = Candidate(shape, number, net, surgery.size(net), self._play(act))
        stage = f", refinement {number}" if number else ""
        score = format_return(found.validation.mean, found.validation.sem)
        self._observer.say(f"{found.name}{stage}: validation return {score}")
        return found


def _ranked(candidates: list[Candidate]) -> list[Candidate]:
    """Each shape's best candidate, the best first. Among equals the later has seen more."""
    best: dict[Shape | None, Candidate] = {}
    for candidate in sorted(candidates, key=lambda c: (-c.validation.mean, -c.round)):
        best.setdefault(candidate.shape, candidate)
    return list(best.values())
