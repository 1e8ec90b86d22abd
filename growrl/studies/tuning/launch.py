"""`growrl.tune`: the trials, and then the winners on fresh seeds."""

from pathlib import Path

import optuna

from growrl.errors import GrowrlError, within
from growrl.files import PathLike, as_path, search_working_folder
from growrl.studies.folder import StudyFolder
from growrl.studies.launch import Execution, conclude, running
from growrl.studies.tuning.plan import read_tuning
from growrl.studies.tuning.search import Search
from growrl.studies.tuning.stopping import BelowMedian
from growrl.studies.tuning.store import open_store
from growrl.studies.tuning.winners import search_and_retest


def tune(
    study: PathLike,
    *,
    out: PathLike | None = None,
    sampler: optuna.samplers.BaseSampler | None = None,
    pruner: optuna.pruners.BasePruner | None = None,
    storage: str | None = None,
    workers: int | None = None,
    cluster: str | Path | None = None,
    progress: bool = True,
) -> optuna.Study:
    """Search the space of a tuning file. `out`, `workers`, `cluster` and `progress` are `sweep`'s.

    Args:
        study: The tuning file.
        sampler: Any Optuna sampler (default: TPE, seeded by the file's `sampler_seed`).
        pruner: Any Optuna pruner (default: stop a trial whose latest score is below the median).
        storage: An Optuna storage URL, in place of the file's.
    """
    source, execution = as_path(study), Execution(workers=workers, cluster=cluster)
    search, folder = plan_search(source, local=cluster is None), StudyFolder.of(source, out)
    options = search.spec.tune.replace(storage=storage or search.spec.tune.storage)
    if pruner and not options.stops_early:
        raise GrowrlError(
            f"{source} stops no trial early, so the pruner would do nothing. "
            "Set stop_early = true and objective = 'return', or leave the pruner out."
        )
    with (
        running(source, folder, execution, progress) as runner,
        open_store(folder, options, sampler, pruner or BelowMedian()) as store,
    ):
        store.require_same(search.terms())
        folder.keep_source(source)
        manifest = runner.drive(lambda: search_and_retest(search, runner, store))
    conclude(runner, manifest)
    return store.study


def plan_search(source: Path, *, local: bool) -> Search:
    """Check the tuning file `source`. Nothing is written."""
    search_working_folder()
    spec = read_tuning(source)
    with within(source):
        return Search(spec, local=local)
