"""Compare the arms of one or more study folders, as a page and as parts for a paper."""

import argparse

from growrl.cli.parsing import Parser
from growrl.cli.tables import print_table
from growrl.files import as_path
from growrl.runs.wording import printable


def configure(parser: Parser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", type=as_path, metavar="DIR", help="study folders, to be merged")
    add("-o", "--out", type=as_path, metavar="DIR", help="where to write (default: DIR/report)")
    add("--baseline", metavar="ARM", help="the arm that ratios refer to (default: the study's)")
    add("--overwrite", action="store_true", help="also replace files that no report wrote")


def run(arguments: argparse.Namespace) -> None:
    from growrl.studies.report import publish

    options = dict(vars(arguments))
    report = publish.report(*options.pop("folders"), **options)
    if report.headline.rows:
        print(printable(f"Test return relative to {report.baseline}, with 95% intervals:"))
        print_table(report.headline.header, report.headline.rows)
    for caution in report.cautions:
        print(printable(f"Caution: {caution}"))
    print(f"Report: {report.page}")
