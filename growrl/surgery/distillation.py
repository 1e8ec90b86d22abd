"""Teaching a network a teacher's policy and values, from stored states and no new frames."""

from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils import _pytree as pytree

from growrl.errors import GrowrlError
from growrl.surgery.arguments import check_count, check_number
from growrl.surgery.calling import (
    Batches,
    call,
    call_as,
    calling_convention,
    example_input,
    first_line,
    inputs_of,
    map_tensors,
    placement,
    stream,
    tensors_in,
)
from growrl.surgery.edits import Change, Edit
from growrl.surgery.layouts import named_layers
from growrl.surgery.rig import operate
from growrl.surgery.state import (
    Seed,
    autograd,
    in_mode,
    observing,
)
from growrl.surgery.structure import capture, reinstate
from growrl.surgery.value_scale import Heads

_CHUNK = 1024
_WARM_UP = 0.15
_SAMPLE = 4096
_LEARNING_RATE = 6e-3
_LEAST_VALUE_WEIGHT = 1e-3
_MARKED = 16_384


@dataclass(frozen=True, kw_only=True)
class Course:
    """The settings of one distillation: see `distill`."""

    steps: int
    batch_size: int = 128
    learning_rate: float | None
    temperature: float
    value_weight: float
    states: int

    @property
    def peak(self) -> float:
        return self.learning_rate or _LEARNING_RATE

    def rates(self) -> list[float]:
        """The learning rate of each step: one cycle, up and down."""
        shares = ((step + 0.5) / self.steps for step in range(self.steps))
        return [self.peak * min(t / _WARM_UP, (1 - t) / (1 - _WARM_UP)) for t in shares]


Tutor = Callable[[nn.Module, Tensor, Tensor, Course, torch.Generator], bool]
"""Takes a course's steps faster than torch would, given the states and the teacher's values.

If it does not cover the network it changes nothing, and returns False.
"""


def adopt(net: nn.Module, student: nn.Module) -> Change:
    """Give `net`, in place, the structure and weights of another instance of its class."""

    def work(edit: Edit) -> None:
        _take_on(net, student)
        _renew(edit)

    return operate(net, "adopt", work)


def distill(
    net: nn.Module,
    teacher: nn.Module,
    batches: Batches,
    *,
    student: nn.Module | None = None,
    steps: int = 2000,
    batch_size: int = 128,
    learning_rate: float | None = None,
    temperature: float = 0.02,
    value_weight: float = 0.1,
    states: int = 50_000,
    seed: Seed = None,
) -> Change:
    """Train `net`, in place, to act as `teacher` does, with values on the teacher's scale.

    Args:
        net: A wrapped network.
        teacher: A network that takes the same input; `net` itself will do. It is not changed.
        batches: The states to learn on: a function that gives a batch, some batches, or one.
        student: Another instance of `net`'s class, whose structure and weights it takes on first.
        steps: How many Adam steps to take.
        batch_size: States in each step.
        learning_rate: The peak of a one-cycle schedule. None is 6e-3.
        temperature: Action values are divided by this before the softmax. It should be about the
            smallest gap between values that matters.
        value_weight: How much of the network goes to the state's value, which Q-learning needs
            afterwards. At 0 all goes to the policy, and only the value's scale is restored.
        states: A function or generator is drawn from until this many states are held.
        seed: A number or generator. With None, torch's global generator is used.
    """
    for name, count in (("steps", steps), ("batch_size", batch_size), ("states", states)):
        check_count(name, count)
    check_number("temperature", temperature)
    check_number("value_weight", value_weight, zero=True)
    if learning_rate is not None:
        check_number("learning_rate", learning_rate)
    if not isinstance(teacher, nn.Module):
        raise GrowrlError(f"teacher must be a network, not a {type(teacher).__name__}.")
    course = Course(
        steps=steps,
        batch_size=batch_size,
        learning_rate=learning_rate,
        temperature=temperature,
        value_weight=value_weight,
        states=states,
    )
    return give_course(net, teacher, batches, course, student, seed)


