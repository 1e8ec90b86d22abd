"""Running the example down every branch of `forward`, and replaying those runs."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from growrl.surgery.analysis import calling
from growrl.surgery.analysis.calling import Visitor, map_tensors, tensors_in
from growrl.surgery.analysis.layouts import named_layers
from growrl.surgery.analysis.state import observing

_MOST_PATHS = 12
_DECISIONS = {"__bool__", "item", "__int__", "__float__", "is_nonzero", "equal", "allclose"}
_NOT_USES = {"to", "type_as", "__get__", "zeros_like", "ones_like", "empty_like", "randn_like"}


@dataclass(frozen=True)
class Path:
    """One way through `forward`."""

    script: tuple[Any, ...]
    """Each value that left a tensor to steer Python, such as the condition of an `if`."""
    calls: tuple[tuple[nn.Module, Any], ...]
    """Each layer that ran, in order, with its output."""
    outputs: tuple[Tensor, ...]
    borrowed: frozenset[Tensor]
    """Parameters that were computed with outside any layer."""


class _Script(TorchFunctionMode):
    """Outside the layers: answers questions about tensors from a script, and notes what is used."""

    def __init__(self, script: Sequence[Any]) -> None:
        super().__init__()
        self.script = script
        self.answers: list[Any] = []
        self.borrowed: set[Tensor] = set()
        self.depth = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self.depth:
            return func(*args, **kwargs)
        if name in _DECISIONS:
            scripted = len(self.answers) < len(self.script)
            self.answers.append(
                self.script[len(self.answers)] if scripted else func(*args, **kwargs)
            )
            return self.answers[-1]
        # A detached tensor still carries its units, so the dependency graph must see through it.
        if name == "detach":
            return args[0].view_as(args[0])
        result = func(args[0].detach(), **kwargs) if name == "numpy" else func(*args, **kwargs)
        transposed = name == "__get__" and getattr(func.__self__, "__name__", "") in ("T", "mT")
        if transposed or not (name in _NOT_USES or name.startswith("new_")):
            used = tensors_in((args, kwargs)) if tensors_in(result) else []
            self.borrowed.update(t for t in used if isinstance(t, nn.Parameter))
        return result


def as_it_is(layer: nn.Module, inputs: list[Tensor], compute: Callable[..., Any]) -> Any:
    """The visitor that changes nothing."""
    return compute()


def follow(
    net: nn.Module,
    layers: Collection[nn.Module],
    script: Sequence[Any] = (),
    visit: Visitor = as_it_is,
    traced: bool = False,
) -> Path:
    """Run the example with `visit` in place of each layer, taking the decisions in `script`.

    If `traced`, autograd records what is computed from the tensors that `visit` returns.
    """
    mode, calls, example = _Script(script), [], calling.example_input(net)

    def enter(layer: nn.Module, inputs: list[Tensor], compute: Callable[..., Any]) -> Any:
        if mode.depth:
            return compute()
        mode.depth += 1
        output = visit(layer, inputs, compute)
        # Copied, because an in-place activation may follow.
        calls.append((layer, map_tensors(lambda t: t.detach().clone(), output)))
        mode.depth -= 1
        return output

    with observing(net, grad=traced):
        if traced:
            net.requires_grad_(False)
        calling.intercept(layers, enter)
        with mode:
            result = calling.call(net, example)
        outputs = tuple(tensor.clone() for tensor in tensors_in(result))
    return Path(tuple(mode.answers), tuple(calls), outputs, frozenset(mode.borrowed))


class Trace:
    """A wrapped network's layers, and the paths that its example takes through them.

    The first is the example's own. The others are those if a condition fell the other way.
    """

    def __init__(self, net: nn.Module) -> None:
        self.net, self.layers = net, named_layers(net)
        self.names = {layer: name for name, layer in self.layers.items()}
        fix = "Call growrl.wrap again with an input that it takes"
        with calling.explained("The network fails on its example input", fix):
            self.paths = [follow(net, self.names)]
        waiting = _alternatives(self.paths[0].script, 0)
        # The list grows as it is read. A branch that raises was a guard, such as an assertion.
        for script in islice(waiting, _MOST_PATHS - 1):
            with suppress(Exception):
                self.paths.append(follow(net, self.names, script))
                waiting += _alternatives(self.paths[-1].script, len(script))
        self.calls = [call for path in self.paths for call in path.calls]
        self.called = {layer for layer, _ in self.calls}

    def replay(self, visit: Visitor = as_it_is, *, traced: bool = False) -> list[Tensor]:
        """The outputs of all paths, with `visit` in place of each layer. See `follow`."""
        runs = (follow(self.net, self.names, path.script, visit, traced) for path in self.paths)
        return [output for run in runs for output in run.outputs]


def _alternatives(script: tuple[Any, ...], start: int) -> list[tuple[Any, ...]]:
    return [
        (*script[:index], not script[index])
        for index in range(start, len(script))
        if isinstance(script[index], bool)
    ]


def agree(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    """Whether two lists of outputs are the same but for rounding."""
    if [t.shape for t in first] != [t.shape for t in second]:
        return False
    for a, b in zip(first, second, strict=True):
        if a.is_floating_point() and a.numel():
            # Convolutions on a GPU round to ten bits by default.
            tolerance = max(torch.finfo(a.dtype).eps ** 0.5, 1e-2 if a.is_cuda else 0)
            scale = max(float(a.nan_to_num(0, 0, 0).abs().max()), 0.1)
            if not torch.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True):
                return False
    return True
