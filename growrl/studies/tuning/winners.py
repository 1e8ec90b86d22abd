"""The best trials: written as settings files, and run again on seeds that did not choose them."""

from dataclasses import replace

import numpy as np
from optuna.trial import FrozenTrial, TrialState

from growrl.errors import StoppedError
from growrl.files import write_atomically
from growrl.runs.toml_files import dump_settings
from growrl.studies.design import Treatment, dense_treatment
from growrl.studies.folder import StudyFolder
from growrl.studies.intervals import pareto_front
from growrl.studies.records import Manifest
from growrl.studies.runner import Runner
from growrl.studies.spec import ArmSpec, StudySpec, SweepSpec
from growrl.studies.sweep import Sweep
from growrl.studies.tuning.search import Search
from growrl.studies.tuning.store import TrialStore


async def search_and_retest(search: Search, runner: Runner, store: TrialStore) -> Manifest:
    spec = search.spec
    arms = spec.tune.winners + 2 if spec.tune.winners else 0
    repeats = arms * len(spec.fresh_seeds)
    runner.progress.unplanned["winners"] = (
        repeats * len(spec.games),
        repeats * search.frames // len(spec.seeds),
    )
    await search.run(runner, store)
    del runner.progress.unplanned["winners"]
    complete = [trial for trial in store.trials() if trial.state == TrialState.COMPLETE]
    if not complete:
        raise StoppedError("No trial completed. Mend what the failures say, and raise tune.trials.")
    best = choose(complete, spec.tune.winners)
    if not best:
        return runner.folder.read_manifest()
    winners = [search.space.treatment(f"trial {t.number}", t.user_attrs["settings"]) for t in best]
    _write_settings(search, runner.folder, winners)
    runner.observer.say(
        f"Running {', '.join(winner.name for winner in winners)} on fresh seeds, beside the "
        f"default. Their settings are in {runner.folder.winners}"
    )
    sweep = _rematch(search, winners)
    await sweep.run(runner, search.describe(store, [trial.number for trial in best]))
    return sweep.manifest


def choose(complete: list[FrozenTrial], count: int) -> list[FrozenTrial]:
    """The best distinct trials; with two objectives, some spread along the Pareto front."""
    if len(complete[0].values) == 1:
        distinct: dict[str, FrozenTrial] = {}
        for trial in sorted(complete, key=lambda trial: -trial.values[0]):
            distinct.setdefault(repr(sorted(trial.params.items())), trial)
        return list(distinct.values())[:count]
    front = pareto_front([(trial.values[1], trial.values[0]) for trial in complete])
    places = np.linspace(len(front) - 1, 0, min(count, len(front))).round()
    return [complete[front[int(place)]] for place in places]


def _write_settings(search: Search, folder: StudyFolder, winners: list[Treatment]) -> None:
    """One file a game, since a share of the dense network is another count in each."""
    for old in folder.winners.glob("trial-*.toml"):
        old.unlink()
    for winner in winners:
        for game in search.spec.games:
            job = search.design.job(winner, game, search.spec.fresh_seeds[0])
            name = f"{winner.name.replace(' ', '-')}-{job.key.rpartition('-seed')[0]}.toml"
            comment = f"The settings of {winner.name}, for: growrl train --config {name}"
            if job.parent:
                comment += (
                    f"\nIt was tuned as a branch off the dense run at frame {job.frames.start}. "
                    f"To run it so,\nadd a folder that stops there: --from ../runs/{job.parent.key}"
                )
            layers = search.design.layers(winner, game)
            write_atomically(folder.winners / name, dump_settings(layers, comment).encode())


def _rematch(search: Search, winners: list[Treatment]) -> Sweep:
    """A sweep of the winners, the dense run, and the default schedule at each winner's size."""
    spec, default = search.spec, search.space.default
    rivals = {}
    for winner in winners:
        sized = replace(default, name=f"default at the size of {winner.name}", size=winner.size)
        if "target_parameters" in (schedule := winner.settings.get("schedule", {})):
            sized = sized.changed(schedule={"target_parameters": schedule["target_parameters"]})
        same = (sized.size, sized.settings) == (default.size, default.settings)
        rivals[winner.name] = default if same else sized

    def is_dense(treatment: Treatment) -> bool:
        design = search.design
        return all(design.job(treatment, g, 0).key == design.dense(g, 0).key for g in spec.games)

    rivals = {name: rival for name, rival in rivals.items() if not is_dense(rival)}
    arms = {
        # These were checked as the search began.
        arm.name: ArmSpec.model_construct(settings=dict(arm.settings), size=arm.size)
        for arm in (dense_treatment(), *rivals.values(), *winners)
    }
    shared = {key: getattr(spec, key) for key in StudySpec.model_fields}
    shared["seeds"] = spec.fresh_seeds
    sweep = Sweep(SweepSpec(**shared, arms=arms), local=search.local)
    for arm in sweep.arms:
        if arm.name in rivals:
            arm.record.controls["default"] = rivals[arm.name].name
    return sweep
