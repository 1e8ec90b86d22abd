"""`growrl.tune`: the trials, and then the winners on seeds that did not choose them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import optuna
from optuna.trial import FrozenTrial

from growrl.errors import GrowrlError, StoppedError
from growrl.files import OwnFiles, PathLike, as_path
from growrl.options import TARGETS
from growrl.runs.toml_files import dump_settings
from growrl.runs.unused import without_wasted
from growrl.studies.arms import checked_arm
from growrl.studies.design import Treatment, dense_treatment
from growrl.studies.folder import StudyFolder
from growrl.studies.intervals import pareto_front
from growrl.studies.jobs import slug
from growrl.studies.launch import Execution, running
from growrl.studies.runner import Runner
from growrl.studies.sweep import Sweep
from growrl.studies.tuning.search import TrialSearch
from growrl.studies.tuning.stopping import BelowMedian
from growrl.studies.tuning.store import TrialStore, open_store
from growrl.upgrades.studies import is_unlisted_winner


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
            It sees steps 0, 1 and 2 at 40%, 60% and 80% of a trial's first run, and one more
            after each run but the last.
        storage: An Optuna storage URL, in place of the file's.
    """
    source, execution = as_path(study), Execution(workers=workers, cluster=cluster)
    folder = StudyFolder.of(source, out)
    search = TrialSearch(source, folder, local=cluster is None)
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
        store.require_scales({n: own.distribution for n, own in search.space.dimensions.items()})
        store.require_same(search.terms())
        folder.keep_source(source, search.design.beginnings)
        runner.drive(lambda: _search_and_retest(search, runner, store))
    return store.study


async def _search_and_retest(search: TrialSearch, runner: Runner, store: TrialStore) -> None:
    spec = search.spec
    repeats = (spec.tune.winners + 2 if spec.tune.winners else 0) * len(spec.fresh_seeds)
    runner.progress.unplanned["winners"] = repeats * search.frames // len(spec.seeds)
    await search.run(runner, store)
    del runner.progress.unplanned["winners"]
    complete = store.distinct()
    if not complete:
        raise StoppedError("No trial completed. Mend what the failures say, and raise tune.trials.")
    best = choose(complete, spec.tune.winners)
    if not best:
        return
    winners = [search.space.treatment(f"trial {t.number}", t.user_attrs["settings"]) for t in best]
    _write_settings(search, runner, winners)
    runner.observer.say(
        f"Running {', '.join(winner.name for winner in winners)} on fresh seeds, beside the "
        f"default. Their settings are in {runner.folder.winners}"
    )
    sweep = _retest_sweep(search, winners)
    sweep.manifest.tuning = search.describe(store, [trial.number for trial in best])
    await sweep.run(runner)


def choose(complete: list[FrozenTrial], count: int) -> list[FrozenTrial]:
    """The best trials or, with two objectives, some that are spread along the Pareto front."""
    if len(complete[0].values) == 1:
        return sorted(complete, key=lambda trial: -trial.values[0])[:count]
    front = pareto_front([(trial.values[1], trial.values[0]) for trial in complete])
    places = np.linspace(len(front) - 1, 0, min(count, len(front))).round()
    return [complete[front[int(place)]] for place in places]


def _write_settings(search: TrialSearch, runner: Runner, winners: list[Treatment]) -> None:
    """One file a game, since a share of the dense network is another count in each."""
    files = {}
    for winner in winners:
        for game in search.spec.games:
            job = search.design.job(winner, game, search.spec.fresh_seeds[0])
            name = f"{winner.name.replace(' ', '-')}-{slug(game)}.toml"
            comment = f"The settings of {winner.name}, for: growrl train --config {name}"
            if job.parent:
                comment += (
                    f"\nIt was tuned as a branch off the dense run at frame {job.frames.start}. "
                    f"To run it so,\nadd a folder that stops there: --from ../runs/{job.parent.key}"
                )
            layers = without_wasted(search.design.layers(winner, game))
            layers["preprocessing"] = job.settings.preprocessing
            files[name] = dump_settings(layers, comment).encode()
    own = OwnFiles(runner.folder.winners, "winners", is_unlisted_winner)
    for path in own.foreign(files):
        runner.observer.notice(f"{path} is not as growrl wrote it, and stays. Move it to get ours.")
        del files[path.name]
    own.write(files)


def _retest_sweep(search: TrialSearch, winners: list[Treatment]) -> Sweep:
    """A sweep of the winners, the dense run, and the default schedule at each winner's size."""
    design, default, seeds = search.design, search.space.default, search.spec.fresh_seeds
    dense, rivals, arms = checked_arm(design, dense_treatment(), seeds), {}, []
    for winner in winners:
        sized = replace(default, name=f"default at the size of {winner.name}", size=winner.size)
        schedule = winner.settings.get("schedule", {})
        if targets := {key: schedule[key] for key in TARGETS if key in schedule}:
            sized = sized.changed(schedule=targets)
        same = (sized.size, sized.settings) == (default.size, default.settings)
        rival = checked_arm(design, default if same else sized, seeds)
        arms.append(checked_arm(design, winner, seeds))
        if rival.record.definition != dense.record.definition:
            rivals[rival.name], arms[-1].record.controls["default"] = rival, rival.name
    return Sweep(design, [dense, *rivals.values(), *arms])
