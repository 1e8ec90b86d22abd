"""Each plan step as a call into `growrl.surgery`, and the check that a plan can be carried out."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from growrl import surgery
from growrl.errors import GrowrlError
from growrl.surgery import Change
from growrl.surgery.analysis.calling import draw, placement
from growrl.surgery.analysis.state import seeded
from growrl.surgery.distillation.config import Course, Tutor
from growrl.surgery.distillation.operation import give_course
from growrl.tracking.plan import Task
from growrl.tracking.progress import Order
from growrl.tracking.schedule import Schedule, Step

Referee = Callable[[nn.Module, nn.Module], bool]
"""Whether the second network, the latest, is to replace the first, the best-validated."""

_HOW_TO_PASS = {
    "batches": "batches=lambda: replay.sample(256)",
    "loss": "loss=lambda net, batch: ...",
    "student": "student=lambda name: MyQNet(...)",
}


@dataclass(frozen=True)
class Supplies:
    """What the caller has given for the steps that need it."""

    batches: Any = None
    loss: Callable[[Any, Any], Tensor] | None = None
    student: Callable[[str], nn.Module] | None = None
    tutor: Tutor | None = None
    referee: Referee | None = None

    def __post_init__(self) -> None:
        """None of these is called before its step, which may be hours away."""
        for name, arguments in (("batches", 0), ("loss", 2), ("student", 1)):
            given = getattr(self, name)
            data = name == "batches" and (isinstance(given, Iterable) or hasattr(given, "inputs"))
            if given is not None and not (_takes(given, arguments) if callable(given) else data):
                raise GrowrlError(
                    f"{name} must be a function of {arguments} argument(s): {_HOW_TO_PASS[name]}."
                )

    def require(self, step: Step) -> None:
        needs = {
            "prune": {"taylor": ["batches", "loss"], "activation": ["batches"]}.get(step.criterion),
            "rewire": ["batches", "loss"],
            "recycle": ["batches"],
            "distill": ["batches", "student"] if step.network else ["batches"],
        }.get(step.step)
        for need in needs or ():
            if getattr(self, need) is None:
                what = f"{step.criterion} pruning" if step.step == "prune" else f"{step.step} step"
                raise GrowrlError(
                    f"The plan's {what} needs `{need}`. Give the tracker {_HOW_TO_PASS[need]}."
                )

    def build_student(self, name: str, net: nn.Module, seed: int) -> nn.Module:
        assert self.student
        with seeded(net, seed), torch.inference_mode(False):
            student = self.student(name)
            if not isinstance(student, nn.Module):
                raise GrowrlError(f"student({name!r}) must return a network, not {student!r}.")
            return student.to(*placement(net))


def _takes(function: Callable[..., Any], arguments: int) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(*[None] * arguments)
    except TypeError:
        return False
    except ValueError:  # Compiled functions have no signature to read.
        pass
    return True


def student_sizes(net: nn.Module, schedule: Schedule, supplies: Supplies) -> dict[str, int]:
    """The size of each student in the plan, once the plan is known to have its supplies."""
    sizes = {}
    for step in schedule.plan:
        supplies.require(schedule.settings(step))
        if step.network:
            size = surgery.count_parameters(supplies.build_student(step.network, net, 0))
            if size > (schedule.max_parameters or size):
                raise GrowrlError(
                    f"The student {step.network!r} has {size:,} parameters, over max_parameters "
                    f"({schedule.max_parameters:,}). Choose a smaller one."
                )
            sizes[step.network] = size
    return sizes


def check_tasks(
    net: nn.Module, tasks: Sequence[Task], target: int | None, supplies: Supplies
) -> None:
    """Raise now what would otherwise stop the run hours later."""
    for task in tasks:
        step = task.step
        supplies.require(step)
        of_dendrites = step.step == "prune" and step.prune_what == "dendrites"
        if step.network:
            student, net = supplies.build_student(step.network, net, 0), surgery.copy_of(net)
            surgery.adopt(net, student)
        elif step.layers is not None and step.step != "distill":
            surgery.check_layers(net, "dendrites" if of_dendrites else step.step, step.layers)
        if task.binding and target is not None and surgery.count_parameters(net) > target:
            # Where dendrites do not suffice, `cut` takes units from any layer.
            layers = None if of_dendrites else step.layers
            if step.step == "sparsify":
                surgery.sparsify(surgery.copy_of(net), target_parameters=target, layers=layers)
            elif (smallest := surgery.smallest_size(net, layers)) > target:
                raise GrowrlError(
                    f"target_parameters is {target:,}, and pruning cannot take this network below "
                    f"{smallest:,}. Raise the target{', or name more layers' * bool(layers)}."
                )


def grow(net: nn.Module, order: Order, supplies: Supplies, seed: int, most: int) -> Change:
    """`most` is the limit on one layer's dendrites."""
    step = order.step
    options: dict[str, Any] = {"max_parameters": order.limit, "seed": seed}
    if step.placement == "best" and supplies.batches is not None and supplies.loss is not None:
        options |= {"batches": supplies.batches, "loss": supplies.loss}
        options["candidates"] = step.candidates
    if step.step == "widen":
        return surgery.widen(net, step.layers, step.units, **options)
    if most == 0:
        raise surgery.NothingToDoError("max_dendrites is 0")
    return surgery.add_dendrites(
        net, step.layers, activation=step.activation, max_dendrites=most, **options
    )


