"""A sweep: every arm on every game and seed, and the record of which run is which."""

import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from growrl.errors import GrowrlError, within
from growrl.files import as_path
from growrl.studies import controls
from growrl.studies.arms import Arm, choose_baseline, plan_arms
from growrl.studies.design import Design, Treatment
from growrl.studies.folder import StudyFolder
from growrl.studies.jobs import Job
from growrl.studies.progress import StudyProgress
from growrl.studies.records import Entry, GridPoint, Manifest
from growrl.studies.runner import RunFailedError, Runner, settle
from growrl.studies.spec import read_sweep

_MOST_RUNS = 100_000


@dataclass(eq=False)
class Cell:
    """One arm on one game and seed. It has no job while it waits for another run's result."""

    arm: Arm
    entry: Entry
    job: Job | None


class Sweep:
    """`stored` is the record of a finished sweep that this one is reported beside."""

    def __init__(
        self,
        design: Design,
        arms: list[Arm],
        baseline: str | None = None,
        stored: Manifest | None = None,
    ) -> None:
        self.design, self._stored, games = design, stored, design.spec.games
        if (count := len(games) * sum(len(arm.seeds) for arm in arms)) > _MOST_RUNS:
            raise GrowrlError(f"it has {count:,} runs, and the limit is {_MOST_RUNS:,}. Split it.")
        self._cells = []
        for arm in arms:
            for game, seed in product(games, arm.seeds):
                job = self._job(arm, game, seed, arm.sizes.get(game))
                entry = Entry(arm=arm.name, game=game, seed=seed, key=job.key if job else None)
                self._cells.append(Cell(arm, entry, job))
        self._grids = [(arm, game) for arm in arms if arm.grid for game in games]
        records = [arm.record for arm in arms]
        self.manifest = Manifest(
            title=design.spec.title or "study",
            baseline=choose_baseline(design, records + (stored.arms if stored else []), baseline),
            arms=records,
            runs=[cell.entry for cell in self._cells],
            beside=stored is not None,
        )

    def listing(self) -> list[tuple[Entry, Job | None]]:
        """Every run, trunks and grid points too. Those that wait for a result have no job yet."""
        rows = [(cell.entry, cell.job) for cell in self._cells]
        helpers: dict[str, Job] = {}
        for _, job in rows:
            while job and (job := job.origin):
                helpers[job.key] = job
        for arm, game in self._grids:
            if size := arm.sizes[game]:
                grid = self._grid(arm, game, size)
                helpers |= {job.key: job for point in grid.opening for job in grid.jobs(point)}
                for rate, seed in product(grid.later_rates, grid.seeds):
                    name = f"the grid's best shape at rate {rate:g}"
                    rows.append((Entry(arm=name, game=game, seed=seed), None))
        listed = {entry.key for entry, _ in rows}  # A teacher is often an arm as well.
        for key, job in helpers.items():
            if key not in listed:
                entry = Entry(arm=job.name, game=job.settings.env, seed=job.settings.seed, key=key)
                rows.append((entry, job))
        return rows

    def foresee(self, progress: StudyProgress) -> None:
        """Tell `progress` of every run that is wanted for its result."""
        for _, job in self.listing():
            if job and not job.stop_at:
                progress.expect(job)
        for cell in self._cells:
            if cell.job is None:
                like = self.design.job(cell.arm.treatment, cell.entry.game, 0)
                frames = like.frames.stop if cell.arm.grid else len(like.frames)
                progress.unplanned[cell] = frames
        for arm, game in self._grids:
            # Whatever size the grid will have, it has about this many points.
            grid = self._grid(arm, game, arm.sizes[game] or self.design.size(arm.treatment, game))
            unknown = 0 if arm.sizes[game] else len(grid.opening)
            progress.unplanned[arm.name, game] = (unknown + len(grid.later_rates)) * grid.frames

    async def run(self, runner: Runner) -> None:
        """Do whatever is not done. A run that fails is noted in the manifest."""
        if self._stored:
            runner.folder.keep_beside(self._stored)
        runner.save(self.manifest)
        self.foresee(runner.progress)
        cells = [self._run_cell(runner, cell) for cell in self._cells if not cell.arm.grid]
        await settle([*cells, *(self._run_scratch(runner, *grid) for grid in self._grids)])

    def _grid(self, arm: Arm, game: str, size: int) -> controls.Grid:
        assert arm.grid is not None
        return controls.Grid(self.design, arm.grid, arm.treatment, game, size)

    def _job(self, arm: Arm, game: str, seed: int, size: int | None) -> Job | None:
        treatment = arm.treatment
        if arm.sizes:
            if arm.grid or size is None:
                return None
            treatment = controls.without_dendrites(self.design, treatment, game, size)
        return self.design.job(replace(treatment, name=arm.name), game, seed)

    async def _run_cell(self, runner: Runner, cell: Cell) -> None:
        arm, entry = cell.arm, cell.entry
        try:
            if cell.job is None:
                size = await self._final_size(runner, arm, entry.game, entry.seed)
                cell.job = self._job(arm, entry.game, entry.seed, size)
            assert cell.job is not None
            if runner.progress.unplanned.pop(cell, None):
                entry.key = cell.job.key
                runner.save(self.manifest)
            await runner.result(cell.job)
        except (RunFailedError, GrowrlError) as error:
            self._fail(runner, [cell], error)

    async def _final_size(self, runner: Runner, arm: Arm, game: str, seed: int) -> int:
        try:
            result = await runner.result(self.design.job(arm.treatment, game, seed))
        except RunFailedError:
            raise RunFailedError("the run whose size it takes failed") from None
        return result.summary.parameters

    async def _run_scratch(self, runner: Runner, arm: Arm, game: str) -> None:
        cells = [cell for cell in self._cells if cell.arm is arm and cell.entry.game == game]
        try:
            size = arm.sizes[game]
            if size is None:
                seeds = [c.entry.seed for c in self._cells if c.arm.name == arm.treatment.name]
                sizes = await settle(self._final_size(runner, arm, game, s) for s in set(seeds))
                size = statistics.median_high(sizes)
            best = await self._choose(runner, arm, game, size)
        except (RunFailedError, GrowrlError) as error:
            runner.progress.unplanned.pop((arm.name, game), None)
            self._fail(runner, cells, error)
            return
        for cell in cells:
            cell.job = self.design.job(best, game, cell.entry.seed)
        await settle(self._run_cell(runner, cell) for cell in cells)

    async def _choose(self, runner: Runner, arm: Arm, game: str, size: int) -> Treatment:
        """The grid's point with the best validation return."""
        grid = self._grid(arm, game, size)
        scores: dict[controls.ShapeAndRate, float] = {}

        async def judge(point: controls.ShapeAndRate) -> None:
            with suppress(RunFailedError):
                results = await settle(map(runner.result, grid.jobs(point)))
                scores[point] = statistics.fmean(result.validation_return for result in results)

        def leader() -> controls.ShapeAndRate | None:
            judged = [point for point in grid.points if point in scores]
            return max(judged, key=scores.__getitem__, default=None)

        runner.progress.unplanned[arm.name, game] = len(grid.later_rates) * grid.frames
        await settle(map(judge, grid.opening))
        del runner.progress.unplanned[arm.name, game]
        first = leader()
        tried = [p for p in grid.points if p in grid.opening or not first or p[0] == first[0]]
        await settle(judge(point) for point in tried if point not in grid.opening)
        if (best := leader()) is None:
            raise RunFailedError("every point of its grid failed")
        for point in tried:
            where = {"arm": arm.name, "game": game, "chosen": point == best, **point._asdict()}
            self.manifest.grid.append(GridPoint(validation_return=scores.get(point), **where))
        self.manifest.grid.sort(key=lambda candidate: (candidate.arm, candidate.game))
        return grid.treatment(best, arm.name)

    def _fail(self, runner: Runner, cells: list[Cell], error: Exception) -> None:
        for cell in cells:
            runner.progress.unplanned.pop(cell, None)
            cell.entry.error = str(error)
        runner.save(self.manifest)


def plan_sweep(source: Path, folder: StudyFolder | None = None, *, local: bool = True) -> Sweep:
    """Check the whole study file `source`, and that `folder` can take it. Nothing is written."""
    spec = read_sweep(source)
    earlier = folder.require_kind(tuning=False) if folder else None
    with within(source):
        frames = [spec.branch_at, *(arm.branch_at or 0 for arm in spec.arms.values())]
        beside = None if spec.beside is None else StudyFolder(as_path(spec.beside))
        if beside and folder:
            if beside.path.resolve() == folder.path.resolve():
                raise GrowrlError("beside: it is this study's own folder. Give another --out.")
            folder.beside = beside.path
        design = Design(spec, frames, folder, local, beside)
        arms = plan_arms(spec, design, earlier.arms if earlier else [])
        stored = _on_games(beside, spec.games) if beside else None
        return Sweep(design, arms, spec.baseline, stored)


def _on_games(folder: StudyFolder, games: Sequence[str]) -> Manifest:
    """The folder's record, for `games` alone. All arms are then compared on the same games."""
    manifest = folder.read_manifest()
    manifest.runs = [entry for entry in manifest.runs if entry.game in games]
    manifest.grid = [point for point in manifest.grid if point.game in games]
    return manifest
