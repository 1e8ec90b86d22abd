"""Calling the forward and backward passes, which are routines, from other kernels."""

from typing import Any

from llvmlite import ir
from numba import types

from growrl.kernels.compiler import inlined, primitive
from growrl.kernels.layout import Network

ONLINE, TARGET = 0, 1


def _call(builder: Any, address: Any, *arguments: Any) -> None:
    integers = [builder.ptrtoint(arguments[0], address.type), *arguments[1:]]
    kind = ir.FunctionType(ir.VoidType(), [address.type] * len(integers))
    builder.call(builder.inttoptr(address, kind.as_pointer()), integers)


@primitive(types.void)
def _call_forward(builder: Any, address: Any, net: Any, target: Any, samples: Any) -> None:
    _call(builder, address, net, target, samples)


@primitive(types.void)
def _call_descend(builder: Any, address: Any, net: Any) -> None:
    _call(builder, address, net)


@inlined
def forward(net: Network, target: int, samples: int) -> None:
    """See `growrl.kernels.forward.forward`."""
    _call_forward(net.forward, net, target, samples)


@inlined
def descend(net: Network) -> None:
    """See `growrl.kernels.backward.descend`."""
    _call_descend(net.descend, net)
