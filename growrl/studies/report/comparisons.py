"""One arm against another: game by game, and across games."""

import statistics
from dataclasses import dataclass

import numpy as np

from growrl.studies.intervals import Estimate, Sample, across_games, ratio_of_means
from growrl.studies.report.evidence import Evidence


@dataclass(frozen=True)
class Comparison:
    arm: str
    reference: str
    samples: dict[str, Sample]
    ratios: dict[str, Estimate]
    """By game, the ratio of mean returns."""
    overall: Estimate
    """The interquartile mean of relative returns."""
    improvement: Estimate
    size: float
    """The arm's parameters as a share of the reference's, averaged over games."""

    @property
    def pairing(self) -> str:
        paired = [sample.paired for sample in self.samples.values()]
        return "paired" if all(paired) else "partly paired" if any(paired) else "unpaired"


Comparisons = dict[tuple[str, str], Comparison]


def compare_all(evidence: Evidence) -> Comparisons:
    """Each arm against the baseline and its own controls, by their two names."""
    pairs = [(arm, evidence.baseline) for arm in evidence.arms]
    pairs += [(arm, other) for arm, own in evidence.controls.items() for other in own.values()]
    return {
        (arm, other): _compare(evidence, arm, other)
        for arm, other in dict.fromkeys(pairs)
        if arm != other and evidence.shared_games(arm, other)
    }


def verdict(estimate: Estimate, seeds: int | None = None) -> str:
    """What the interval of a relative return allows one to say. `seeds` is for a single game."""
    if estimate.low is None or estimate.high is None:
        return "too few seeds" if seeds is None or seeds < 2 else "too noisy for a ratio"
    if estimate.low > 1 + 1e-6:
        return "higher"
    return "lower" if estimate.high < 1 - 1e-6 else "no detectable difference"


def _compare(evidence: Evidence, arm: str, other: str) -> Comparison:
    games = evidence.shared_games(arm, other)
    samples = {game: _sample(evidence, arm, other, game) for game in games}
    ratios = {game: ratio_of_means(sample) for game, sample in samples.items()}
    overall, improvement = across_games(list(samples.values()))
    sizes = [evidence.parameters(arm, game) / evidence.parameters(other, game) for game in games]
    return Comparison(arm, other, samples, ratios, overall, improvement, statistics.fmean(sizes))


def _sample(evidence: Evidence, arm: str, other: str, game: str) -> Sample:
    """Paired if each run of the side with fewer seeds shares a checkpoint with a partner."""
    sides = evidence.runs(arm, game), evidence.runs(other, game)
    pairs = [s for s, run in sides[0].items() if s in sides[1] and sides[1][s].root == run.root]
    paired = len(pairs) == min(map(len, sides))
    returns, reference = (
        np.array([side[seed].summary.test_return_mean for seed in (pairs if paired else side)])
        for side in sides
    )
    return Sample(returns, reference, paired)
