"""Moving weights and optimizer state between the torch objects and the kernels' layout."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from growrl.agents.fused.coverage import layers_of, misfit, skip_reason
from growrl.agents.fused.geometry import input_order, lay_out, matrix_rows, packed_bits
from growrl.errors import GrowrlError
from growrl.kernels.backward import descend
from growrl.kernels.compiler import routine
from growrl.kernels.dqn import act, settle_moments
from growrl.kernels.forward import forward
from growrl.kernels.layout import (
    ADAM,
    BIAS,
    CENTRED_RMSPROP,
    GATE,
    LINKS,
    RMSPROP,
    WEIGHT,
    Layer,
    Tensor,
)
from growrl.kernels.optimizers import MOVING
from growrl.kernels.structs import aligned
from growrl.surgery.analysis.layers import dendrites_of, mask_of
from growrl.surgery.transaction.freezer import held_elements

# Torch's names for the moments, by the `Tensor` field that holds them.
_MOMENTS = {
    RMSPROP: {"squares": "square_avg"},
    CENTRED_RMSPROP: {"squares": "square_avg", "means": "grad_avg"},
    ADAM: {"means": "exp_avg", "squares": "exp_avg_sq"},
}


@dataclass
class _Block:
    """Where one torch parameter lies in an array that is laid out like the weights."""

    parameter: nn.Parameter
    mask: torch.Tensor | None
    layer: Layer
    slot: int  # in `layer.tensors`
    start: int
    order: NDArray[np.int64] | None  # of a weight's inputs

    def view(self, array: NDArray[Any]) -> NDArray[Any]:
        """(rows, outputs) of `array`, which begins at this block's start."""
        outputs = self.parameter.shape[-1 if self.order is None else 0]
        rows, width = self.parameter.numel() // outputs, self.layer.width
        strides = width * array.itemsize, array.itemsize
        return np.ndarray((rows, outputs), array.dtype, array, strides=strides)

    def pack(self, tensor: torch.Tensor, array: NDArray[Any]) -> None:
        values, view = tensor.detach().numpy(), self.view(array)
        view[:] = values if self.order is None else values.reshape(len(values), -1).T[self.order]

    def unpack(self, array: NDArray[Any]) -> torch.Tensor:
        view = self.view(array)
        values = view.copy() if self.order is None else view[np.argsort(self.order)].T.copy()
        return torch.from_numpy(values.reshape(self.parameter.shape))

    def load_weights(self, parameters: NDArray[np.float32]) -> None:
        weights = self.parameter if self.mask is None else self.parameter.where(self.mask, 0)
        self.pack(weights, parameters[self.start :])

    def store_weights(self, parameters: NDArray[np.float32]) -> None:
        weights = self.unpack(parameters[self.start :])
        with torch.no_grad():
            kept = weights if self.mask is None else weights.where(self.mask, self.parameter)
            self.parameter.copy_(kept)


def _blocks(net: nn.Module, layers: list[Layer], shape: tuple[int, ...]) -> Iterator[_Block]:
    for module, layer in zip(layers_of(net), layers, strict=True):
        order, inputs = input_order(module, layer, shape), layer.positions * layer.inputs
        for segment, part in enumerate([module, *dendrites_of(module)]):
            for kind, name in (WEIGHT, "weight"), (BIAS, "bias"), (GATE, "gate"), (LINKS, "links"):
                if (parameter := getattr(part, name, None)) is None:
                    continue
                row = 0 if kind == WEIGHT else inputs + kind - BIAS
                yield _Block(
                    parameter,
                    mask_of(part) if kind == WEIGHT else None,
                    layer,
                    slot=kind * (1 + layer.dendrites) + segment,
                    start=layer.offset + row * layer.width + segment * layer.lanes,
                    order=order if kind == WEIGHT else None,
                )


