"""What a step is, and what it is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import BeforeValidator, PrivateAttr

import growrl
from growrl.options import Options
from growrl.plugins import BUILT_IN, name_of
from growrl.tracking.steps.settings import StepSettings, is_shared, shared

if TYPE_CHECKING:
    from torch import Generator, nn

    from growrl.policies.budgets import Budget
    from growrl.surgery.analysis.calling import Batches, Loss
    from growrl.surgery.distillation.objective import Descent

    Network = nn.Module
else:
    Network = Any


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a step knows as it is applied."""

    stage: int
    """Counts from 1 to `stages`. A short budget may skip some, unless the schedule fixes them."""
    stages: int
    failures: int
    """Earlier tries of this step that were rolled back."""
    progress: float | None
    """For a periodic step, the share of the periodic steps' span that has passed; else None."""
    target_parameters: int | None
    """The size that this step has to cut to, if it is the plan's binding cut."""
    budget: "Budget | None"
    """For that cut, if there is a target in multiply-adds or bytes too: `budget.fits(net)` says
    whether all are met. Where the step leaves one unmet, the tracker prunes on. Given a function
    `cut(net, parameters)`, `budget.size_after(net, cut)` finds the largest size that fits, and
    `budget.require_reach(net, cut)` raises if none does. `budget.thinning(net)` gives the
    arguments with which `growrl.distill` meets the targets."""
    max_parameters: int | None
    """The size that growth must not pass."""
    batches: "Batches"
    """As the tracker was given them, like `loss`."""
    batch: Callable[[], Any]
    """`batch()` draws one of them, whichever form they have."""
    loss: "Loss | None"
    seed: int
    """A new one for each call. Torch's global generator is seeded too, so any draw repeats."""
    generator: "Generator"
    """A `torch.Generator` with that seed."""
    student: Callable[[str], Network]
    """`student(name)` builds a fresh network with the tracker's function of that name."""
    teacher: Callable[[], Network]
    """`teacher()` is a copy of the best-validated network, for a step that `needs` one."""
    descent: "Descent | None"
    """As the tracker was given it, to pass on to `growrl.distill`."""
    stage_size: Callable[[Callable[[], int]], int]
    """`stage_size(final)` is the size after this stage of a cut that ends at `final()`."""


class Step(StepSettings):
    """One restructuring in a plan. Subclass it: the fields are its settings, `apply` its work.

    The tracker gives it rollback, followers, optimizer state and resumption. The attributes below
    tell the tracker how to plan for it, and may be properties.
    """

    growth: ClassVar[bool] = False
    """Growth gets a growth phase and must show a gain. Any other step must show no loss."""
    needs: ClassVar[tuple[str, ...]] = ()
    """Any of "batches", "loss", "student" and "teacher". What is missing is refused at once."""
    default_stages: ClassVar[int | None] = 1
    """None for a step that is always applied in one go, as growth is."""
    cuts: ClassVar[bool] = False
    """It can meet `context.target_parameters`. The plan's last cut is told to."""
    cut_setting: ClassVar[str | None] = None
    """The name of its setting that says how deep it cuts, which a target takes the place of."""
    replaces: ClassVar[bool] = False
    """It puts a fresh network in the old one's place, which `check` returns."""
    completes_cut: ClassVar[bool] = False
    """Straight after a cut, and with no trigger of its own, it shares the cut's verdict."""
    dendritic: ClassVar[bool] = False
    """It acts on dendrites alone, so a study's control without dendrites leaves it out."""

    _unused: dict[str, Any] = PrivateAttr(default_factory=dict)

    def apply(self, net: Network, context: Context) -> str | None:
        """Change `net` in place: write to its weights, or call `growrl.prune` and the rest.

        A sentence that it returns goes into the log. Raise `growrl.NothingToDoError` to have the
        step skipped.
        """
        raise NotImplementedError("a step needs a method apply(self, net, context)")

    def check(self, net: Network, context: Context) -> Network | None:
        """Raise, as the tracker is made, what would stop the run hours later. Change nothing."""
        return None

    @property
    def step(self) -> str:
        """Its name in a settings file."""
        return name_of(type(self))

    @property
    def has_twin(self) -> bool:
        """Whether it is judged against an unchanged copy of the network."""
        return self.verdict in ("twin", "lenient")

    @property
    def overrides(self) -> set[str]:
        """The settings that it does not take from its schedule."""
        fields = type(self).model_fields
        return self.model_fields_set | {key for key in fields if not is_shared(fields[key])}

    def uses(self, setting: str) -> bool:
        """Whether `setting` has any effect on such a step."""
        idle = {"tolerance"} if self.growth else {"growth_patience"}
        if self.growth or self.default_stages is None:
            idle |= {"stages", "stage_every"}
        return setting in type(self).model_fields and setting not in idle

    def as_table(self, mode: str = "json") -> dict[str, Any]:
        """The step as a table of a plan. In the mode "json", classes and functions become names.

        Settings that come from the schedule are left out, or they would be read back as its own.
        """
        own = {key for key in self.overrides if getattr(self, key) is not None}
        fallback = name_of if mode == "json" else None
        values = self.model_dump(mode=mode, include=own | self.model_fields_set, fallback=fallback)
        by_name = mode == "json" or self.step in BUILT_IN["step"]
        # Unused settings stay, since they are part of what a stored run is known by.
        return {"step": self.step if by_name else type(self), **values, **self._unused}


def split_names(value: Any) -> Any:
    """Read "a, b" as two names, and one step or table as a list of one."""
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    return [value] if isinstance(value, Mapping | Options | type) else value


class LayerStep(Step):
    """A step with the setting `layers`, which names the layers that it changes."""

    layers: Annotated[tuple[str, ...] | None, BeforeValidator(split_names)] = shared(None)
    """The layers to change, by name (none: chosen automatically)."""

    def check_layers(self, net: Network, operation: str) -> None:
        """For use in `check`: raise if `operation` cannot change one of the `layers`.

        It is "dendrites", "widen", "deepen", "prune", "sparsify" or "recycle".
        """
        if self.layers is not None:
            growrl.surgery.NetworkAnalysis(net).select(operation, self.layers)
