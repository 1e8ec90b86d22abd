"""Teaching a network a teacher's policy and values, from stored states and no new frames."""

from collections.abc import Callable, Sized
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
from growrl.surgery.value_scale import PlainHead, plain_head

_CHUNK = 1024
_WARM_UP = 0.15
_VALUE_WEIGHT = 0.1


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
    states: int = 50_000,
    seed: Seed = None,
) -> Change:
    """Train `net`, in place, to act as `teacher` does, with values on the teacher's scale.

    Args:
        net: A wrapped network.
        teacher: A network that takes the same input; `net` itself will do. It is not changed.
        batches: The states to learn on: a function that gives a batch, some batches, or one.
        student: Another instance of `net`'s class, whose structure and weights it takes on first.
        steps: How many AdamW steps to take.
        batch_size: States in each step.
        learning_rate: The peak of a one-cycle schedule. None suits the kind of head.
        temperature: Action values are divided by this before the softmax. It should be about the
            smallest gap between values that matters.
        states: A function or generator is drawn from until this many states are held.
        seed: A number or generator. With None, torch's global generator is used.
    """
    for name, count in (("steps", steps), ("batch_size", batch_size), ("states", states)):
        check_count(name, count)
    check_number("temperature", temperature)
    if learning_rate is not None:
        check_number("learning_rate", learning_rate)
    if not isinstance(teacher, nn.Module):
        raise GrowrlError(f"teacher must be a network, not a {type(teacher).__name__}.")

    def work(edit: Edit) -> None:
        inputs = _gather(net, batches, states)
        targets = _outputs(net, teacher, inputs, "teacher")
        if student is not None:
            _take_on(net, student)
        lesson = _Lesson(net, inputs, targets, temperature)
        lesson.teach(steps, batch_size, learning_rate, edit.generator)
        _renew(edit)
        edit.details = {"states": len(targets[0]), "steps": steps, **lesson.marks()}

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
        best = targets[self._q or 0].reshape(len(self._policy), -1).amax(1)
        self._value = (best - best.mean()) / max(float(best.std(correction=0)), temperature)
        self._spreads = [max(float(t.std(correction=0)), temperature) for t in targets]

    def teach(
        self, steps: int, batch_size: int, learning_rate: float | None, generator: torch.Generator
    ) -> None:
        alone = self._q == 0 and len(self._targets) == 1
        head = plain_head(self._net) if alone else None
        if head is None:
            self._train(self._joint_loss, steps, batch_size, learning_rate or 3e-3, generator)
            return
        head.to_logits(self._temperature, _rows(self._inputs, slice(_CHUNK)), self._policy[:_CHUNK])
        self._train(self._policy_loss, steps, batch_size, learning_rate or 6e-3, generator)
        self._restore(head)

    def marks(self) -> dict[str, float]:
        """On the states that it learned: the share of equal actions, and the best value's error."""
        if self._q is None:
            return {}
        own = _outputs(self._net, self._net, self._inputs, "network")[self._q]
        target = self._targets[self._q]
        return {
            "agreement": float((own.argmax(1) == target.argmax(1)).float().mean()),
            "value_error": float((own.amax(1) - target.amax(1)).square().mean().sqrt()),
        }

    def _restore(self, head: PlainHead) -> None:
        chunks = [slice(start, start + _CHUNK) for start in range(0, len(self._policy), _CHUNK)]
        pairs = ((_rows(self._inputs, rows), self._targets[0][rows]) for rows in chunks)
        head.to_values(self._temperature, pairs)

    def _policy_loss(self, outputs: list[Tensor], index: Tensor) -> Tensor:
        """The mean logit, which the softmax ignores, keeps the value alive in the features."""
        value = functional.mse_loss(outputs[0].mean(1), self._value[index])
        return functional.cross_entropy(outputs[0], self._policy[index]) + _VALUE_WEIGHT * value

    def _joint_loss(self, outputs: list[Tensor], index: Tensor) -> Tensor:
        terms = [
            functional.smooth_l1_loss(output / spread, target[index] / spread)
            for output, target, spread in zip(outputs, self._targets, self._spreads, strict=True)
        ]
        if self._q is not None:
            logits = outputs[self._q] / self._temperature
            terms.append(functional.cross_entropy(logits, self._policy[index]))
        return torch.stack(terms).sum()

    def _train(
        self,
        loss: Callable[[list[Tensor], Tensor], Tensor],
        steps: int,
        batch_size: int,
        peak: float,
        generator: torch.Generator,
    ) -> None:
        net, (device, _) = self._net, placement(self._net)
        parameters = [parameter for parameter in net.parameters() if parameter.requires_grad]
        if not parameters:
            raise GrowrlError("Every parameter is frozen. Call net.requires_grad_(True) first.")
        optimizer = torch.optim.AdamW(
            parameters, peak, fused=device.type in ("cpu", "cuda") or None
        )
        with autograd(True), in_mode(net, training=True):
            for step in range(steps):
                optimizer.param_groups[0]["lr"] = peak * _one_cycle((step + 0.5) / steps)
                index = torch.randint(len(self._policy), (batch_size,), generator=generator)
                index = index.to(device)
                outputs = _floats(call(net, _rows(self._inputs, index)))
                optimizer.zero_grad()
                loss([t for t in outputs if t.shape[:1] == (batch_size,)], index).backward()
                optimizer.step()
        optimizer.zero_grad()
        if not all(parameter.isfinite().all() for parameter in parameters):
            raise GrowrlError(f"Distillation diverged. Try a learning_rate below {peak:g}.")


def _one_cycle(progress: float) -> float:
    return min(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP))
