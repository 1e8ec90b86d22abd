"""What compressing gives, and the table and the curve of several budgets."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from growrl.compression.search import Candidate
from growrl.evaluation.protocol import PolicyEvaluation

TABLE, CURVE = "budgets.csv", "budgets.png"
_COLUMNS = ("policy", "network", "parameters", "macs", "bytes", "test_mean", "test_sem")


@dataclass(frozen=True)
class CompressionResult:
    """The frames are all that had been played when this student was written."""

    policy_path: Path
    teacher: Candidate
    students: list[Candidate]  # the best of each shell, the chosen one first
    teacher_test: PolicyEvaluation
    student_test: PolicyEvaluation
    bytes: int  # of the file, or of a C header's constants
    teaching_frames: int
    validation_frames: int
    temperature: float | None  # continuous actions have none


def overview(results: Sequence[CompressionResult]) -> dict[str, bytes]:
    """The table and the curve, by their files' names."""
    from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

    from growrl.tracking.plot import BLUE, GREY, Curves, add_legend

    teacher, own = results[0].teacher, results[0].teacher_test
    text = io.StringIO()
    table = csv.writer(text)
    table.writerows(
        [_COLUMNS, ["", teacher.name, *vars(teacher.size).values(), "", own.mean, own.sem]]
    )
    for result in results:
        path, student, test = result.policy_path, result.students[0], result.student_test
        sizes = *vars(student.size).values(), result.bytes
        table.writerow([path.name, student.name, *sizes, test.mean, test.sem])

    figure = Curves(figsize=(9, 3.8), dpi=130, layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, key, label in zip(
        panels, ("parameters", "macs"), ("parameters", "multiply-adds"), strict=True
    ):
        points = [(getattr(r.students[0].size, key), r.student_test) for r in results]
        sizes, tests = zip(*sorted(points, key=lambda point: point[0]), strict=True)
        means, errors = [test.mean for test in tests], [test.sem or 0 for test in tests]
        axes.errorbar(sizes, means, errors, color=BLUE, marker="o", label="students")
        at = getattr(teacher.size, key)
        axes.errorbar(at, own.mean, own.sem, color=GREY, fmt="D", label="teacher")
        axes.axhline(own.mean, color=GREY, linestyle=":")
        axes.set(xscale="log", xlabel=label)
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), minor_formatter=NullFormatter())
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("test return, ± standard error")
    add_legend(figure)
    title = f"{own.protocol.env_name}, {len(own.returns)} test episodes"
    figure.suptitle(title, parse_math=False)
    return {TABLE: text.getvalue().encode(), CURVE: figure.png()}
