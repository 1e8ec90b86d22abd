"""`growrl.compress`: from any teacher and any budgets to tested policy files."""

from contextlib import closing
from itertools import product
from typing import Any

from torch import nn

from growrl.agents.environments import own_spaces
from growrl.compression.results import CURVE, TABLE, CompressionResult, write_overview
from growrl.compression.search import Search
from growrl.compression.settings import CompressionSettings
from growrl.compression.sources import Teacher, read_teacher
from growrl.errors import GrowrlError, SettingError
from growrl.files import PathLike, as_path, check_output, search_working_folder
from growrl.options import LIMITS
from growrl.policies.budgets import Budget
from growrl.policies.environments import spaces_of
from growrl.runs.assembly import isolated_torch
from growrl.runs.display import Display
from growrl.runs.results import export_and_test
from growrl.runs.scoring import PolicyEvaluation, score_actions
from growrl.runs.settings import Settings

_SUFFIX = ".safetensors"


def compress(
    source: PathLike | nn.Module,
    *,
    out: PathLike,
    overwrite: bool = False,
    progress: bool = True,
    **given: Any,
) -> Any:
    """Teach students within a budget, and write to `out` the one that validates best.

    Args:
        source: A policy file or a run folder; or, with `env`, a Stable-Baselines3 zip, a .pt file
            with its `network`, or a module, which is not changed.
        out: The policy file, or a folder for a list of budgets.
        progress: Show each candidate's validation.
        given: A budget, such as `target_parameters="5%"` or `keep="95%"`, and any other setting
            that `growrl compress --help` lists.

    Returns:
        A `CompressionResult`, or a list of them for a list of budgets.
    """
    settings, path = CompressionSettings(**given), as_path(out)
    if not settings.several:
        check_output(path, (_SUFFIX,), overwrite)
    elif path.suffix.lower() == _SUFFIX:
        raise GrowrlError(f"A list of budgets needs a folder, as in --out {path.with_suffix('')}.")
    search_working_folder()
    teacher, display = read_teacher(source, settings), Display(progress)
    protocol, results = teacher.protocol, []
    with (
        isolated_torch(Settings(env=protocol.env, seed=settings.seed)),
        closing(protocol.make_environment()) as env,
    ):
        spaces = own_spaces(env)
        unlimited = Budget(
            {}, _longest_info(teacher, settings), lambda net: spaces_of(net, *spaces)
        )
        budgets = _budgets(unlimited, settings, teacher.net)
        paths = [path / _file_name(budget) for budget in budgets] if settings.several else [path]
        for each in [*paths, path / TABLE, path / CURVE] if settings.several else ():
            check_output(each, (each.suffix,), overwrite)
        search = Search(teacher, env, settings, display)
        for budget in budgets:
            search.require(budget)
        judged, own_test = search.meet_teacher(), score_actions(teacher.act, env, protocol)
        for budget, file in zip(budgets, paths, strict=True):
            if settings.keep:
                students = search.smallest(settings.keep, budget)
            else:
                display.say(f"Students of at most {budget}:")
                students = search.students(budget)
            frames = search.teaching_frames, search.validation_frames
            info = _info(teacher, settings, *frames)
            test = export_and_test(students[0].net, file, info, env, protocol)
            results.append(
                CompressionResult(
                    file, judged, students, own_test, test, *frames, search.temperature
                )
            )
    if not settings.several:
        return results[0]
    write_overview(path, results)
    return results


def _budgets(unlimited: Budget, settings: CompressionSettings, teacher: nn.Module) -> list[Budget]:
    """The budgets of `settings` as counts. Each must ask for less than the teacher has."""
    wholes = {key: unlimited.measure(teacher, key) for key in settings.targets}
    rows = (dict(zip(wholes, row, strict=True)) for row in product(*settings.targets.values()))
    budgets = {str(budget): budget for budget in (unlimited.of(row, teacher) for row in rows)}
    for key, whole in wholes.items():
        if any(budget.limits[key] >= whole for budget in budgets.values()):
            cause = f"the teacher has only {whole:,} {LIMITS[key]}."
            raise SettingError(f"target_{key}", cause, "Ask for fewer.")
    return list(budgets.values())


def _file_name(budget: Budget) -> str:
    return "-".join(f"{limit}-{key}" for key, limit in budget.limits.items()) + _SUFFIX


def _info(teacher: Teacher, settings: CompressionSettings, taught: int, validated: int) -> Any:
    played = {"frames": taught, "validation_frames": validated, "seed": settings.seed}
    return teacher.info | {"compression": played}


def _longest_info(teacher: Teacher, settings: CompressionSettings) -> dict[str, Any]:
    """What a student's file will hold besides its weights, with room for any numbers."""
    test = PolicyEvaluation((-1e-100 / 3, -1e-100 / 7), 0, teacher.protocol)
    return {**_info(teacher, settings, 10**12, 10**12), **test.as_info()}