def give_course(
    net: nn.Module,
    teacher: nn.Module | Tensor,
    batches: Batches,
    course: Course,
    student: nn.Module | None,
    seed: Seed,
    tutor: Tutor | None = None,
) -> Change:
    """`distill`, with valid settings. In place of the teacher it takes its action values too."""

    def work(edit: Edit) -> None:
        inputs = _gather(net, batches, course.states)
        if isinstance(teacher, Tensor):
            targets = [teacher]
        else:
            targets = _outputs(net, teacher, inputs, "teacher")
        if student is not None:
            _take_on(net, student)
        lesson = _Lesson(net, inputs, targets, course.temperature)
        lesson.teach(course, edit.generator, tutor)
        _renew(edit)
        edit.details = {"states": len(targets[0]), "steps": course.steps, **lesson.marks()}

    return operate(net, "distill", work, seed)


def _take_on(net: nn.Module, student: nn.Module) -> None:
    if not isinstance(student, nn.Module):
        raise GrowrlError(f"student must be a network, not a {type(student).__name__}.")
    before = _outputs(net, net, example_input(net), "network")
    reinstate(net, capture(student))
    after = _outputs(net, net, example_input(net), "student")
    if [t.shape for t in before] != [t.shape for t in after]:
        raise GrowrlError("The student's outputs have another shape. Give it the same actions.")


def _renew(edit: Edit) -> None:
    """Old moments and a follower's old weights mean nothing for what the network is now."""
    edit.forget_origins()
    edit.layers = list(named_layers(edit.net)) or [""]


def _gather(net: nn.Module, batches: Batches, states: int) -> Any:
    """All the batches' inputs as one, in the dtype that they came in."""
    parts, count = [], 0
    for batch in stream(net, batches):
        # Copied, because a sampler may fill the same buffer again.
        parts.append(map_tensors(torch.clone, inputs_of(net, batch)))
        count += len(tensors_in(parts[-1])[0])
        if count >= states and not isinstance(batches, Sized):
            break
    if not parts:
        raise GrowrlError("batches is empty. Give at least one batch.")
    try:
        inputs = pytree.tree_map(
            lambda *xs: torch.cat(xs) if torch.is_tensor(xs[0]) else xs[0], *parts
        )
    except (RuntimeError, ValueError) as error:
        raise GrowrlError(f"The batches differ in form ({first_line(error)}).") from error
    if any(len(tensor) != count for tensor in tensors_in(inputs)):
        raise GrowrlError("To distill, every input tensor must have the batch as its first axis.")
    return inputs


def _rows(inputs: Any, index: Tensor | slice) -> Any:
    return map_tensors(lambda t: t[index], inputs)


def _outputs(net: nn.Module, model: nn.Module, inputs: Any, role: str) -> list[Tensor]:
    """The floating-point outputs of `model`, in eval mode, on inputs that are made for `net`."""
    (device, dtype), (own_device, own_dtype), chunks = placement(net), placement(model), []
    total = len(tensors_in(inputs)[0])
    for start in range(0, total, _CHUNK):
        rows = map_tensors(
            lambda t: t.to(own_device, own_dtype if t.dtype == dtype else t.dtype, copy=True),
            _rows(inputs, slice(start, start + _CHUNK)),
        )
        try:
            with observing(model):
                outputs = _floats(call_as(calling_convention(net), model, rows))
        except (RuntimeError, TypeError, IndexError) as error:
            raise GrowrlError(
                f"The {role} fails on these inputs ({first_line(error)}). Give batches like the "
                "example, and networks that take them."
            ) from error
        size = min(_CHUNK, total - start)
        # What has no leading batch axis, such as a recurrent state, cannot be drawn by rows.
        chunks.append([t.to(device, dtype) for t in outputs if t.shape[:1] == (size,)])
    return [torch.cat(parts) for parts in zip(*chunks, strict=False)]


def _floats(outputs: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(outputs) if tensor.is_floating_point()]


