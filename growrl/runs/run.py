"""One run's loop: train, log, validate, tell the tracker, checkpoint."""

import dataclasses
import math
import statistics
import time
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from torch import nn

from growrl import surgery
from growrl.agents.agent import DivergedError
from growrl.agents.environments import reward_threshold
from growrl.agents.episodes import Episode
from growrl.agents.layers import as_policy
from growrl.errors import GrowrlError, InterruptedWorkError, StoppedError
from growrl.evaluation.protocol import Protocol
from growrl.plugins import name_of
from growrl.runs.assembly import Parts, share_done
from growrl.runs.checkpoints import RunCounters, save_checkpoint
from growrl.runs.folder import RunFolder
from growrl.runs.logs import Logs
from growrl.runs.observer import Observer
from growrl.runs.refining import refined
from growrl.runs.results import write_results
from growrl.runs.settings import Settings
from growrl.runs.wording import counted, format_return
from growrl.tracking.schedule import describe_targets
from growrl.tracking.steps.recycle import Recycle

_STRIDE = 100  # frames between reports of progress, and between checks for a request to stop
_CHART_EVERY = 1_000


@dataclasses.dataclass
class Run:
    """Drives `parts` from where they are to the end of the budget."""

    settings: Settings
    parts: Parts
    counters: RunCounters
    folder: RunFolder
    observer: Observer
    code: Mapping[str, str]
    """The fingerprint of the user's code, as it was when this process took the run up."""

    def __post_init__(self) -> None:
        self._logs = Logs(self.folder)
        self._protocol = Protocol.of(self.settings)
        self._size = surgery.size(self.parts.net)
        self._saved_at = time.monotonic()
        self._warm = False
        self._speed: float | None = None

    def finish(self, opening: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Train, export and test. A new run has an `opening` event. Returns the summary."""
        settings, parts, say = self.settings, self.parts, self.observer.say
        say(
            f"Training {name_of(settings.network)} on {settings.env} for {settings.frames:,} "
            f"frames (recipe {settings.recipe}, strategy {settings.strategy}, seed {settings.seed})"
        )
        say(f"Backend: {parts.backend} ({parts.backend_reason})")
        say(f"Folder: {self.folder.path}")
        with closing(self._logs):
            if opening:
                self.record(opening)
                self.checkpoint()
            self.folder.write_settings(settings, self.counters.branched_at)
            self.train()
            best, frames = self._best_policy(), parts.agent.frame
            if settings.learning_frames < settings.frames:
                best, played = self._refined(best)
                frames += played
            self.record_reevaluations()
        say(f"Testing the exported policy on {counted(settings.test_episodes, 'episode')}")
        return write_results(settings, parts, best, frames, self.counters, self.folder)

    def train(self) -> None:
        settings, agent = self.settings, self.parts.agent
        while not self._finished():
            before = agent.frame
            score_due = self._advance()
            if _passed(before, agent.frame, _CHART_EVERY):
                self._chart()
            if self._periodic_due(before):
                self._apply_periodic()
            if score_due:
                self._score()
            if self._recycling_due(before):
                with agent.paused():
                    self.parts.tracker.apply(Recycle(layers=None))
            self.observer.progressed(agent.frame, settings.frames, self._status())
            if self.observer.should_stop():
                self.checkpoint()
                stop = f"Stopped at frame {agent.frame:,}, with a checkpoint."
                raise InterruptedWorkError(f"{stop} Go on with: {self.folder.resuming}")
            if (
                self._finished()
                or _passed(before, agent.frame, settings.checkpoint_every)
                or time.monotonic() - self._saved_at > settings.checkpoint_seconds
            ):
                self.checkpoint()

    def record(self, event: Mapping[str, Any]) -> None:
        """Log `event` with the frame, and the network's phase and size unless it has its own."""
        line = {"frame": self.parts.agent.frame, **self._state(), **event}
        self._logs.event(line)
        if line["kind"] != "start":
            self.observer.say(
                "frame {frame:,}: {kind}: {reason}".format(**line),
                detail=line["kind"] in ("twin", "periodic"),
            )

    def record_reevaluations(self, state: Mapping[str, Any] | None = None) -> None:
        """Log the re-evaluations so far. `state` has the phase and size at that time."""
        while events := self.parts.reevaluation.unreported:
            self.counters.validation_frames += events[0]["validation_frames"]
            self.record({**events.pop(0), **(state or {})})

    def checkpoint(self) -> None:
        parts, began = self.parts, time.monotonic()
        with parts.agent.paused():
            self._require_finite_weights()
            save_checkpoint(self.folder, self.settings, parts, self.counters, self._logs, self.code)
        self._saved_at = time.monotonic()
        self.counters.checkpoint_seconds += self._saved_at - began

    def _state(self) -> dict[str, Any]:
        return {"phase": self.parts.tracker.phase, "parameters": self._size.parameters}

    def _finished(self) -> bool:
        settings, agent, score = self.settings, self.parts.agent, self.counters.validation_return
        if share_done(settings, agent) >= 1:
            return True
        if self._still_cutting() or (settings.schedule.plan and not self.parts.tracker.complete):
            return False
        if settings.stop_at_threshold and score is not None:
            return score >= (reward_threshold(self.parts.validation_env) or 0)
        return settings.stop_when_complete and bool(settings.schedule.plan)

    def _still_cutting(self) -> bool:
        schedule = self.settings.schedule
        return schedule.periodic_cut and self._size.parameters > schedule.targets["parameters"]

    def _periodic_due(self, before: int) -> bool:
        """They fall on whole strides, so that a stop for a checkpoint cannot move them."""
        settings, agent = self.settings, self.parts.agent
        if not settings.schedule.periodic:
            return False
        if not (_passed(before, agent.frame, _STRIDE) or self._finished()):
            return False
        if (
            self._still_cutting()
            and share_done(settings, agent) >= settings.schedule.periodic_until
        ):
            return True
        return agent.updates // settings.periodic_every > self.counters.periods

    def _apply_periodic(self) -> None:
        parts, began = self.parts, time.perf_counter()
        self.counters.periods = parts.agent.updates // self.settings.periodic_every
        with parts.agent.paused():
            self._require_finite_weights()
            changes = parts.tracker.apply_periodic()
        self.counters.restructuring_seconds += time.perf_counter() - began
        for change in changes:
            if change.parameters_after != change.parameters_before:
                self._size = surgery.size(parts.net)
            event = {"kind": "periodic", "step": change.operation, "reason": change.summary}
            self.record(event | {"details": change.details})

    def _recycling_due(self, before: int) -> bool:
        settings, frame = self.settings, self.parts.agent.frame
        return (
            settings.recycle_every > 0
            and _passed(before, frame, settings.recycle_every)
            and settings.learning_starts < frame <= round(settings.recycle_until * settings.frames)
        )

    def _advance(self) -> bool:
        """Train up to the next frame at which anything is due. Returns whether a score is."""
        settings, agent, counters = self.settings, self.parts.agent, self.counters
        frame, episodes, updates = agent.frame, agent.episodes, agent.updates
        periods = (_STRIDE, settings.validate_every, settings.checkpoint_every)
        until = min(settings.learning_frames, *(_next(frame, period) for period in periods))
        by_episodes = settings.score == "training"
        stops = (_next(episodes, settings.score_every) if by_episodes else None, settings.episodes)
        began = time.perf_counter()
        ended = agent.advance(until, min(filter(None, stops), default=None))
        seconds = time.perf_counter() - began
        if self._warm:  # The first update loads or compiles kernels, so it is not timed.
            counters.timed_frames += agent.frame - frame
            counters.training_seconds += seconds
            self._speed = (agent.frame - frame) / seconds
        self._warm |= agent.updates > updates
        for number, episode in enumerate(ended, episodes + 1):
            self._count(number, episode)
        if agent.frame <= settings.learning_starts:
            return False
        if by_episodes:
            return _passed(episodes, agent.episodes, settings.score_every)
        return _passed(frame, agent.frame, settings.validate_every)

    def _count(self, number: int, episode: Episode) -> None:
        self._logs.episode(number, episode)
        counters = self.counters
        counters.uncharted_returns.append(episode.score)
        earlier = episode.score if counters.smoothed_return is None else counters.smoothed_return
        step = self.settings.score_smoothing * (episode.score - earlier)
        counters.smoothed_return = earlier + step

    def _chart(self) -> None:
        figures = self.parts.agent.take_statistics()
        if returns := self.counters.uncharted_returns:
            figures["charts/episodic_return"] = statistics.fmean(returns)
            returns.clear()
        if self._speed:
            figures["charts/SPS"] = self._speed
        self._logs.scalars(self.parts.agent.frame, figures)

    def _score(self) -> None:
        """Give the tracker a score, and log the score and what the tracker made of it."""
        parts, began = self.parts, time.perf_counter()
        score, row = self._validate()
        twin = self._validate_twin(row["episodes"]) if parts.tracker.twin else None
        self.counters.validation_seconds += time.perf_counter() - began
        before = self._state()
        with parts.agent.paused():
            self._require_finite_weights()
            self._log_validation(row, surgery.dormant_share(parts.net, parts.sample_inputs()))
            began = time.perf_counter()
            event = parts.tracker.add_validation_score(score, twin=twin)
            self.counters.restructuring_seconds += time.perf_counter() - began
            if event.restructured:
                self._size = surgery.size(parts.net)
        self.record_reevaluations(before)
        for decision in event.decisions:
            self.record(decision.to_json())
        self._logs.flush()

    def _validate(self) -> tuple[float | list[float], dict[str, Any]]:
        """The score, and its cells of validations.csv."""
        settings, counters = self.settings, self.counters
        if settings.score == "training":
            assert counters.smoothed_return is not None  # a score is due only as an episode ends
            cells = {"return_sem": None, "episodes": 0, "validation_frames": 0}
            return counters.smoothed_return, {"return_mean": counters.smoothed_return, **cells}
        result = self._protocol.play_validation(
            self.parts.agent.act,
            self.parts.validation_env,
            settings.validation_episodes,
            first=counters.validation_episodes,  # New episodes each time average out noise.
            frame_allowance=settings.validation_frames,
        )
        counters.validation_episodes += len(result.returns)
        counters.validation_frames += result.frames
        counters.validation_return = result.mean
        cells = {"episodes": len(result.returns), "validation_frames": result.frames}
        return list(result.returns), {"return_mean": result.mean, "return_sem": result.sem, **cells}

    def _validate_twin(self, episodes: int) -> list[float]:
        """The twin's returns on the episodes that the network has just played."""
        agent, env = self.parts.agent, self.parts.validation_env
        first = self.counters.validation_episodes - episodes
        result = self._protocol.play_validation(agent.twin_act, env, episodes, first=first)
        self.counters.validation_frames += result.frames
        reason = f"the twin scores {format_return(result.mean, result.sem)}"
        event = {"kind": "twin", "reason": reason, "return_mean": result.mean}
        self.record(event | {"validation_frames": result.frames})
        self._logs.scalars(agent.frame, {"eval/twin_return": result.mean})
        return list(result.returns)

    def _log_validation(self, cells: Mapping[str, Any], dormant: Mapping[str, float]) -> None:
        frame, phase, size = self.parts.agent.frame, self.parts.tracker.phase, self._size
        row = {"frame": frame, **cells, "phase": phase, "parameters": size.parameters}
        row["macs"] = size.macs
        row["dormant"] = " ".join(f"{layer}={share:.3f}" for layer, share in dormant.items())
        self._logs.validation(row)
        score = format_return(row["return_mean"], row["return_sem"])
        source = f"{row['episodes']} episodes" if row["episodes"] else "smoothed training return"
        message = f"frame {frame:,}: score {score} ({source}), dormant {row['dormant']}"
        self.observer.say(message, detail=True)
        figures = {f"dormant/{layer}": share for layer, share in dormant.items()}
        figures["eval/episodic_return"] = cells["return_mean"]
        figures |= {"size/parameters": size.parameters, "size/macs": size.macs}
        self._logs.scalars(frame, figures | {"phase/growth": phase == "growth"})

    def _status(self) -> str:
        score = self.counters.validation_return
        score = self.counters.smoothed_return if score is None else score
        shown = "-" if score is None else f"{score:.1f}"
        return f"{self.parts.tracker.phase}, {self._size.parameters:,} parameters, return {shown}"

    def _best_policy(self) -> nn.Module:
        """The network to export. The observer is told if the run ended before its plan did."""
        parts, schedule = self.parts, self.settings.schedule
        more = f"{self.folder.resuming} {budget_flag(self.settings, parts.agent.episodes)} TOTAL"
        try:
            with parts.agent.paused():
                best = parts.tracker.best_network()
        except GrowrlError:
            if not schedule.targets:
                raise
            raise StoppedError(
                f"The run ended at frame {parts.agent.frame:,}, before any network met "
                f"{describe_targets(schedule)}, so there is no policy. Go on with: {more}"
            ) from None
        if self.settings.score == "validation" and parts.reevaluation.latest_wins(best, parts.net):
            best = parts.net
        if not parts.agent.updates:
            self.observer.notice(f"The run ended before its first update. To train on: {more}")
        elif schedule.plan and not parts.tracker.complete:
            self.observer.notice(f"The run ended before its plan did. To train on: {more}")
        return as_policy(best).cpu()

    def _refined(self, student: nn.Module) -> tuple[nn.Module, int]:
        settings, began = self.settings, time.perf_counter()
        self.observer.say(
            f"The student learns from its return for {settings.reinforce_frames:,} frames"
        )
        outcome = refined(student, settings, self.parts, self.observer.notice)
        self.counters.restructuring_seconds += time.perf_counter() - began
        return outcome

    def _require_finite_weights(self) -> None:
        if not all(weight.isfinite().all() for weight in self.parts.net.parameters()):
            raise DivergedError(
                f"A weight became NaN or infinite by frame {self.parts.agent.frame:,}"
            )


def budget_flag(settings: Settings, episodes: int) -> str:
    """The flag of the budget that has ended a run of so many `episodes`."""
    return "--episodes" if episodes >= (settings.episodes or math.inf) else "--frames"


def _next(count: int, period: int) -> int:
    return (count // period + 1) * period


def _passed(before: int, after: int, period: int) -> bool:
    return after // period > before // period
