"""Finding a student: thin a few shells, refine the best, and choose by validation return."""

import math
import random
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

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
from growrl.agents.shapes import weights_within
from growrl.compression.scaling import Standardiser
from growrl.compression.settings import CompressionSettings
from growrl.compression.sources import Teacher
from growrl.compression.students import build_student, shells_for, smallest_student
from growrl.policies.budgets import Budget
from growrl.runs.observer import Observer
from growrl.runs.wording import format_return
from growrl.surgery.distillation.objective import is_masked
from growrl.surgery.distillation.thinning import TooLargeError

FIRST_RATE, _REFINING_RATE = 2e-2, 5e-3
_REFINING_SHARE = 0.25  # of the steps, in each round
REGRET_WEIGHT = 3.0  # for one of two students, since it helps in some games and harms in others
VALUE_WEIGHT = 0.01  # enough to keep the values' scale, and little of the student's capacity
# As a share of the usual gap between the best value and the mean of the others. On MinAtar that gap
# is 0.1 to 0.2, and a temperature of about 0.1 taught best.
_TEMPERATURE = 0.6
_CLOSE_ENOUGH = 1.3  # the search for the smallest student ends when its bounds are within this


@dataclass(frozen=True)
class Candidate:
    """A network after `round` refinements. `name` gives the shell that it was thinned from."""

    name: str
    round: int
    net: nn.Module
    size: surgery.Size
    validation: Evaluation


def temperature_for(values: Tensor) -> float:
    """It scales with `values` [states, actions], so logits and any rewards need no tuning."""
    gaps = (values.amax(1, keepdim=True) - values).masked_fill(is_masked(values), 0)
    usual = gaps.sum(1)[gaps.any(1)] / gaps.count_nonzero(1)[gaps.any(1)]
    return _TEMPERATURE * float(usual.median()) if len(usual) else 1.0


