"""A sweep: every arm on every game and seed, and the record of which run is which."""

import statistics
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import product

from growrl.errors import GrowrlError
from growrl.runs.settings import Settings
from growrl.studies import controls
from growrl.studies.arms import Arm, choose_baseline, plan_arms
from growrl.studies.design import Design, Treatment
from growrl.studies.jobs import Job
from growrl.studies.progress import StudyProgress
from growrl.studies.records import Entry, GridPoint, Manifest, Tuning, write_record
from growrl.studies.runner import RunFailedError, Runner, settle
from growrl.studies.spec import SweepSpec


class Sweep:
    """Making one checks the whole study, and writes nothing."""

    def __init__(self, spec: SweepSpec, *, local: bool = True) -> None:
        frames = [spec.branch_at, *(arm.branch_at or 0 for arm in spec.arms.values())]
        self.spec, self.design = spec, Design(spec, frames, local=local)
        self.arms = plan_arms(spec, self.design)
        self._jobs = {
            (place, game, seed): self._known_job(place, game, seed)
            for place, arm in enumerate(self.arms)
            for game, seed in product(spec.games, arm.seeds)
        }
        self._entries = {
            (place, game, seed): Entry(
                arm=self.arms[place].name, game=game, seed=seed, key=job.key if job else None
            )
            for (place, game, seed), job in self._jobs.items()
        }
        self.manifest = Manifest(
            title=spec.title or "study",
            baseline=choose_baseline(spec, self.design, self.arms),
            arms=[arm.record for arm in self.arms],
            runs=list(self._entries.values()),
        )

    def listing(self) -> list[tuple[Entry, Job | None]]:
        """Every run, trunks and grid points too. Those that wait for a result have no job yet."""
        rows = list(zip(self._entries.values(), self._jobs.values(), strict=True))
        helpers: dict[str, Job] = {}
        for job in self._jobs.values():
            while job and (job := job.origin):
                helpers[job.key] = job
        for arm, game in self._grids():
            if size := arm.sizes[game]:
                points, jobs = self._grid(arm, game, size)
                helpers |= {j.key: j for place in self._opening(points) for j in jobs[place]}
                rows += [(entry, None) for entry in self._sequel(points, game)]
        for key, job in helpers.items():
            entry = Entry(arm=job.name, game=job.settings.env, seed=job.settings.seed, key=key)
            rows.append((entry, job))
        return rows

    def foresee(self, progress: StudyProgress) -> None:
        """Tell `progress` of every run that is wanted for its result."""
        for _, job in self.listing():
            if job and not job.stop_at:
                progress.expect(job)
        for (place, game, seed), job in self._jobs.items():
            if job is None:
                frames = self._settings(self.arms[place], game).frames
                progress.unplanned[place, game, seed] = (1, frames)

    async def run(self, runner: Runner, tuning: Tuning | None = None) -> None:
        """Do whatever is not done. A run that fails is noted in the manifest."""
        self.manifest.tuning = tuning
        self._save(runner)
        self.foresee(runner.progress)
        plain = [cell for cell in self._jobs if self.arms[cell[0]].sized_as != "scratch"]
        cells = [self._run_cell(runner, *cell) for cell in plain]
        await settle([*cells, *(self._run_scratch(runner, *grid) for grid in self._grids())])

    def _grids(self) -> list[tuple[Arm, str]]:
        scratch = [arm for arm in self.arms if arm.sized_as == "scratch"]
        return [(arm, game) for arm in scratch for game in self.spec.games]

    def _settings(self, arm: Arm, game: str) -> Settings:
        return self.design.job(arm.treatment, game, 0).settings

    def _known_job(self, place: int, game: str, seed: int, size: int | None = None) -> Job | None:
        arm = self.arms[place]
        if arm.sized_as is None:
            return self.design.job(replace(arm.treatment, name=arm.name), game, seed)
        size = size or arm.sizes[game]
        if arm.sized_as == "scratch" or size is None:
            return None
        settings = self._settings(arm, game)
        control = controls.without_dendrites(self.design, arm.treatment, settings, arm.name, size)
        return self.design.job(control, game, seed)

    def _grid(self, arm: Arm, game: str, size: int) -> tuple[list[Treatment], list[list[Job]]]:
        """The points of the grid, and the jobs by which each is judged."""
        grid, settings = self.spec.scratch, self._settings(arm, game)
        points = controls.scratch_grid(self.design, grid, settings, arm.name, size)
        jobs = []
        for point in points:
            name = "grid point {network} at rate {learning_rate:g}".format(**point.settings)
            named = replace(point, name=name)
            jobs.append([self.design.job(named, game, s, disposable=True) for s in grid.grid_seeds])
        return points, jobs

    def _opening(self, points: list[Treatment]) -> list[int]:
        """The places of the points that wait for no other's result."""
        if self.spec.scratch.stepwise:
            return _alike(points, 0, "learning_rate")
        return list(range(len(points)))

    def _sequel(self, points: list[Treatment], game: str) -> list[Entry]:
        """The runs of a stepwise grid that wait for its best shape."""
        grid = self.spec.scratch
        rates = [points[at].settings["learning_rate"] for at in _alike(points, 0, "network")]
        return [
            Entry(arm=f"the grid's best shape at rate {rate:g}", game=game, seed=seed, key=None)
            for rate in (rates[1:] if grid.stepwise else [])
            for seed in grid.grid_seeds
        ]

    async def _run_cell(
        self, runner: Runner, place: int, game: str, seed: int, job: Job | None = None
    ) -> None:
        cell = place, game, seed
        try:
            job = job or self._jobs[cell]
            if job is None:
                size = await self._final_size(runner, self.arms[place], game, seed)
                job = self._known_job(place, game, seed, size)
            assert job is not None
            runner.progress.unplanned.pop(cell, None)
            if self._entries[cell].key is None:
                self._entries[cell].key = job.key
                self._save(runner)
            await runner.result(job)
        except (RunFailedError, GrowrlError) as error:
            self._fail(runner, cell, error)

    async def _final_size(self, runner: Runner, arm: Arm, game: str, seed: int) -> int:
        try:
            result = await runner.result(self.design.job(arm.treatment, game, seed))
        except RunFailedError:
            raise RunFailedError("the run whose size it takes failed") from None
        return result.summary.parameters

    async def _run_scratch(self, runner: Runner, arm: Arm, game: str) -> None:
        place = self.arms.index(arm)
        try:
            size = arm.sizes[game]
            if size is None:
                owner = next(own for own in self.arms if own.name == arm.treatment.name)
                sizes = await settle(self._final_size(runner, arm, game, s) for s in owner.seeds)
                size = statistics.median_high(sizes)
            best = await self._choose(runner, arm, game, size)
        except (RunFailedError, GrowrlError) as error:
            for seed in arm.seeds:
                self._fail(runner, (place, game, seed), error)
            return
        jobs = {seed: self.design.job(best, game, seed) for seed in arm.seeds}
        await settle(self._run_cell(runner, place, game, seed, job) for seed, job in jobs.items())

    async def _choose(self, runner: Runner, arm: Arm, game: str, size: int) -> Treatment:
        """The grid's point with the best validation return."""

        async def judge(place: int) -> float | None:
            with suppress(RunFailedError):
                results = await settle(map(runner.result, jobs[place]))
                return statistics.fmean(result.validation_return for result in results)
            return None

        async def leader(places: Iterable[int]) -> int | None:
            new = [place for place in places if place not in scores]
            scores.update(zip(new, await settle(map(judge, new)), strict=True))
            judged = {place: score for place, score in sorted(scores.items()) if score is not None}
            return max(judged, key=judged.__getitem__, default=None)

        points, jobs = self._grid(arm, game, size)
        scores: dict[int, float | None] = {}
        later = len(self._sequel(points, game))
        runner.progress.unplanned[arm.name, game] = (later, later * jobs[0][0].settings.frames)
        best = await leader(self._opening(points))
        runner.progress.unplanned.pop((arm.name, game))
        best = await leader(range(len(points)) if best is None else _alike(points, best, "network"))
        if best is None:
            raise RunFailedError("every point of its grid failed")
        for place, score in sorted(scores.items()):
            where = {key: points[place].settings[key] for key in ("network", "learning_rate")}
            where |= {"arm": arm.name, "game": game, "chosen": place == best}
            self.manifest.grid.append(GridPoint(validation_return=score, **where))
        self.manifest.grid.sort(key=lambda candidate: (candidate.arm, candidate.game))
        return points[best]

    def _fail(self, runner: Runner, cell: tuple[int, str, int], error: Exception) -> None:
        runner.progress.unplanned.pop(cell, None)
        self._entries[cell].error = str(error)
        self._save(runner)

    def _save(self, runner: Runner) -> None:
        write_record(runner.folder.manifest, self.manifest)


def _alike(points: list[Treatment], place: int, setting: str) -> list[int]:
    """The places of the points that share `setting` with the one at `place`."""
    value = points[place].settings[setting]
    return [at for at, point in enumerate(points) if point.settings[setting] == value]
