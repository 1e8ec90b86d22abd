"""Putting a report together, and writing its files.

- `report.html` and `report.md` are the whole report. The page needs no other file.
- The figure `relative` has the return across games against parameters, multiply-adds and wall time,
  with a line and a band for each method. `size`, `macs` and `bytes` have each game's.
- `profile` has performance profiles and the probability of improvement, `curves` the learning
  curves, and `tuning` the trials and the settings' importances.
- Each `*.tex` is a table for `booktabs`, and `methods.tex` has each arm's settings.
- `runs.csv`, `comparisons.csv` and `trials.csv` have the numbers, unrounded. Arms' names stay text:
  one that starts with `=`, `+`, `-` or `@` gets an apostrophe in front.
"""

from dataclasses import dataclass, field
from pathlib import Path

from growrl.errors import GrowrlError
from growrl.files import OwnFiles, PathLike, as_path
from growrl.studies.folder import StudyFolder
from growrl.studies.report import sections
from growrl.studies.report.cautions import cautions
from growrl.studies.report.comparisons import Comparisons, compare_all
from growrl.studies.report.conditions import describe_arms
from growrl.studies.report.document import PAGE, Document, Table
from growrl.studies.report.evidence import read_evidence
from growrl.studies.report.methods import methods, scope
from growrl.studies.report.sheets import sheets
from growrl.studies.report.trials import write_trials
from growrl.upgrades.studies import is_unlisted_report


@dataclass(frozen=True)
class Report:
    page: Path
    baseline: str
    headline: Table
    comparisons: Comparisons = field(repr=False)
    """By arm and reference."""
    cautions: list[str]


def report(
    folder: PathLike,
    *more: PathLike,
    out: PathLike | None = None,
    baseline: str | None = None,
    overwrite: bool = False,
) -> Report:
    """Compare the arms of one or more study folders. It reads their study.json and results/.

    Args:
        out: Where to write (default: report/ in the one folder).
        baseline: The arm that ratios refer to (default: the study's).
        overwrite: Also replace files that no earlier report wrote, or that were edited since.
    """
    if out is None and more:
        raise GrowrlError("A report on several folders belongs in none of them. Give --out DIR.")
    out = StudyFolder(as_path(folder)).report if out is None else as_path(out)
    evidence = read_evidence([as_path(path) for path in (folder, *more)], baseline)
    comparisons, doubts = compare_all(evidence), cautions(evidence)
    document = Document(evidence.title)
    if evidence.results:
        document.text(scope(evidence))
    document.cautions(doubts)
    if evidence.results:
        sections.write_comparisons(document, evidence, comparisons)
    for number, (title, tuning) in enumerate(evidence.tunings, 1):
        document.heading("Tuning" if title == evidence.title else f"Tuning: {title}")
        write_trials(document, tuning, "tuning" if number == 1 else f"tuning-{number}")
    if evidence.results:
        document.heading("Method")
        document.methods([methods(evidence, comparisons), *describe_arms(evidence)])
        document.text(sections.READING)
    files = document.files() | sheets(evidence, comparisons)
    own = OwnFiles(out, "report", is_unlisted_report)
    if not overwrite and (foreign := own.foreign(files)):
        raise GrowrlError(
            f"{foreign[0]} is no part of a report, or was edited. Give another --out, or replace "
            "it with --overwrite."
        )
    own.write(files)
    headline = sections.headline(evidence, comparisons)
    return Report(out / PAGE, evidence.baseline, headline, comparisons, doubts)
