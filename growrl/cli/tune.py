"""Search for the best phase schedule, or any other settings, with Optuna.

Trials are scored on validation episodes. The winners are then tested on fresh seeds.
Run it again to go on, or to add trials after raising tune.trials.
"""

import argparse

from growrl.cli.parsing import Parser
from growrl.cli.study import add_study_flags, conclude, prepare, running
from growrl.cli.tables import print_table
from growrl.errors import within
from growrl.studies.report.wording import counted


def configure(parser: Parser) -> None:
    add_study_flags(parser, dry_run="check the file and show the space; start and write nothing")
    parser.add_argument(
        "--storage", metavar="URL", help="an Optuna storage, in place of the file's"
    )


def run(arguments: argparse.Namespace) -> None:
    from growrl.studies.tuning.ledger import open_ledger
    from growrl.studies.tuning.plan import read_tuning
    from growrl.studies.tuning.search import Search
    from growrl.studies.tuning.stopping import BelowMedian
    from growrl.studies.tuning.winners import tune

    folder, spec = prepare(arguments), read_tuning(arguments.study)
    options = spec.tune.model_copy(update={"storage": arguments.storage or spec.tune.storage})
    with within(arguments.study):
        search = Search(spec, local=arguments.cluster is None)
    if arguments.dry_run:
        rows = [[name, str(dimension)] for name, dimension in search.space.dimensions.items()]
        print_table(["setting", "values"], rows, left=2)
        print(
            f"\n{counted(options.trials, 'trial')}, each of up to "
            f"{counted(len(search.cells), 'run')} and {search.frames:,} frames. Then "
            f"{counted(options.winners, 'winner')} on "
            f"{counted(len(spec.fresh_seeds), 'fresh seed')}."
        )
        return
    with (
        running(arguments, folder) as runner,
        open_ledger(folder, options, BelowMedian()) as ledger,
    ):
        ledger.require_same(search.terms())
        folder.keep_source(arguments.study)
        manifest = runner.drive(lambda: tune(search, runner, ledger))
    conclude(folder, manifest)
