"""Reading study folders, and merging them into one body of results."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from growrl.errors import DamagedFileError, GrowrlError, unknown
from growrl.studies.folder import StudyFolder
from growrl.studies.records import Entry, GridPoint, Manifest, Result, Tuning
from growrl.studies.report.timing import scale_times


@dataclass
class Evidence:
    title: str
    baseline: str
    arms: list[str] = field(default_factory=list)
    """Those with a result, the baseline first."""
    games: list[str] = field(default_factory=list)
    results: dict[tuple[str, str], dict[int, Result]] = field(default_factory=dict)
    """By arm and game, then by seed."""
    entries: dict[tuple[str, str, int], Entry] = field(default_factory=dict)
    method_of: dict[str, str] = field(default_factory=dict)
    """By arm. Arms that differ only in their size have one method."""
    controls: dict[str, dict[str, str]] = field(default_factory=dict)
    grid: list[GridPoint] = field(default_factory=list)
    tunings: list[tuple[str, Tuning]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def all_runs(self) -> list[Result]:
        return [run for runs in self.results.values() for run in runs.values()]

    @property
    def methods(self) -> dict[str, list[str]]:
        """The arms of each method, the baseline's first."""
        methods: dict[str, list[str]] = {}
        for arm in self.arms:
            methods.setdefault(self.method_of[arm], []).append(arm)
        return methods

    def runs(self, arm: str, game: str) -> dict[int, Result]:
        return dict(sorted(self.results.get((arm, game), {}).items()))

    def returns(self, arm: str, game: str) -> list[float]:
        return [result.summary.test_return_mean for result in self.runs(arm, game).values()]

    def parameters(self, arm: str, game: str) -> float:
        return self.mean("parameters", arm, game)

    def mean(self, key: str, arm: str, game: str) -> float:
        """Of one entry of the runs' summaries."""
        return statistics.fmean(getattr(r.summary, key) for r in self.runs(arm, game).values())

    def arms_of(self, game: str) -> list[str]:
        return [arm for arm in self.arms if (arm, game) in self.results]

    def shared_games(self, arm: str, other: str) -> list[str]:
        return [g for g in self.games if (arm, g) in self.results and (other, g) in self.results]

    def unfinished(self) -> list[Entry]:
        entries = self.entries.values()
        return [e for e in entries if e.seed not in self.results.get((e.arm, e.game), {})]


def read_evidence(paths: Sequence[Path], baseline: str | None = None) -> Evidence:
    """The results in the study folders `paths`. Arms merge if both name and settings agree."""
    folders = [StudyFolder(path) for path in {path.resolve(): path for path in paths}.values()]
    manifests = [folder.read_manifest() for folder in folders]
    title = " + ".join(dict.fromkeys(manifest.title for manifest in manifests))
    evidence = Evidence(title, manifests[0].baseline)
    studies = list(zip(folders, manifests, strict=True))
    stored = [StudyFolder(folder.beside) for folder, manifest in studies if manifest.beside]
    studies = [(folder, folder.read_manifest()) for folder in stored] + studies
    definitions: dict[str, dict[str, str]] = {}
    for folder, manifest in studies:
        _merge(evidence, folder, manifest, _names(evidence, folder, manifest, definitions))
    finished = {arm for arm, _ in evidence.results}
    arms = [arm for arm in definitions if arm in finished]
    if not arms and not evidence.tunings:
        raise GrowrlError(f"No run in {paths[0]} has finished. Run the study first.")
    if baseline is not None and baseline not in arms:
        raise unknown("arm", baseline, arms)
    wanted = baseline or evidence.baseline
    evidence.baseline = wanted if wanted in arms or not arms else arms[0]
    if evidence.baseline != wanted:
        evidence.notes.append(f"The baseline, {wanted}, has no result. {arms[0]} stands in for it.")
    evidence.arms = sorted(arms, key=lambda arm: arm != evidence.baseline)
    evidence.games = list(dict.fromkeys(game for _, game in evidence.results))
    evidence.notes += scale_times(evidence.results, evidence.baseline)
    return evidence


def _names(
    evidence: Evidence, folder: StudyFolder, manifest: Manifest, known: dict[str, dict[str, str]]
) -> dict[str, str]:
    """The name in the report of each arm of `manifest`."""
    names = {}
    for arm in manifest.arms:
        name = arm.name
        while any(known.get(name, {}).get(g, key) != key for g, key in arm.definition.items()):
            name += f" ({folder.path.resolve().name})"
        if name != arm.name:
            evidence.notes.append(
                f"The arm {arm.name} has other settings or code in {folder.path.resolve().name}, "
                f"so that one is shown apart, as {name}."
            )
        known.setdefault(name, {}).update(arm.definition)
        names[arm.name] = name
    return names


def _merge(
    evidence: Evidence, folder: StudyFolder, manifest: Manifest, names: dict[str, str]
) -> None:
    for arm in manifest.arms:
        apart = names[arm.name].removeprefix(arm.name)
        evidence.method_of.setdefault(names[arm.name], (arm.method or arm.name) + apart)
        controls = {kind: names.get(name, name) for kind, name in arm.controls.items()}
        evidence.controls.setdefault(names[arm.name], {}).update(controls)
    for point in manifest.grid:
        point.arm = names.get(point.arm, point.arm)
        evidence.grid += [] if point in evidence.grid else [point]
    for entry in manifest.runs:
        entry.arm = names.get(entry.arm, entry.arm)
        if entry.seed in evidence.results.get((entry.arm, entry.game), {}):
            continue
        evidence.entries[entry.arm, entry.game, entry.seed] = entry
        if entry.key is None or entry.error:
            continue
        try:
            result = folder.read_result(entry.key)
        except FileNotFoundError:
            continue
        except DamagedFileError:
            entry.error = f"results/{entry.key}.json is damaged"
            continue
        evidence.results.setdefault((entry.arm, entry.game), {})[entry.seed] = result
    if tuning := manifest.tuning:
        ran = {arm for arm, _ in evidence.results}
        tuning.winners = [n for n in tuning.winners if names.get(f"trial {n}") in ran]
        evidence.tunings.append((manifest.title, tuning))