class _Lesson:
    """The action values are the first output of shape [states, actions]. Others are regressed."""

    def __init__(
        self, net: nn.Module, inputs: Any, targets: list[Tensor], temperature: float
    ) -> None:
        self._net, self._inputs, self._targets, self._temperature = (
            net,
            inputs,
            targets,
            temperature,
        )
        own = _outputs(net, net, _rows(inputs, slice(_CHUNK)), "network")
        if not targets or [t.shape[1:] for t in own] != [t.shape[1:] for t in targets]:
            shapes = [[list(t.shape[1:]) for t in side] for side in (targets, own)]
            raise GrowrlError(
                f"For each state the teacher gives {shapes[0]} and the network {shapes[1]}. "
                "They must match."
            )
        if not all(target.isfinite().all() for target in targets):
            raise GrowrlError("The teacher gives values that are not finite. Use another teacher.")
        flat = [i for i, t in enumerate(targets) if t.ndim == 2 and t.shape[1] > 1]
        self._q = flat[0] if flat else None
        self._policy = torch.softmax(targets[flat[0]] / temperature, 1) if flat else targets[0]
        self._values = [t.amax(1) if i == self._q else t for i, t in enumerate(targets)]
        self._spreads = [max(float(t.std(correction=0)), temperature) for t in self._values]

    def teach(self, course: Course, generator: torch.Generator, tutor: Tutor | None) -> None:
        net, (device, _) = self._net, placement(self._net)
        if not any(parameter.requires_grad for parameter in net.parameters()):
            raise GrowrlError("Every parameter is frozen. Call net.requires_grad_(True) first.")
        heads = Heads(net, None if self._q is None else self._policy.shape[1])
        sample = torch.randperm(len(self._policy), generator=generator)[:_SAMPLE].to(device)
        self._prepare(heads, sample[:_CHUNK])
        plain = torch.is_tensor(self._inputs) and self._q == 0 and len(self._targets) == 1
        if not (tutor and plain and tutor(net, self._inputs, self._targets[0], course, generator)):
            self._descend(heads, course, generator)
        if not all(parameter.isfinite().all() for parameter in net.parameters()):
            raise GrowrlError(f"Distillation diverged. Try a learning_rate below {course.peak:g}.")
        self._fit_value(heads, sample)

    def _descend(self, heads: Heads, course: Course, generator: torch.Generator) -> None:
        net, (device, _) = self._net, placement(self._net)
        optimizer = torch.optim.Adam(
            heads.split(self._temperature), fused=device.type in ("cpu", "cuda") or None
        )
        # Adam moves what serves the value alone at full speed, however small its weight.
        value_weight = max(course.value_weight, _LEAST_VALUE_WEIGHT)
        net.zero_grad()
        with autograd(True), in_mode(net, training=True):
            for rate in course.rates():
                optimizer.param_groups[0]["lr"] = rate
                index = torch.randint(len(self._policy), (course.batch_size,), generator=generator)
                self._loss(index.to(device), value_weight).backward()
                heads.step(optimizer)
                optimizer.zero_grad()

    def marks(self) -> dict[str, float]:
        """On states that it learned: the share of equal actions, and the best value's error."""
        if self._q is None:
            return {}
        some = slice(None, None, 1 + len(self._policy) // _MARKED)
        own, target = self._action_values(some), self._targets[self._q][some]
        return {
            "agreement": float((own.argmax(1) == target.argmax(1)).float().mean()),
            "value_error": float((own.amax(1) - target.amax(1)).square().mean().sqrt()),
        }

    def _action_values(self, index: Tensor | slice) -> Tensor:
        return _outputs(self._net, self._net, _rows(self._inputs, index), "network")[self._q or 0]

    def _prepare(self, heads: Heads, index: Tensor) -> None:
        if self._q is not None:
            heads.calm(
                self._temperature, lambda: float(self._surprise(self._action_values(index), index))
            )
            # A value far from the teacher's would swamp the first steps.
            self._fit_value(heads, index, bias_only=True)

    def _fit_value(self, heads: Heads, index: Tensor, bias_only: bool = False) -> None:
        def errors() -> tuple[Tensor, Tensor]:
            own = self._action_values(index)
            best = own.amax(1)
            return self._values[self._q or 0][index] - best, own - best[:, None]

        if self._q is not None:
            heads.fit_value(_rows(self._inputs, index), errors, bias_only)

    def _surprise(self, action_values: Tensor, index: Tensor) -> Tensor:
        return functional.cross_entropy(action_values / self._temperature, self._policy[index])

    def _loss(self, index: Tensor, value_weight: float) -> Tensor:
        outputs = _floats(call(self._net, _rows(self._inputs, index)))
        terms = []
        for i, output in enumerate(t for t in outputs if t.shape[:1] == index.shape):
            weight = self._spreads[i] ** -2
            if i == self._q:
                terms.append(self._surprise(output, index))
                output, weight = output.amax(1), weight * value_weight
            terms.append(weight * functional.mse_loss(output, self._values[i][index]))
        return sum(terms[1:], terms[0])