class PackedNetwork:
    """A copy of a network, its target and its optimizer, in the form that the kernels train.

    `record` is what they take, for batches of up to `capacity` observations of `shape` and `dtype`.
    """

    def __init__(
        self,
        net: nn.Module,
        target: nn.Module | None,
        optimizer: torch.optim.Optimizer,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        capacity: int,
    ) -> None:
        device = next(net.parameters()).device
        if reason := skip_reason(net, optimizer, dtype, device) or misfit(net, target, shape):
            raise GrowrlError(
                f"The fused backend cannot run this: {reason}. Use the torch backend."
            )
        self._optimizer = optimizer
        self.record = record = lay_out(layers_of(net), shape, dtype, capacity)
        staged = record.staged.view(np.bool_) if record.boolean else record.inputs[0].view("f4")
        self._staged = staged[: record.cells].reshape(shape)  # where acting reads its observation
        layers = record.layers
        self.online, self.target, self._means, self._squares = aligned((4, record.size))
        if target is None:
            self.target = self.online
        record.forward, record.descend = routine(forward).address, routine(descend).address
        record.online, record.target = self.online, self.target
        self._blocks = list(_blocks(net, layers, shape))
        self._target_blocks = [] if target is None else list(_blocks(target, layers, shape))
        for block in self._blocks:
            block.load_weights(self.online)
        for block in self._target_blocks:
            block.load_weights(self.target)

        groups = {p: group for group in optimizer.param_groups for p in group["params"]}
        parameters = dict(net.named_parameters())
        held = {parameters[name]: elements for name, elements in held_elements(net).items()}
        self._trained = [
            (block, self._tensor(block, groups[block.parameter], held.get(block.parameter)))
            for block in self._blocks
            if block.parameter.requires_grad and block.parameter in groups
        ]
        record.tensors = [tensor for _, tensor in self._trained]
        record.tensor_count = len(self._trained)
        still, trains_below = Tensor(), False
        for layer in layers:
            own = {block.slot: tensor for block, tensor in self._trained if block.layer is layer}
            layer.tensors = [own.get(slot, still) for slot in range(4 * (1 + layer.dendrites))]
            layer.propagates = trains_below
            trains_below = trains_below or bool(own)

    def act(self, observation: NDArray[Any]) -> int:
        """The greedy action."""
        self._staged[...] = observation
        return act(self.record.address)

    def set_learning_rate(self, rate: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        for _, tensor in self._trained:
            tensor.rate = rate

    def store(self) -> None:
        """Write the weights and the optimizer's state to the torch objects."""
        for block in self._blocks:
            block.store_weights(self.online)
        for block in self._target_blocks:
            block.store_weights(self.target)
        for block, tensor in self._trained:
            if tensor.steps:
                settle_moments(tensor.address, len(block.view(self.online)))
                state = self._optimizer.state[block.parameter]
                state["step"] = torch.tensor(float(tensor.steps))
                for field, name in _MOMENTS[tensor.method].items():
                    state[name] = block.unpack(getattr(tensor, field))

    def _tensor(self, block: _Block, group: dict[str, Any], held: torch.Tensor | None) -> Tensor:
        if "betas" in group:
            method, decays = ADAM, group["betas"]
        else:
            method, decays = CENTRED_RMSPROP if group["centered"] else RMSPROP, [group["alpha"]] * 2
        state, layer = self._optimizer.state.get(block.parameter, {}), block.layer
        tensor = Tensor(
            trains=True,
            weights=self.online[block.start :],
            means=self._means[block.start :],
            squares=self._squares[block.start :],
            stride=layer.width,
            lanes=layer.lanes,
            owed=np.full(matrix_rows(layer), MOVING, np.int32),
            method=method,
            steps=int(state.get("step", 0)),
            rate=float(group["lr"]),
            mean_decay=float(decays[0]),
            square_decay=float(decays[1]),
            epsilon=group["eps"],
            weight_decay=group["weight_decay"],
        )
        for field, name in _MOMENTS[method].items():
            if name in state:
                block.pack(state[name], getattr(tensor, field))
        movable = block.mask
        if held is not None:
            movable = ~held if movable is None else movable & ~held
        if movable is not None:
            flags = np.zeros(matrix_rows(layer) * layer.width, np.bool_)
            block.pack(movable, flags)
            tensor.movable = packed_bits(flags)
        return tensor
