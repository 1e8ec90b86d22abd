"""Stopping bad trials early, without favouring those that put off their cut."""

import statistics

import optuna
from optuna.trial import FrozenTrial, TrialState

from growrl.runs.folder import RunFolder
from growrl.runs.history import read_columns
from growrl.studies.jobs import Job

RUNGS = (0.4, 0.6, 0.8)  # shares of a trial's first run at which it is looked at
_RIVALS = 4
_VALIDATIONS = 3


class BelowMedian(optuna.pruners.BasePruner):
    """Stops a trial whose latest score is under the median of all others' at the same step.

    Optuna's `MedianPruner` judges a trial by its best step, so one lucky game would carry it.
    """

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        step = trial.last_step
        if step is None:
            return False
        others = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE, TrialState.PRUNED])
        rivals = [t.intermediate_values[step] for t in others if step in t.intermediate_values]
        if len(rivals) < _RIVALS:
            return False
        return trial.intermediate_values[step] < statistics.median(rivals)


def rung_frames(job: Job) -> list[int]:
    return [job.frames.start + max(1, round(share * len(job.frames))) for share in RUNGS]


def recent_return(job: Job, run: RunFolder, frame: int) -> float | None:
    """The mean of the last validations up to `frame`, if all were within the size budget."""
    if not run.validations.exists():
        return None
    columns = "frame", "return_mean", "parameters", "macs"
    table = dict(zip(columns, read_columns(run.validations, *columns), strict=True))
    frames, returns = table["frame"], table["return_mean"]
    last = ((frames > job.frames.start) & (frames <= frame)).nonzero()[0][-_VALIDATIONS:]
    # The logs do not have the bytes, so a trial with that target is never stopped early.
    targets = job.settings.schedule.targets.items()
    if len(last) < _VALIDATIONS or any(
        key not in table or table[key][last].max() > limit for key, limit in targets
    ):
        return None
    return float(returns[last].mean())
