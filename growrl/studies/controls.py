"""What an arm must beat before its result is credited to growth."""

from dataclasses import replace
from typing import NamedTuple

from growrl.agents.names import parse_network
from growrl.errors import GrowrlError
from growrl.runs.settings import Settings
from growrl.studies.design import Design, Treatment, dense_treatment
from growrl.studies.jobs import Job
from growrl.studies.spec import ScratchSpec
from growrl.tracking.plan import last_cut
from growrl.tracking.steps.widen import Widen

# Few channels and many units, as many of each, and a bottleneck. Which is best differs by game.
_SHAPES = {"conv": ("conv:4x32", "conv:8x8", "conv:10-2x16"), "mlp": ("mlp:32", "mlp:32x32")}
_RATE_FACTORS = (1, 2, 4)


def promised_size(settings: Settings) -> int | None:
    """The size that a run will end at, or just under; None if only its result can tell."""
    steps = settings.schedule.plan
    cut = last_cut(steps)
    if steps and (cut < 0 or steps[cut].replaces or any(step.growth for step in steps[cut:])):
        return None
    targets = settings.schedule.targets
    return targets.get("parameters") if len(targets) == 1 else None


def without_dendrites(design: Design, arm: Treatment, game: str, size: int) -> Treatment:
    """`arm`, with `size` parameters spent on plain units instead."""
    settings = design.settings(arm, game)
    steps, sizer = settings.schedule.plan, design.sizer(settings)
    if not any(step.growth and step.dendritic for step in steps):
        raise GrowrlError("controls: its plan has no dendrites step. Remove 'no-dendrites'.")
    plain = [step for step in steps if not step.dendritic]
    plan = [step.as_table() for step in plain]
    # If the first step was a dendrite step, the next one takes over its starting time.
    if plan and "first" in steps[0].model_fields_set:
        plan[0].setdefault("first", steps[0].first)
    control = replace(arm, size=None)
    # Giving a plan turns off the strategy's other defaults, so the whole schedule is given.
    schedule = settings.schedule.model_dump(mode="json")
    schedule |= {"plan": plan, "target_parameters": size, "max_parameters": None}
    students = [step for step in plan if step.get("network")]
    start = students[-1]["network"] if students else settings.network
    cut = last_cut(plain)
    if cut >= 0 and plain[cut].cuts and sizer.parameters(start) >= size:
        return control.changed(schedule=schedule)
    # No cut makes the size, so the network that the dendrites grew on is built that large.
    start_size = sizer.parameters(start)
    fitted = start if start_size == size else _fitted(design, settings, start, size)
    if students and fitted:
        students[-1]["network"] = fitted
    elif start_size <= size:
        schedule["target_parameters"] = None
        if fitted and not arm.branch_at:
            control = control.changed(network=fitted)
        elif start_size < size:
            grown = [step for step in steps if step.growth]
            schedule["plan"] = [step.as_table() | {"step": Widen} for step in grown]
            schedule["max_parameters"] = size
    return control.changed(schedule=schedule)


def _fitted(design: Design, settings: Settings, network: str, size: int) -> str | None:
    """Studies of 0.2.0 and before keep their controls, which scaled no network for Atari."""
    scales = design.strict or parse_network(network).kind in _SHAPES
    return design.sizer(settings).fit(network, size) if scales else None


class ShapeAndRate(NamedTuple):
    network: str
    learning_rate: float


class Grid:
    """Plain networks of `size` parameters, each at several rates, for the frames of `arm`."""

    def __init__(self, design: Design, spec: ScratchSpec, arm: Treatment, game: str, size: int):
        self._design, self.seeds, self._game = design, spec.grid_seeds, game
        self._length, dense = design.frames(arm, game), design.dense(game).settings
        self.frames = self._length * len(self.seeds)
        """What it takes to judge one point."""
        name = parse_network(dense.network)
        shapes = spec.shapes or [
            shape + "+norm" * name.norm for shape in _SHAPES.get(name.kind, ())
        ]
        if not shapes:
            raise GrowrlError(
                f"scratch.shapes: {dense.network} cannot be scaled. List some, as in ['mlp:32']."
            )
        networks = dict.fromkeys(filter(None, (_fitted(design, dense, s, size) for s in shapes)))
        if not networks:
            raise GrowrlError(
                f"scratch.shapes: none can be scaled to {size:,} parameters. List narrower ones, "
                "or raise the size."
            )
        rates = spec.learning_rates or [dense.learning_rate * factor for factor in _RATE_FACTORS]
        self.points = [ShapeAndRate(network, rate) for network in networks for rate in rates]
        # A stepwise grid tries its other rates only when the best shape is known.
        self.later_rates = rates[1:] if spec.stepwise else ()
        self.opening = [p for p in self.points if p.learning_rate not in self.later_rates]

    def treatment(self, point: ShapeAndRate, name: str) -> Treatment:
        return dense_treatment(name, frames=self._length, **point._asdict())

    def jobs(self, point: ShapeAndRate) -> list[Job]:
        """The runs by which `point` is judged."""
        own = self.treatment(point, "grid point {} at rate {:g}".format(*point))
        return [self._design.job(own, self._game, seed, disposable=True) for seed in self.seeds]