def renew(net: nn.Module, order: Order, supplies: Supplies, seed: int) -> Change:
    step, batch = order.step, supplies.batches
    # A function is called inside the operation, where torch's global generator is seeded.
    if not callable(batch):
        batch = draw(net, batch, 1)[0]
    if step.step == "recycle":
        return surgery.recycle(
            net, batch, threshold=step.dormant_threshold, layers=step.layers, seed=seed
        )
    assert supplies.loss
    return surgery.rewire(
        net, batch, supplies.loss, fraction=step.rewire_ratio, layers=step.layers, seed=seed
    )


def teach(
    net: nn.Module, teacher: nn.Module, order: Order, supplies: Supplies, seed: int
) -> Change:
    step = order.step
    course = Course(
        steps=step.distill_steps,
        states=step.distill_states,
        learning_rate=step.distill_lr,
        temperature=step.temperature,
        value_weight=step.distill_value_weight,
    )
    student = supplies.build_student(step.network, net, seed) if step.network else None
    return give_course(net, teacher, supplies.batches, course, student, seed, supplies.tutor)


def size_after_cut(net: nn.Module, order: Order, supplies: Supplies, seed: int) -> int:
    """Where a gradual cut will end: where the same cut would, made at once."""
    if order.target is not None:
        return order.target
    return cut(surgery.copy_of(net), order, supplies, seed, None).parameters_after


def cut(net: nn.Module, order: Order, supplies: Supplies, seed: int, size: int | None) -> Change:
    """Prune or sparsify to `size` parameters or, without one, by the step's own share."""
    step, depth = order.step, 0.5**order.failures
    layers = step.layers
    try:
        if step.step == "sparsify":
            sparsity = 1 - (1 - step.sparsity) ** depth if order.failures else step.sparsity
            return surgery.sparsify(
                net,
                None if size else sparsity,
                target_parameters=size,
                layers=layers,
                spread=step.spread,
            )
        return surgery.prune(
            net,
            None if size else step.prune_ratio * depth,
            target_parameters=size,
            layers=layers,
            criterion=step.criterion,
            what=step.prune_what,
            batches=supplies.batches,
            loss=supplies.loss,
            seed=seed,
        )
    except GrowrlError:
        # The target binds even where growth elsewhere has put it out of the step's reach.
        if order.target is None or size is None or not _out_of_reach(net, step, size):
            raise
        return surgery.prune(net, target_parameters=size, seed=seed)


def _out_of_reach(net: nn.Module, step: Step, size: int) -> bool:
    if surgery.count_parameters(net) <= size:
        return False
    narrow = step.step == "sparsify" or step.prune_what == "dendrites"
    return narrow or surgery.smallest_size(net, step.layers) > size
