"""Building a dendrite of any kind, and finding that kind again without storing its name."""

import hashlib
from collections.abc import Iterator

from torch import nn

from growrl.errors import GrowrlError
from growrl.plugins import BUILT_IN, fault, find, name_of, running
from growrl.surgery.analysis.layers import (
    KINDS,
    MASK,
    Dendrite,
    Host,
    groups_of,
    is_additive,
    kind_of,
)
from growrl.surgery.analysis.layouts import named_tensors
from growrl.surgery.analysis.state import seeded


def dendrite_kind(kind: str | type[Dendrite]) -> type[Dendrite]:
    """The class that `kind` stands for, checked to be one that a rollback can find again."""
    found = find("dendrite", kind)
    if not (isinstance(found, type) and issubclass(found, Dendrite)):
        raise GrowrlError(f"kind must be a subclass of growrl.Dendrite, not {name_of(found)}.")
    if not is_additive(found) and kind_with(fingerprint(found)) is not found:
        raise GrowrlError(f"{name_of(found)} has been defined again. Pass the newer class.")
    return found


def fingerprint(kind: type[Dendrite]) -> str:
    """What a blueprint knows a kind by. Nothing can be imported from it."""
    return "" if is_additive(kind) else hashlib.sha256(name_of(kind).encode()).hexdigest()[:16]


def kind_with(wanted: str) -> type[Dendrite]:
    """The kind with this fingerprint among the classes that exist, the newest if redefined."""
    if not wanted:
        return Dendrite
    shipped = [find("dendrite", name) for name in BUILT_IN["dendrite"]]
    found = [kind for kind in (*shipped, *_subclasses(Dendrite)) if fingerprint(kind) == wanted]
    if not found:
        raise GrowrlError(
            "The saved network has a kind of dendrite that is not defined here. Import the module "
            "that defines it first, under the name that it had then."
        )
    return found[-1]


def _subclasses(kind: type[Dendrite]) -> Iterator[type[Dendrite]]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def new_dendrite(
    kind: type[Dendrite], layer: Host, index: int, activation: str, seed: int = 0
) -> Dendrite:
    """A dendrite that knows which axes of its tensors run over the layer's units and inputs.

    They are the axes that differ in a second one, which is built for a slightly larger layer.
    """
    with seeded(layer, seed), running("dendrite", kind):
        dendrite = kind(layer, index, activation)
        larger = kind(_larger(layer), index, activation)
    units, inputs, *_ = zip(layer.weight.shape, larger.layer.weight.shape, strict=True)
    axes: dict[tuple[int, int], list[tuple[str, int]]] = {units: [], inputs: []}
    others = named_tensors(larger)
    for name, tensor in named_tensors(dendrite).items():
        for axis, sizes in enumerate(zip(tensor.shape, others[name].shape, strict=True)):
            if sizes[0] != sizes[1] and sizes not in axes:
                what = f"has a size in {name!r} that is neither fixed nor one of the layer's"
                raise fault("dendrite", kind, what)
            if sizes in axes and name != MASK:
                axes[sizes].append((name, axis))
    dendrite.unit_axes, dendrite.input_axes = axes[units], axes[inputs]
    return dendrite


def _larger(layer: Host) -> Host:
    groups, (units, inputs, *kernel) = groups_of(layer), layer.weight.shape
    sizes = (inputs + groups + 1) * groups, units + groups
    if isinstance(layer, nn.Linear):
        return nn.Linear(*sizes, bias=layer.bias is not None)
    geometry = (kernel, layer.stride, layer.padding, layer.dilation, groups, layer.bias is not None)
    return KINDS[kind_of(layer)](*sizes, *geometry)  # type: ignore[return-value]
