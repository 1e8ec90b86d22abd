"""The README's plot, which is the figure `relative` of the benchmark's report. It runs nothing.

python -m experiments.benchmark.figure
"""

from functools import partial
from pathlib import Path

from growrl.studies.report.comparisons import compare_all
from growrl.studies.report.drawing import SCREEN
from growrl.studies.report.evidence import read_evidence
from growrl.studies.report.figures import relative_returns

HERE = Path(__file__).parent

if __name__ == "__main__":
    evidence = read_evidence([HERE / "results"])
    draw = partial(relative_returns, evidence, compare_all(evidence))
    for name, image in SCREEN.files("return-against-size", draw).items():
        (HERE.parents[1] / "docs" / "images" / name).write_bytes(image)
