"""Finding a student: thin a few shells, refine one of them, and choose by validation return.

The rounds of refinement are DAgger (Ross, Gordon and Bagnell 2011, arXiv:1011.0686): the student
plays, the teacher says what it would have done, and the student learns on all the states so far.

For choices, 3% of the teacher's actions are random while it plays. One shell also learns the
teacher's regret, which helps in some games and harms in others. The rounds teach the student with
the best validation return.

For continuous actions the disturbance is Gaussian noise, of 5% of the range that the actions have
used, and a linear policy is tried too. The rounds teach the student that fits the teacher best, and
the teacher takes a share of its actions that falls from a half. Its last three rounds are
validated.
"""

import math
import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from growrl import surgery
from growrl.agents.environments import Act, Environment, actions_in, observations_in
from growrl.agents.fused import UncoveredError, compiled_outputs, descend, greedy_actor
from growrl.agents.reinforcement import reinforced
from growrl.agents.seeds import REEVALUATION_EPISODE, EpisodeSeeds, part_seed
from growrl.agents.shapes import weights_within
from growrl.compression.lessons import Examples, Lessons
from growrl.compression.progress import Progress
from growrl.compression.scaling import Standardiser
from growrl.compression.settings import CompressionSettings
from growrl.compression.students import (
    LINEAR,
    Shell,
    build_student,
    dense_shells,
    is_grid,
    narrow_shell,
    shape_of,
    shells_for,
    smallest_student,
)
from growrl.errors import GrowrlError
from growrl.evaluation.protocol import Evaluation
from growrl.evaluation.states import Collector, validation_states
from growrl.format.actions import Box, Choice
from growrl.format.encoding import Array
from growrl.memory import require_memory
from growrl.policies.budgets import Budget
from growrl.runs.wording import format_return
from growrl.surgery.analysis.state import wrapping_of
from growrl.surgery.analysis.work import executed_macs
from growrl.surgery.distillation.thinning import TooLargeError
from growrl.teachers.teacher import Teacher

FIRST_RATE, _REFINING_RATE = 2e-2, 5e-3
_CONTINUOUS_RATE = 1e-2  # over many steps of regression, the higher first rate kills ReLUs
_REFINING_SHARE = 0.25  # of the steps, in each round
_VALIDATED_ROUNDS = 3  # of a continuous student, counted from the last
_FIRST_HELP = 0.5  # the share of continuous actions that the teacher takes in the first round
_CLOSE_ENOUGH = 1.3  # the search for the smallest student ends when its bounds are within this
_USUALLY_EXECUTED, _FEWEST_EXECUTED = 0.1, 300
_FEWEST_INPUTS = 32  # the smallest student of a longer vector reads only this many of its numbers


@dataclass(frozen=True)
class Candidate:
    """A network after `round` refinements. `name` gives the shape that it has now."""

    name: str
    round: int
    net: nn.Module
    size: surgery.Size
    validation: Evaluation


