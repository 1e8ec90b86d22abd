"""Which layers read which: torch-pruning's dependency graph, built so that its traps cannot bite.

Torch-pruning never gets the user's network, which it would leave in eval mode and with new
parameter objects. It traces markers that stand in for the layers, with the user's own operations
between them, so frozen, recurrent and custom layers all look alike to it. Its guesses at where a
unit sits in a reader's input are wrong after a channels-last flatten; `positions` measures that.
"""

import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from growrl.surgery.analysis.calling import map_tensors
from growrl.surgery.analysis.paths import Path, replay
from growrl.surgery.analysis.state import autograd


class _Link(torch.autograd.Function):
    """A copy of `value` that autograd takes to depend on `sources`."""

    @staticmethod
    def forward(context: Any, value: Tensor, *sources: Tensor) -> Tensor:
        return value.clone()


class _Marker(nn.Module):
    def __init__(self, layer: nn.Module | None) -> None:
        super().__init__()
        vars(self)["layer"] = layer

    def forward(self, sources: Sequence[Tensor], value: Tensor) -> Tensor:
        # The anchor gives the output a gradient even if the input is an observation.
        anchor = torch.zeros((), requires_grad=True)
        with torch.enable_grad():
            linked: Tensor = _Link.apply(value, anchor, *sources)  # type: ignore[no-untyped-call]
        return linked


def direct_readers(
    net: nn.Module, layers: Collection[nn.Module], paths: Sequence[Path]
) -> dict[nn.Module, set[nn.Module | None]]:
    """For each layer, the next layers that its output reaches; None is the network's output."""
    import torch_pruning

    class OneChannel(torch_pruning.ops.DummyPruner):  # type: ignore[misc]
        def get_out_channels(self, layer: nn.Module) -> int:
            return 1

        get_in_channels = get_out_channels

    markers = {layer: _Marker(layer) for layer in (*layers, None)}
    graph = torch_pruning.DependencyGraph()
    # The connections are complete before it guesses at indices, which fails on some splits and
    # complains of long chains of operations.
    with autograd(True), suppress(IndexError, RecursionError), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Maximum recursive depth")
        graph.build_dependency(
            nn.ModuleList(markers.values()),
            example_inputs=None,
            forward_fn=lambda *_: [t for path in paths for t in _trace(net, markers, path)],
            customized_pruners={_Marker: OneChannel()},
            verbose=False,
        )
    return {layer: _next_markers(graph.module2node.get(markers[layer])) for layer in layers}


def _trace(net: nn.Module, markers: dict[nn.Module | None, _Marker], path: Path) -> list[Tensor]:
    """Every marker's output, so that those behind an argmax are in the graph too."""
    recorded, ends = iter(path.calls), []

    def mark(layer: nn.Module | None, inputs: Sequence[Tensor], value: Tensor) -> Tensor:
        if not value.is_floating_point():
            return value.clone()
        ends.append(markers[layer](inputs, value))
        # The user gets a copy, since an in-place activation would take the marker's place.
        return ends[-1].clone()  # type: ignore[no-any-return]

    def visit(layer: nn.Module, inputs: list[Tensor], _: Callable[..., Any]) -> Any:
        return map_tensors(partial(mark, layer, inputs), next(recorded)[1])

    layers = [layer for layer in markers if layer is not None]
    mark(None, replay(net, layers, path.script, visit, traced=True).outputs, torch.zeros(1))
    return ends


def _next_markers(start: Any) -> set[nn.Module | None]:
    found, seen, waiting = set(), set(), list(start.outputs if start else ())
    while waiting:
        node = waiting.pop()
        if isinstance(node.module, _Marker):
            found.add(vars(node.module)["layer"])
        elif node not in seen:
            seen.add(node)
            waiting += node.outputs
    return found
