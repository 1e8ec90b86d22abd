"""Giving lazy layers their shapes, which they take on their first run."""

from collections.abc import Callable
from itertools import chain

from torch import nn

from growrl.errors import GrowrlError
from growrl.surgery.analysis.calling import (
    call_as,
    example_input,
    explained,
    map_tensors,
    placement,
)
from growrl.surgery.analysis.layers import has_torchs_forward
from growrl.surgery.analysis.state import as_written, autograd, borrowed, in_mode, wrapping_of


def _lazy_tensors(net: nn.Module) -> list[str]:
    """The names of the tensors that still wait for a first run to give them a shape."""
    tensors = chain(net.named_parameters(), net.named_buffers())
    return [name for name, tensor in tensors if nn.parameter.is_lazy(tensor)]


def materialize(net: nn.Module, run: Callable[[], object]) -> None:
    """Give lazy layers their shapes by `run`. Their weights come from torch's global generator."""
    for training in (False, True):
        if _lazy_tensors(net):
            with autograd(False), borrowed(net), as_written(net), in_mode(net, training=False):
                # A head may run only in train mode. Norms stay in eval mode, for a batch of one.
                for module in net.modules():
                    module.training = training and not has_torchs_forward(module)
                run()
    if waiting := _lazy_tensors(net):
        raise GrowrlError(
            f"{waiting[0]!r} belongs to a lazy layer that the example does not reach. "
            "Run that layer once first, so that it has a shape."
        )


def materialize_like(model: nn.Module, net: nn.Module, role: str) -> None:
    """Give the lazy layers of a student or follower their shapes, on the example of `net`."""

    def run() -> None:
        example = map_tensors(lambda t: t.to(placement(model)[0]), example_input(net))
        with explained(f"The lazy {role} fails on the example input", "Run it once first"):
            call_as(wrapping_of(net).convention, model, example)

    materialize(model, run)