class Search:
    """Serves any number of budgets from one teacher, and counts every frame that it plays.

    Attributes:
        lessons: What every student learns, once `meet_teacher` has been called.
        seen: Every candidate for the latest budget, in order, with the shell that it came from.
    """

    def __init__(
        self, teacher: Teacher, env: Environment, settings: CompressionSettings, progress: Progress
    ) -> None:
        self._teacher, self._env, self._progress = teacher, env, progress
        self._shape, self._actions = observations_in(env)[0], actions_in(env)
        self._is_board = is_grid(self._shape) and observations_in(env)[1] == np.bool_
        settings = settings.for_environment(self._actions, is_board=self._is_board)
        self._settings, self._reinforce_frames = settings, settings.reinforce_frames or 0
        self._protocol = teacher.protocol.replace(seed=settings.seed)
        self._example = torch.tensor(env.reset(seed=0)[0][None])
        self._round_frames = settings.frames // 5
        frames = settings.frames + settings.rounds * self._round_frames
        # The states are held as they come, and twice as they are taught: perhaps as float32.
        each = self._example.nbytes + 2 * Standardiser(self._example)(self._example).nbytes
        require_memory(frames * each, f"frames: {frames:,} states", "Give fewer.")
        seeds = EpisodeSeeds(part_seed(settings.seed, "compression"), "training")
        self._collector = Collector(env, seeds, random.Random(settings.seed))
        self.teaching_frames, self.validation_frames = 0, teacher.trial_frames

    def state_dict(self) -> dict[str, Any]:
        """What one budget's search hands on to the next."""
        frames, rng = (self.teaching_frames, self.validation_frames), self._collector.rng.getstate()
        return {"episode": self._collector.episode, "rng": rng, "frames": frames}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._collector.rng.setstate(state["rng"])
        self._collector.episode = state["episode"]
        self.teaching_frames, self.validation_frames = state["frames"]

    def require(self, budget: Budget) -> None:
        """Refuse a budget that no student can meet."""
        smallest = self._build(Shell(smallest_student(self._shape)))
        if len(self._shape) == 1 and (unread := self._shape[0] - _FEWEST_INPUTS) > 0:
            size = surgery.count_parameters(smallest) - unread
            surgery.sparsify(smallest, target_parameters=size)
        budget.require(smallest, "the smallest student for this environment")

    def meet_teacher(self, budgets: int = 1) -> Candidate:
        """Validate the teacher, and collect its examples. `budgets` searches are to follow."""
        teacher, observer, settings = self._teacher, self._progress.observer, self._settings
        self._progress.status = "the teacher plays"
        self._progress.expect(settings.frames * (1 + 3 * budgets), 2 * settings.steps * budgets)
        judged = self._validated("teacher", 0, teacher.net, self._teacher_actor(), teacher.size)
        own = self._teacher_validation = judged.validation
        self.expect(budgets, frames=settings.frames + self._test_frames())
        rng = random.Random(settings.seed)
        chance = self._play(lambda _: self._actions.sample(rng))
        score = format_return(chance.mean, chance.sem)
        observer.say(f"Random play scores {score}. {teacher.description}".rstrip())
        if own.mean <= chance.mean + 2 * math.hypot(own.sem or 0, chance.sem or 0):
            observer.notice(
                "The teacher plays no better than at random, and so will its students. Check that "
                "this is its environment, and that it needs no other scaling or order of inputs."
            )
        examples = self._examples(self._teacher_actor(), settings.frames)
        self.lessons = Lessons(examples, self._actions, settings.temperature)
        return judged

    def expect(self, budgets: int, frames: float = 0) -> None:
        """Tell the progress bar that `budgets` searches and other `frames` are still to come."""
        settings = self._settings
        validations = _VALIDATED_ROUNDS if isinstance(self._actions, Box) else 2 + settings.rounds
        validations += 2 * bool(self._reinforce_frames)
        each = validations * self._teacher_validation.frames + settings.rounds * self._round_frames
        each += self._reinforce_frames
        tests = self._test_frames() * (1 if settings.keep else budgets)
        steps = settings.steps * (2 + settings.rounds * _REFINING_SHARE)
        self._progress.expect(frames + budgets * each + tests, budgets * steps)

    def students(self, budget: Budget, shells: Sequence[Shell] = ()) -> list[Candidate]:
        """The best candidate of each shell that was validated, the best first.

        `shells` replace the usual ones.
        """
        settings, more = self._settings, list[Examples]()
        seeder, learners = np.random.default_rng(settings.seed), dict[Shell, nn.Module]()
        seen = self.seen = list[tuple[Shell, Candidate]]()
        continuous = isinstance(self._actions, Box)
        first_rate = _CONTINUOUS_RATE if continuous else FIRST_RATE

        def teach(shell: Shell, net: nn.Module, number: int) -> None:
            self._progress.status = f"refinement {number}" if number else "students learn"
            self.lessons.teach(
                net,
                more,
                shell.regret,
                steps=math.ceil(settings.steps * (_REFINING_SHARE if number else 1)),
                learning_rate=_REFINING_RATE if number else first_rate,
                seed=int(seeder.integers(2**31)),
                descent=self._descend,
                **(budget.thinning(net) if shell.thinned and not number else {}),
            )
            learners[shell] = net

        def refine(shell: Shell, act: Act, number: int) -> None:
            more.append(self._examples(act, self._round_frames))
            teach(shell, learners[shell], number)

        def validate(shell: Shell, number: int) -> None:
            student = self.lessons.finished(learners[shell])
            name, size = shell.describe(shape_of(student)), surgery.size(student)
            seen.append((shell, self._validated(name, number, student, self._actor(student), size)))

        budget = self._with_executed(budget)
        for shell in shells or self._shells(budget):
            with suppress(TooLargeError):
                teach(shell, self.lessons.prepare(self._build(shell)), 0)
        if not learners:
            net = self.lessons.prepare(self._build(shell := Shell(smallest_student(self._shape))))
            teach(replace(shell, thinned=not budget.fits(net)), net, 0)
        if continuous:
            # Before DAgger every student of a robot may fall, so returns do not tell which will
            # learn best. The one that fits the teacher best is refined, and validated at the end.
            shell = min(learners, key=lambda shell: self.lessons.error(learners[shell]))
            for number in range(settings.rounds + 1):
                if number:
                    refine(shell, self._helped(learners[shell], number), number)
                if number > settings.rounds - _VALIDATED_ROUNDS:
                    validate(shell, number)
        else:
            for shell in learners:
                validate(shell, 0)
            for number in range(1, settings.rounds + 1):
                shell, best = _ranked(seen)[0]
                refine(shell, self._actor(best.net), number)
                validate(shell, number)
        best, *others = (candidate for _, candidate in _ranked(seen))
        return [self._reinforced(best) if self._reinforce_frames else best, *others]

    def _reinforced(self, student: Candidate) -> Candidate:
        """`student`, or what learning from its own return makes of it, if that plays better.

        The best of several validation returns is too high, so the two play new episodes.
        """
        self._progress.status, frames = "the student learns from its return", self._reinforce_frames
        observer, seed = self._progress.observer, part_seed(self._settings.seed, "reinforcement")
        assert self.lessons.temperature

        def critic(states: Array) -> Array:
            return self._teachers_outputs(torch.from_numpy(states)).numpy()

        try:
            net = reinforced(student.net, critic, self._env, frames, self.lessons.temperature, seed)
        except UncoveredError as error:
            observer.notice(f"The student cannot learn from its return: {error.reason}.")
            return student
        self.teaching_frames += frames
        first = self._settings.validation_episodes
        before, after = (self._play(self._actor(own), first) for own in (student.net, net))
        old, new = (format_return(result.mean, result.sem) for result in (before, after))
        observer.say(
            f"{student.name}, after learning from its return: {new} on new validation episodes, "
            f"against {old} before"
        )
        return replace(student, net=net, validation=after) if after.mean > before.mean else student

    def smallest(self, share: float, within: Budget) -> tuple[list[Candidate], str | None]:
        """The students of the smallest budget found at which the best keeps `share` of the return.

        The best of many validation returns is too high, so it is compared on new episodes. If none
        keeps enough, these are the students that came closest, with a sentence that says so.
        """
        own = self._play(self._teacher_actor(), first=REEVALUATION_EPISODE).mean
        high = min([self._teacher.size.parameters, *within.limits.values()])
        low = min(high, surgery.count_parameters(self._build(Shell(smallest_student(self._shape)))))
        bar, results = own - (1 - share) * abs(own), list[tuple[float, list[Candidate]]]()

        def keeps_enough(size: int) -> bool:
            # Each trial halves the logarithm of the bounds' ratio.
            self.expect(math.ceil(math.log2(max(math.log(high / low, _CLOSE_ENOUGH), 2))))
            budget = replace(within, limits={**within.limits, "parameters": size})
            students = self.students(budget)
            score = self._play(self._actor(students[0].net), first=REEVALUATION_EPISODE).mean
            self._progress.observer.say(
                f"At {budget}, {students[0].name} scores {score:.2f} on new validation "
                f"episodes, where {bar:.2f} is needed."
            )
            results.append((score, students))
            return score >= bar

        while high > max(_CLOSE_ENOUGH * low, low + 1):
            size = round(math.sqrt(low * high))
            low, high = (low, size) if keeps_enough(size) else (size, high)
        # Bisection never reaches its upper bound, which a budget allows if it has set that bound.
        if not results or (within and all(score < bar for score, _ in results)):
            keeps_enough(high)
        if kept := [students for score, students in results if score >= bar]:
            return min(kept, key=lambda students: students[0].size.parameters), None
        score, students = max(results, key=lambda result: result[0])
        return students, (
            f"No student kept {100 * share:g}% of the teacher's validation return: {bar:.2f} is "
            f"needed, and the best scores {score:.2f}."
        )

    def validation_states(self, student: nn.Module, most: int) -> Array:
        """States that a finished student meets, on which its weights can be rounded."""
        states = validation_states(self._actor(student), self._env, self._protocol, most)
        self.validation_frames += len(states)
        return states

    def _with_executed(self, budget: Budget) -> Budget:
        """On a boolean board, a share of the multiply-adds also limits those that C executes."""
        states, teacher = self.lessons.examples[0], self._teacher
        if "macs" not in budget.limits or not self._is_board:
            return budget
        # A teacher whose layers cannot be seen is taken to skip as much as the usual one does.
        share = (
            _USUALLY_EXECUTED
            if teacher.opaque
            else executed_macs(teacher.net, states) / teacher.size.macs
        )
        return replace(budget, executed=max(int(share * budget.limits["macs"]), _FEWEST_EXECUTED))

    def _shells(self, budget: Budget) -> list[Shell]:
        limits, outputs = dict(budget.limits), self._actions.outputs
        if "bytes" in limits:  # as if the weights were float32
            limits["bytes"] = int(limits["bytes"] * 4 / budget.bytes_of_a_weight)
        first, second = shells_for(weights_within(limits), self._shape, self._actions)
        if budget.executed:
            first = second = narrow_shell(budget.executed, self._shape)
        elif limits.keys() == {"macs"} and not is_grid(self._shape):
            first, second = dense_shells(limits["macs"], self._example, outputs)
        if not isinstance(self._actions, Box):
            return [Shell(first, regret=True), Shell(second)]
        shells, linear = [*dict.fromkeys([Shell(first), Shell(second)])], Shell(LINEAR, False)
        is_vector = self._example.dtype == torch.float32 and len(self._shape) == 1
        if not is_vector:
            return shells
        # A linear student starts at zero, and a file stores no zeros, so others are measured.
        for parameter in (trial := self._build(linear)).parameters():
            parameter.data.view(-1).copy_(torch.linspace(1, 2, parameter.numel()))
        return [linear, *shells] if budget.fits(self.lessons.finished(trial)) else shells

    def _build(self, shell: Shell) -> nn.Module:
        seed = part_seed(self._settings.seed, shell.describe(shell.network))
        return build_student(shell.network, self._example, self._actions.outputs, seed)

    def _descend(self, *arguments: Any) -> Any:
        """The compiled steps, counted. Where they do not cover a student, torch takes them next."""
        losses, (*_, rates, _) = descend(*arguments), arguments
        self._progress.advance("steps", len(rates))
        return losses

    def _teacher_actor(self) -> Act:
        if isinstance(self._actions, Choice) and not self._teacher.opaque:
            return greedy_actor(self._teacher.net, *observations_in(self._env))
        return self._teacher.act

    def _actor(self, student: nn.Module) -> Act:
        if isinstance(self._actions, Choice):
            return greedy_actor(student, *observations_in(self._env))
        outputs = compiled_outputs(student, *observations_in(self._env))
        decode = wrapping_of(student).spaces.actions.decode
        return lambda observation: decode(outputs(observation))

    def _helped(self, learner: nn.Module, number: int) -> Act:
        """The player of round `number`: the student, with the teacher for ever fewer actions.

        A robot that has fallen may lie there for the rest of its episode. Without DAgger's mixing,
        such states would take up a small student's capacity.
        """
        own = self._actor(self.lessons.finished(learner))
        share = _FIRST_HELP * (1 - (number - 1) / self._settings.rounds)
        draw = self._collector.rng.random
        return lambda observation: (self._teacher.act if draw() < share else own)(observation)

    def _examples(self, act: Act, frames: int) -> Examples:
        states = torch.from_numpy(self._collector.collect(act, frames))
        self.teaching_frames += frames
        return states, self._teachers_outputs(states)

    def _teachers_outputs(self, states: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            outputs = torch.cat([self._teacher.net(part) for part in states.split(512)])
        if outputs.isnan().any():
            raise GrowrlError("The teacher gives NaN in some states. Use another teacher.")
        return outputs

    def _play(self, act: Act, first: int = 0) -> Evaluation:
        # Every candidate plays the same episodes, so that luck differs less between them.
        episodes, allowance = self._settings.validation_episodes, self._settings.frames // 2
        result = self._protocol.play_validation(
            act, self._env, episodes, first=first, frame_allowance=allowance
        )
        self.validation_frames += result.frames
        return result

    def _test_frames(self) -> float:
        played = self._teacher_validation
        return self._protocol.episodes * played.frames / len(played.returns)

    def _validated(
        self, name: str, number: int, net: nn.Module, act: Act, size: surgery.Size
    ) -> Candidate:
        found = Candidate(name, number, net, size, self._play(act))
        stage = f", refinement {number}" if number else ""
        score = format_return(found.validation.mean, found.validation.sem)
        self._progress.observer.say(f"{name}{stage}: validation return {score}")
        return found


def _ranked(seen: list[tuple[Shell, Candidate]]) -> list[tuple[Shell, Candidate]]:
    """Each shell's best candidate, the best first.

    On a tie, prefer the later round, which was trained on more states.
    """
    best: dict[Shell, Candidate] = {}
    for shell, candidate in sorted(seen, key=lambda s: (-s[1].validation.mean, -s[1].round)):
        best.setdefault(shell, candidate)
    return list(best.items())
