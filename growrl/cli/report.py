"""Compare the arms of one or more study folders, as a page, Markdown, CSV and PNG."""

import argparse

from growrl.cli.parsing import Parser, user_path
from growrl.cli.tables import print_table, printable
from growrl.errors import GrowrlError
from growrl.studies.folder import StudyFolder


def configure(parser: Parser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", type=user_path, metavar="DIR", help="study folders, to be merged")
    add("-o", "--out", type=user_path, metavar="DIR", help="where to write (default: DIR/report)")
    add("--baseline", metavar="ARM", help="the arm that ratios refer to (default: the study's)")


def run(arguments: argparse.Namespace) -> None:
    from growrl.studies.report.publish import write_report

    if arguments.out is None and len(arguments.folders) > 1:
        raise GrowrlError("A report on several folders belongs in none of them. Give --out DIR.")
    out = arguments.out or StudyFolder(arguments.folders[0]).report
    report = write_report(arguments.folders, out, arguments.baseline)
    if report.headline.rows:
        print(printable(f"Test return relative to {report.baseline}, with 95% intervals:"))
        print_table(report.headline.header, report.headline.rows)
    for caution in report.cautions:
        print(printable(f"Caution: {caution}"))
    print(f"Report: {report.page}")
