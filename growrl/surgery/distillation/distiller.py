"""The states and targets of one distillation, and the training on them."""

from collections.abc import Sized
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils import _pytree as pytree

from growrl.errors import GrowrlError
from growrl.surgery.analysis.calling import (
    Batches,
    call,
    call_as,
    calling_convention,
    first_line,
    inputs_of,
    map_tensors,
    placement,
    stream,
    tensors_in,
)
from growrl.surgery.analysis.state import autograd, in_mode, observing
from growrl.surgery.distillation.config import Course, Tutor
from growrl.surgery.distillation.value_scale import Heads

_CHUNK = 1024
_SHORTEST_CHUNK = 16
_SAMPLE = 4096
_LEAST_VALUE_WEIGHT = 1e-3
_MARKED = 16_384


def gather(net: nn.Module, batches: Batches, states: int) -> Any:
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


def outputs_on(net: nn.Module, model: nn.Module, inputs: Any, role: str) -> list[Tensor]:
    """The floating-point outputs of `model`, in eval mode, on inputs that are made for `net`."""
    return list(_outputs_by_place(net, model, inputs, role).values())


def _outputs_by_place(
    net: nn.Module, model: nn.Module, inputs: Any, role: str
) -> dict[int, Tensor]:
    (device, dtype), (own_device, own_dtype), chunks = placement(net), placement(model), []
    total = len(tensors_in(inputs)[0])
    # A few rows alone would not tell a batch axis from a recurrent state's axis of layers.
    for start, end in pairwise([*range(0, max(total - _SHORTEST_CHUNK, 1), _CHUNK), total]):
        rows = map_tensors(
            lambda t: t.to(own_device, own_dtype if t.dtype == dtype else t.dtype, copy=True),
            _rows(inputs, slice(start, end)),
        )
        try:
            with observing(model):
                outputs = _floats(call_as(calling_convention(net), model, rows))
        except (RuntimeError, TypeError, IndexError) as error:
            raise GrowrlError(
                f"The {role} fails on these inputs ({first_line(error)}). Give batches like the "
                "example, and networks that take them."
            ) from error
        # What has no leading batch axis, such as a recurrent state, cannot be drawn by rows.
        chunks.append(
            {i: t.to(device, dtype) for i, t in enumerate(outputs) if t.shape[:1] == (end - start,)}
        )
    return {i: torch.cat([chunk[i] for chunk in chunks]) for i in chunks[0]}


def _floats(outputs: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(outputs) if tensor.is_floating_point()]


def _frozen_in_eval_mode(net: nn.Module) -> list[nn.Module]:
    """Training mode would rewrite the running statistics of a frozen encoder."""
    frozen = (m for m in net.modules() if {p.requires_grad for p in m.parameters()} == {False})
    return [part for module in frozen for part in module.modules() if not part.training]


class Lesson:
    """The action values are the first output of shape [states, actions]. Others are regressed."""

    def __init__(
        self, net: nn.Module, inputs: Any, targets: list[Tensor], temperature: float
    ) -> None:
        self._net, self._inputs, self._targets = net, inputs, targets
        self._temperature = temperature
        by_place = _outputs_by_place(net, net, _rows(inputs, slice(_CHUNK)), "network")
        self._places, own = list(by_place), list(by_place.values())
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
        resting = _frozen_in_eval_mode(net)
        with autograd(True), in_mode(net, training=True):
            for module in resting:
                module.training = False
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
        return outputs_on(self._net, self._net, _rows(self._inputs, index), "network")[self._q or 0]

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
        for i, place in enumerate(self._places):
            # A network that squeezes its output drops the batch axis of a single state.
            output = outputs[place].reshape(len(index), *self._targets[i].shape[1:])
            weight = self._spreads[i] ** -2
            if i == self._q:
                terms.append(self._surprise(output, index))
                output, weight = output.amax(1), weight * value_weight
            terms.append(weight * functional.mse_loss(output, self._values[i][index]))
        return sum(terms[1:], terms[0])
