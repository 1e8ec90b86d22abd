"""From a study's tables to jobs, and the check that each could start."""

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from growrl.agents.shapes import Sizer
from growrl.errors import GrowrlError, SettingError, UnusedSettingWarning, within
from growrl.files import search_working_folder
from growrl.options import TARGETS, part_of
from growrl.runs.continuation import branched_settings
from growrl.runs.recipes import merge, resolve
from growrl.runs.settings import Settings
from growrl.studies.folder import StudyFolder
from growrl.studies.jobs import Job
from growrl.studies.spec import StudySpec

_STATIC = {"strategy": "static", "schedule": {"plan": [], **dict.fromkeys(TARGETS)}}
_STRIDE = 100  # a run can pause at each multiple of this, if no rollout is under way


@dataclass(frozen=True)
class Treatment:
    """What an arm or a trial does differently from the study's settings."""

    name: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    size: float | None = None
    branch_at: int = 0

    def changed(self, **settings: Any) -> "Treatment":
        return replace(self, settings=merge(self.settings, settings))


def dense_treatment(name: str = "dense", **settings: Any) -> Treatment:
    """The study's settings with no restructuring."""
    return Treatment(name, merge(_STATIC, settings))


class Design:
    """Makes the jobs of one study. `branch_frames` are all the frames at which they branch."""

    def __init__(
        self, spec: StudySpec, branch_frames: Iterable[int], folder: StudyFolder | None, local: bool
    ) -> None:
        search_working_folder()
        self.spec, self._local = spec, local
        self._branch_frames = sorted(set(branch_frames) - {0})
        self._stored = {game: folder.stored_defaults(game) if folder else {} for game in spec.games}
        self._sizer, self.dense = cache(Sizer), cache(self._dense)
        with within("settings"):
            resolve({"env": spec.games[0]}, spec.settings)
        for game in spec.game_settings:
            with within(f"game_settings.{game}"):
                resolve(self.layers(Treatment(""), game))

    def sizer(self, settings: Settings) -> Sizer:
        with within("games"):
            return self._sizer(**settings.model_dump(include={"env", "dueling", "preprocessing"}))

    def layers(self, treatment: Treatment, game: str) -> dict[str, Any]:
        """Everything that the file says about `treatment` on `game`, as a settings file would."""
        spec = self.spec
        given = merge(
            {"env": game}, self._stored[game], spec.settings, spec.game_settings.get(game, {})
        )
        if treatment.size is None:
            return merge(given, treatment.settings)
        if "target_parameters" in merge(treatment.settings).get("schedule", {}):
            raise GrowrlError("size: it sets schedule.target_parameters. Give one of the two.")
        dense = self.dense(game, 0).settings
        target = part_of(self.sizer(dense).parameters(dense.network), treatment.size)
        return merge(given, treatment.settings, {"schedule": {"target_parameters": target}})

    def _dense(self, game: str, seed: int) -> Job:
        """The dense run: a chain of trunks, one for each frame at which anything branches."""
        settings, trunk = resolve(self.layers(dense_treatment(), game), {"seed": seed}), None
        for frame in (frame for frame in self._branch_frames if frame < settings.frames):
            _require_pause(settings, frame)
            trunk = Job(settings, f"dense to frame {frame:,}", trunk, stop_at=frame)
        return Job(settings, "dense", trunk)

    def job(self, treatment: Treatment, game: str, seed: int, *, disposable: bool = False) -> Job:
        given, dense = self.layers(treatment, game), self.dense(game, seed)
        job = Job(resolve(given, {"seed": seed}), treatment.name, disposable=disposable)
        if job.identity == dense.identity:
            return replace(job, origin=dense.origin, disposable=False)
        if not treatment.branch_at:
            return job
        frames = min(dense.settings.frames, job.settings.frames)
        if treatment.branch_at >= frames:
            raise GrowrlError(f"branch_at: it must be less than `frames` ({frames:,}).")
        trunk = dense.origin
        while trunk and trunk.stop_at != treatment.branch_at:
            trunk = trunk.origin
        changes = merge({"strategy": job.settings.strategy}, given)
        try:
            settings = branched_settings(dense.settings, treatment.branch_at, changes, print)
        except SettingError as error:
            fix = "Set it under [settings], or give branch_at = 0."
            raise SettingError(error.setting, error.cause, fix) from None
        return replace(job, settings=settings, origin=trunk, changes=changes)

    def settings(self, treatment: Treatment, game: str) -> Settings:
        return self.job(treatment, game, 0).settings

    def size(self, treatment: Treatment, game: str) -> int:
        """The size that it aims for, or else the size at which it starts."""
        own = self.settings(treatment, game)
        start = self.sizer(own).parameters(own.network)
        if own.strategy == "start-small":
            start = min(start, own.schedule.max_parameters or start)
        return own.schedule.target_parameters or start

    def check(self, settings: Settings) -> None:
        """Raise what a run with `settings` would raise as it starts."""
        from growrl.runs.assembly import assemble, isolated_torch

        if '"__main__:' in settings.model_dump_json():
            raise GrowrlError(
                "workers cannot import code from a script or a notebook (__main__). "
                "Move it to a module in the working folder, and name it as in ideas:mine."
            )
        self.sizer(settings)
        # A cluster's workers may have devices that this machine lacks.
        settings = settings if self._local else settings.replace(device="cpu")
        # Controls and trials share one schedule, so some of its settings are bound to go unused.
        unused = warnings.catch_warnings(action="ignore", category=UnusedSettingWarning)
        with unused, isolated_torch(settings):
            assemble(settings).close()


def _require_pause(settings: Settings, frame: int) -> None:
    rollout = settings.frames_per_stretch
    step = rollout if rollout >= _STRIDE else math.lcm(rollout, _STRIDE)
    if frame % step:
        raise GrowrlError(
            f"branch_at: the dense run cannot stop at frame {frame:,}. Give a multiple of "
            f"{step}, such as {max(1, round(frame / step)) * step}."
        )
