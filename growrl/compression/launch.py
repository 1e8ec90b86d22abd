"""`growrl.compress`: from any teacher and any budgets to tested policy files."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import count, product
from pathlib import Path
from typing import Any

import numpy as np

from growrl import surgery
from growrl.agents.environments import Environment, own_spaces
from growrl.agents.isolation import isolated_torch
from growrl.compression.journal import Journal
from growrl.compression.progress import CountedFrames, Progress
from growrl.compression.results import CURVE, TABLE, CompressionResult, overview
from growrl.compression.search import Candidate, Search
from growrl.compression.settings import CompressionSettings
from growrl.errors import GrowrlError, InterruptedWorkError, SettingError, StoppedError
from growrl.evaluation.conversion import ROUNDING_STATES, as_batch, play_form
from growrl.evaluation.protocol import PolicyEvaluation
from growrl.evaluation.states import validation_states
from growrl.files import PathLike, as_path, check_output, search_working_folder, write_output
from growrl.options import LIMITS, part_of
from growrl.policies.budgets import Budget
from growrl.policies.environments import spaces_of
from growrl.policies.exporting import form_of
from growrl.policies.forms import SUFFIXES, Form, Output
from growrl.runs.display import Display
from growrl.runs.observer import Observer
from growrl.surgery.analysis.state import wrapping_of
from growrl.teachers.sources import read_teacher
from growrl.teachers.teacher import Teacher

_SUFFIX = ".safetensors"
_MEASURING_STATES = 200


def compress(
    source: Any,
    *,
    out: PathLike,
    overwrite: bool = False,
    progress: bool = True,
    **given: Any,
) -> Any:
    """Teach students within a budget, and write to `out` the one that validates best.

    Args:
        source: The teacher: a policy file, a run folder, or with `env` any other agent that
            `growrl.evaluate` takes. It is not changed.
        out: The policy file, ONNX file or C header, or a folder for a list of budgets.
        progress: Show each candidate's validation, and a bar with the time left.
        given: A budget, such as `target_parameters="5%"` or `keep="95%"`, and any other setting
            that `growrl compress --help` lists.

    Returns:
        A `CompressionResult`, or a list of them for a list of budgets.

    Raises:
        StoppedError: No student has met `keep`, or a list of budgets has stopped part of the way.
    """
    with ExitStack() as stack:
        # Entering the display would make Ctrl-C wait for a checkpoint, and compress writes none.
        display = stack.push(Display(progress, unit=None))
        return run(source, CompressionSettings(**given), as_path(out), overwrite, display)


def run(
    source: Any, settings: CompressionSettings, path: Path, overwrite: bool, observer: Observer
) -> Any:
    """`compress`, which tells `observer` how far it is."""
    if not settings.several:
        check_output(path, SUFFIXES, overwrite)
    elif path.suffix.lower() in SUFFIXES:
        raise GrowrlError(
            f"A list of budgets needs a folder, as in --out {path.with_suffix('')}. "
            "If you mean one number, write it without commas."
        )
    file = path / f"student{_SUFFIX}" if settings.several else path
    output = Output.read(file, settings.dtype, settings.arithmetic)
    search_working_folder()
    episodes = {"episodes": settings.test_episodes} if settings.test_episodes else {}
    teacher = read_teacher(source, settings, settings.given_environment() | episodes, settings.seed)
    with isolated_torch(settings.seed), closing(teacher.protocol.make_environment()) as env:
        bar = Progress(observer)
        job = _Job(teacher, CountedFrames(env, bar), settings, output, bar)
        return job.several(path, overwrite) if settings.several else job.one(path, overwrite)


class _Job:
    """One call of `compress`. Making it refuses any budget that cannot be met."""

    def __init__(
        self,
        teacher: Teacher,
        env: Environment,
        settings: CompressionSettings,
        output: Output,
        progress: Progress,
    ) -> None:
        self._teacher, self._env, self._settings, self._progress = teacher, env, settings, progress
        self._budgets = _budgets(teacher, env, settings, output)
        self._search = Search(teacher, env, settings, progress)
        for budget in self._budgets:
            self._search.require(budget)

    def one(self, path: Path, overwrite: bool) -> CompressionResult:
        self._meet_teacher()
        if keep := self._settings.keep:
            students, shortfall = self._search.smallest(keep, self._budgets[0])
        else:
            students, shortfall = self._students(self._budgets[0], 1), None
        data, result = self._test(students, self._budgets[0], path)
        if shortfall:
            # Whatever waits for a file at `path` must not get a student that is too weak.
            names = (path.with_stem(f"{path.stem}-closest{n or ''}") for n in count())
            closest = next(name for name in names if not name.exists())
            write_output(closest, data, overwrite=False)
            raise StoppedError(
                f"{shortfall} It is in {closest}, and {path} was not written. "
                "More --frames or --steps, or a larger budget, may help."
            )
        write_output(path, data, overwrite)
        return result

    def several(self, folder: Path, overwrite: bool) -> list[CompressionResult]:
        paths, journal = [folder / _file_name(budget) for budget in self._budgets], Journal(folder)
        outputs = [*paths, folder / TABLE, folder / CURVE]
        for path in outputs:
            check_output(path, (path.suffix,), overwrite or journal.path.exists())
        self._meet_teacher()
        done = journal.resume(self._settings, self._search, self._teacher.protocol)
        results = [self._result(*parts) for parts in done]
        for path in outputs[len(results) :] if len(results) < len(paths) else ():
            check_output(path, (path.suffix,), overwrite)
        for result in results:
            self._progress.observer.say(f"{result.policy_path} is done already.")
        with _resumable(journal):
            for budget, path in list(zip(self._budgets, paths, strict=True))[len(results) :]:
                students = self._students(budget, len(paths) - len(results))
                data, result = self._test(students, budget, path)
                journal.record(result, data, self._search)
                write_output(path, data, overwrite)
                results.append(result)
            for name, data in overview(results).items():
                if not (folder / name).is_file() or (folder / name).read_bytes() != data:
                    write_output(folder / name, data, overwrite)
        journal.path.unlink(missing_ok=True)
        return results

    def _meet_teacher(self) -> None:
        self._judged = self._search.meet_teacher(len(self._budgets))
        with self._test_environment() as env:
            self._own_test = self._teacher.protocol.play_test(self._teacher.act, env)

    def _test_environment(self) -> closing[CountedFrames]:
        """A new one, as `evaluate` has. In Box2D an episode depends on those played before it."""
        return closing(CountedFrames(self._teacher.protocol.make_environment(), self._progress))

    def _students(self, budget: Budget, budgets_left: int) -> list[Candidate]:
        self._progress.observer.say(f"Students of at most {budget}:")
        self._search.expect(budgets_left)
        return self._search.students(budget)

    def _test(
        self, students: list[Candidate], budget: Budget, path: Path
    ) -> tuple[bytes, CompressionResult]:
        """The policy file of the first of `students`, and the result once it is at `path`."""
        search, self._progress.status = self._search, "the student plays its test"
        net, protocol = students[0].net, self._teacher.protocol
        spaces, states = budget.spaces(net), None
        wrapping_of(net).spaces = spaces
        if budget.output.dtype == "int8":
            states = as_batch(spaces, self._env, search.validation_states(net, ROUNDING_STATES))
        frames = search.teaching_frames, search.validation_frames
        info = _info(self._teacher, self._settings, *frames)
        form, room = form_of(net, budget.output, spaces, states), budget.limits.get("bytes")
        # The last rounds of learning, and the rounding, can widen a table by some bytes.
        while room and (excess := form.size(budget.info) - room) > 0:
            fewer = math.ceil(excess / budget.bytes_of_a_weight)
            surgery.sparsify(net, target_parameters=surgery.count_parameters(net) - fewer)
            students[0] = replace(students[0], size=surgery.size(net))
            form = form_of(net, budget.output, spaces, states)
        # Without a compiler, numpy plays the weights that the header holds.
        with self._test_environment() as env:
            test = play_form(form, env, protocol) or play_form(
                Form(form.policy, path), env, protocol
            )
        assert test is not None
        info |= test.as_info()
        return form.content(info), self._result(path, students, test, form.size(info))

    def _result(
        self, path: Path, students: list[Candidate], test: PolicyEvaluation, size: int
    ) -> CompressionResult:
        search, tests = self._search, (self._own_test, test)
        frames = search.teaching_frames, search.validation_frames
        temperature = search.lessons.temperature
        return CompressionResult(path, self._judged, students, *tests, size, *frames, temperature)


@contextmanager
def _resumable(journal: Journal) -> Iterator[None]:
    """Once a list has written something, any failure is a stop from which it can go on."""
    try:
        yield
    except (GrowrlError, OSError, KeyboardInterrupt) as error:
        if not journal.path.exists():
            raise
        going_on = f"The same command goes on from the students that are in {journal.path.parent}."
        if isinstance(error, KeyboardInterrupt):
            raise InterruptedWorkError(f"Interrupted. {going_on}") from None
        raise StoppedError(f"{str(error).rstrip('.')}. {going_on}") from error


def _budgets(
    teacher: Teacher, env: Environment, settings: CompressionSettings, output: Output
) -> list[Budget]:
    """The budgets of `settings` as counts. Each must ask for less than the teacher has."""
    spaces = own_spaces(env)
    unlimited = Budget(
        {}, _longest_info(teacher, settings), lambda net: spaces_of(net, *spaces), output
    )
    if output.integer:
        played = validation_states(teacher.act, env, teacher.protocol, _MEASURING_STATES)
        unlimited = replace(unlimited, states=lambda spaces: as_batch(spaces, env, played))
    choices = []
    for key, limits in settings.targets.items():
        if key != "bytes":
            whole = getattr(teacher.size, key)
        elif teacher.opaque or output.path.suffix.lower() != _SUFFIX:
            # It may have no such form, so it is taken to be as large as its weights.
            whole = np.dtype(output.dtype).itemsize * teacher.size.parameters
        else:
            whole = unlimited.measure(teacher.net, key)
        counts = [limit if isinstance(limit, int) else part_of(whole, limit) for limit in limits]
        if max(counts) >= whole:
            cause = f"the teacher has only {whole:,} {LIMITS[key]}."
            raise SettingError(f"target_{key}", cause, "Ask for fewer.")
        choices.append([(key, most) for most in dict.fromkeys(counts)])
    return [replace(unlimited, limits=dict(row)) for row in product(*choices)]


def _file_name(budget: Budget) -> str:
    return "-".join(f"{limit}-{key}" for key, limit in budget.limits.items()) + _SUFFIX


def _info(teacher: Teacher, settings: CompressionSettings, taught: int, validated: int) -> Any:
    played = {"frames": taught, "validation_frames": validated, "seed": settings.seed}
    return teacher.info | {"compression": played}


def _longest_info(teacher: Teacher, settings: CompressionSettings) -> dict[str, Any]:
    """What a student's file will hold besides its weights, with room for any numbers."""
    test = PolicyEvaluation((-1e-100 / 3, -1e-100 / 7), 0, teacher.protocol)
    return {**_info(teacher, settings, 10**12, 10**12), **test.as_info()}
