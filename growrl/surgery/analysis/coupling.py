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
from growrl.surgery.analysis.paths import Trace
from growrl.surgery.analysis.state import autograd


class _Marker(nn.Module):
    layer: nn.Module | None

    def __init__(self, layer: nn.Module | None) -> None:
        super().__init__()
        vars(self)["layer"] = layer

    def forward(self, sources: Sequence[Tensor], value: Tensor) -> Tensor:
        """A copy of `value` that autograd takes to depend on `sources`."""
        # The anchor gives the output a gradient even if the input is an observation.
        anchor = torch.zeros((), device=value.device, requires_grad=True)
        with torch.enable_grad():
            links = (source.sum().to(anchor).nan_to_num(0, 0, 0) for source in sources)
            return value + 0 * sum(links, anchor)


Readers = set[nn.Module | None]
"""None stands for the network's output."""


def find_readers(trace: Trace, passing: Collection[nn.Module]) -> dict[nn.Module, Readers]:
    """For each layer, the next layers that its output reaches, and those behind `passing` ones."""
    import torch_pruning

    class OneChannel(torch_pruning.ops.DummyPruner):  # type: ignore[misc]
        def get_out_channels(self, layer: nn.Module) -> int:
            return 1

        get_in_channels = get_out_channels

    markers = {layer: _Marker(layer) for layer in (*trace.names, None)}
    graph = torch_pruning.DependencyGraph()
    # The connections are complete before it guesses at indices, which fails on some splits and
    # complains of long chains of operations.
    with autograd(True), suppress(IndexError, RecursionError), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Maximum recursive depth")
        graph.build_dependency(
            nn.ModuleList(markers.values()),
            example_inputs=None,
            forward_fn=lambda *_: _marked_outputs(trace, markers),
            customized_pruners={_Marker: OneChannel()},
            verbose=False,
        )
    nodes = {layer: graph.module2node.get(markers[layer]) for layer in trace.names}
    return {layer: _next_markers(node, passing) for layer, node in nodes.items()}


def _marked_outputs(trace: Trace, markers: dict[nn.Module | None, _Marker]) -> list[Tensor]:
    """Every marker's output, so that those behind an argmax are in the graph too."""
    recorded, ends = iter(trace.calls), []

    def mark(layer: nn.Module | None, inputs: Sequence[Tensor], value: Tensor) -> Tensor:
        if not value.is_floating_point():
            return value.clone()
        ends.append(markers[layer](inputs, value))
        # The user gets a copy, since an in-place activation would take the marker's place.
        return ends[-1].clone()  # type: ignore[no-any-return]

    def visit(layer: nn.Module, inputs: list[Tensor], _: Callable[..., Any]) -> Any:
        return map_tensors(partial(mark, layer, inputs), next(recorded)[1])

    outputs = [output for path in trace.replay(visit, traced=True) for output in path.outputs]
    mark(None, outputs, torch.zeros(1))
    return ends


def _next_markers(start: Any, passing: Collection[nn.Module]) -> Readers:
    seen, waiting = set(), list(start.outputs if start else ())
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            if not isinstance(node.module, _Marker) or node.module.layer in passing:
                waiting += node.outputs
    return {node.module.layer for node in seen if isinstance(node.module, _Marker)}