class Search:
    """Serves any number of budgets from one teacher, and counts every frame that it plays.

    Attributes:
        taught: The states that the teacher has met, and its values for them.
        seen: Every candidate for the latest budget, in order.
    """

    def __init__(
        self,
        teacher: Teacher,
        env: Environment,
        settings: CompressionSettings,
        observer: Observer,
    ) -> None:
        self._teacher, self._env, self._settings = teacher, env, settings
        self._observer, self._shape = observer, dimensions(env)[0]
        self._example, self._actions = torch.tensor(env.reset(seed=0)[0][None]), dimensions(env)[2]
        self._own_frames = settings.frames // 5
        frames = settings.frames + settings.rounds * self._own_frames
        # The states are held as they come, and twice as they are taught: perhaps as float32.
        each = self._example.nbytes + 2 * Standardiser(self._example)(self._example).nbytes
        require_memory(frames * each, f"frames: {frames:,} states", "Give fewer.")
        seeds = EpisodeSeeds(part_seed(settings.seed, "compression"), "training")
        self._stream, self._dice = EpisodeStream(env, seeds), random.Random(settings.seed)
        self.teaching_frames, self.validation_frames = 0, teacher.trial_frames

    def require(self, budget: Budget) -> None:
        """Refuse a budget that no student can meet."""
        budget.require(self._smallest(), "the smallest student for this environment")

    def meet_teacher(self) -> Candidate:
        """Validate the teacher, and gather the states that every student learns on."""
        teacher, say = self._teacher, self._observer.say
        judged = self._validated("teacher", 0, teacher.net)
        own, dice = judged.validation, random.Random(self._settings.seed)
        chance = self._play(lambda _: dice.randrange(self._actions))
        fed = f" The teacher takes its observations as {teacher.layout}." if teacher.layout else ""
        say(f"Random play scores {format_return(chance.mean, chance.sem)}.{fed}")
        if own.mean <= chance.mean + 2 * math.hypot(own.sem or 0, chance.sem or 0):
            self._observer.notice(
                "The teacher plays no better than at random, and so will its students. Check that "
                "this is its environment, and that it needs no other scaling or order of inputs."
            )
        self.taught = self._gather(teacher.net, self._settings.frames)
        self._standardise = Standardiser(self.taught[0])
        self.temperature = self._settings.temperature or temperature_for(self.taught[1])
        return judged

    def students(self, budget: Budget) -> list[Candidate]:
        """The best candidate of each shell, the best first."""
        settings, data = self._settings, [self.taught]
        seeder, nets = np.random.default_rng(settings.seed), dict[str, nn.Module]()
        first, second = shells_for(weights_within(budget.limits), self._shape, self._actions)
        regretful = f"{first} with regret"
        seen = self.seen = list[Candidate]()

        def teach(name: str, net: nn.Module, number: int, **thinning: Any) -> None:
            compile_distillation(net)
            surgery.distill(
                net,
                torch.cat([values for _, values in data]),
                [self._standardise(states) for states, _ in data],
                steps=math.ceil(settings.steps * (_REFINING_SHARE if number else 1)),
                learning_rate=_REFINING_RATE if number else FIRST_RATE,
                temperature=self.temperature,
                value_weight=VALUE_WEIGHT,
                regret_weight=REGRET_WEIGHT if name == regretful else 0,
                seed=int(seeder.integers(2**31)),
                **thinning,
            )
            nets[name] = net
            seen.append(self._validated(name, number, self._standardise.folded_into(net)))

        for name, shell in (regretful, first), (second, second):
            net = build_student(shell, self._example, self._actions, part_seed(settings.seed, name))
            with suppress(TooLargeError):
                teach(name, net, 0, **budget.thinning(net))
        if not seen:
            teach(smallest_student(self._shape), self._smallest(), 0)
        for number in range(1, settings.rounds + 1):
            best = _ranked(seen)[0]
            data.append(self._gather(best.net, self._own_frames))
            teach(best.name, nets[best.name], number)
        return _ranked(seen)

    def smallest(self, share: float, within: Budget) -> list[Candidate]:
        """The students of the smallest budget found at which the best keeps `share` of the return.

        The best of many validation returns is too high, so it is compared on new episodes.
        """
        own = self._play(self._actor(self._teacher.net), first=REEVALUATION_EPISODE).mean
        bar, low = own - (1 - share) * abs(own), surgery.count_parameters(self._smallest())
        high = min([surgery.count_parameters(self._teacher.net), *within.limits.values()])
        results: list[tuple[float, list[Candidate]]] = []
        while not results or high > max(_CLOSE_ENOUGH * low, low + 1):
            size = max(low, round(math.sqrt(low * high)))
            budget = replace(within, limits={**within.limits, "parameters": size})
            students = self.students(budget)
            score = self._play(self._actor(students[0].net), first=REEVALUATION_EPISODE).mean
            self._observer.say(
                f"At {budget}, {students[0].name} scores {score:.2f} on new validation "
                f"episodes, where {bar:.2f} is needed."
            )
            results.append((score, students))
            low, high = (low, size) if score >= bar else (size, high)
        if kept := [students for score, students in results if score >= bar]:
            return min(kept, key=lambda students: students[0].size.parameters)
        self._observer.notice(
            f"No student kept {share:.0%} of the validation return, so the best one is written. "
            "More --frames or --steps may help."
        )
        return max(results, key=lambda result: result[0])[1]

    def _smallest(self) -> nn.Module:
        name, seed = smallest_student(self._shape), self._settings.seed
        return build_student(name, self._example, self._actions, part_seed(seed, name))

    def _actor(self, net: nn.Module) -> Act:
        return greedy_actor(net, *dimensions(self._env)[:2])

    def _gather(self, net: nn.Module, frames: int) -> tuple[Tensor, Tensor]:
        """The states that `net` meets, and the teacher's values for them."""
        act = self._actor(net)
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
            frame_allowance=self._settings.frames // 2,
            epsilon=self._teacher.protocol.epsilon,
        )
        self.validation_frames += result.frames
        return result

    def _validated(self, name: str, number: int, net: nn.Module) -> Candidate:
        found = Candidate(name, number, net, surgery.size(net), self._play(self._actor(net)))
        stage = f", refinement {number}" if number else ""
        score = format_return(found.validation.mean, found.validation.sem)
        self._observer.say(f"{found.name}{stage}: validation return {score}")
        return found


def _ranked(candidates: list[Candidate]) -> list[Candidate]:
    """Each shell's best candidate, the best first. Among equals the later has seen more."""
    best: dict[str, Candidate] = {}
    for candidate in sorted(candidates, key=lambda c: (-c.validation.mean, -c.round)):
        best.setdefault(candidate.name, candidate)
    return list(best.values())
