"""Putting a report together, and writing its files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from growrl.errors import GrowrlError
from growrl.files import write_atomically
from growrl.studies.report import drawing, sections
from growrl.studies.report.cautions import cautions
from growrl.studies.report.comparisons import compare_all
from growrl.studies.report.document import Block, Cautions, Picture, Table, as_html, as_markdown
from growrl.studies.report.evidence import gather
from growrl.studies.report.sheets import sheets
from growrl.studies.report.trials import tuning_section

_PAGE = "report.html"


@dataclass(frozen=True)
class Report:
    page: Path
    baseline: str
    headline: Table
    cautions: list[str]


def write_report(folders: Sequence[Path], out: Path, baseline: str | None = None) -> Report:
    """Report on the study `folders` together. It reads only their study.json and results/."""
    evidence = gather(folders, baseline)
    comparisons, doubts = compare_all(evidence), cautions(evidence)
    blocks: list[Block] = [sections.scope(evidence)] if evidence.results else []
    blocks += [Cautions(doubts)] if doubts else []
    with drawing.styled():
        if evidence.results:
            blocks += sections.comparison_sections(evidence, comparisons)
        for number, (title, tuning) in enumerate(evidence.tunings, 1):
            file = "tuning.png" if number == 1 else f"tuning-{number}.png"
            blocks += tuning_section(None if title == evidence.title else title, tuning, file)
    blocks += sections.method() if evidence.results else []
    files = {
        _PAGE: as_html(evidence.title, blocks).encode(),
        "report.md": as_markdown(evidence.title, blocks).encode(),
        **{block.file: block.png for block in blocks if isinstance(block, Picture)},
        **sheets(evidence, comparisons),
    }
    taken = [name for name in files if (out / name).exists()]
    if taken and _PAGE not in taken:
        raise GrowrlError(f"{out / taken[0]} is no part of a report. Give another --out.")
    for name, data in files.items():
        write_atomically(out / name, data)
    return Report(out / _PAGE, evidence.baseline, sections.headline(evidence, comparisons), doubts)
