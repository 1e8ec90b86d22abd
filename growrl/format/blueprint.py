"""The blueprint: each layer's current shape, dendrites and masks, as plain data.

It turns a fresh instance of a network's class into the restructured one, ready for its weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from growrl.errors import GrowrlError

VERSION = 1
ACTIVATION_NAMES = ("sigmoid", "tanh", "relu", "softsign")
WEIGHT_RANKS = {"linear": 2, "conv1d": 3, "conv2d": 4}
KINDS = (*WEIGHT_RANKS, "identity", "other")

Setting = int | str | tuple[int, ...]


@dataclass(frozen=True)
class DendritePlan:
    """One dendrite. `kind` is a fingerprint of its class, and is empty for the additive one."""

    activation: str
    masked: bool = False
    kind: str = ""


@dataclass(frozen=True)
class LayerPlan:
    """One layer: the shapes of its own tensors, and the attributes that go with them."""

    kind: str
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    settings: Mapping[str, Setting] = field(default_factory=dict)
    masked: bool = False
    dendrites: tuple[DendritePlan, ...] = ()

    @property
    def stacked(self) -> tuple[DendritePlan, ...]:
        """The dendrites, if all are additive. A policy spells any others out in its graph."""
        return () if any(dendrite.kind for dendrite in self.dendrites) else self.dendrites


@dataclass(frozen=True)
class Blueprint:
    """Every layer that restructuring can change, by its `named_modules` name."""

    layers: Mapping[str, LayerPlan]

    def to_json(self) -> dict[str, Any]:
        """Plain dicts, lists, strings and numbers."""
        layers = [
            {
                "name": name,
                "kind": plan.kind,
                "shapes": {key: list(shape) for key, shape in plan.shapes.items()},
                "settings": {
                    key: list(value) if isinstance(value, tuple) else value
                    for key, value in plan.settings.items()
                },
                "masked": plan.masked,
                "dendrites": [
                    {key: value for key, value in vars(dendrite).items() if value != ""}
                    for dendrite in plan.dendrites
                ],
            }
            for name, plan in self.layers.items()
        ]
        return {"version": VERSION, "layers": layers}

    @classmethod
    def from_json(cls, data: object) -> Self:
        """Read what `to_json` gave. Anything else raises `GrowrlError`."""
        version = _field(data, "version", int)
        if version > VERSION:
            raise GrowrlError(
                f"The blueprint has format {version}, and this growrl reads up to {VERSION}. "
                "Upgrade growrl."
            )
        entries = _field(data, "layers", list)
        layers = {_field(entry, "name", str): _read_layer(entry) for entry in entries}
        if version < 1 or len(layers) != len(entries):
            raise _damaged("its version is below 1, or it names a layer twice")
        return cls(layers)


def _read_layer(entry: object) -> LayerPlan:
    name, kind = _field(entry, "name", str), _field(entry, "kind", str)
    plan = LayerPlan(
        kind,
        {key: _sizes(name, shape) for key, shape in _field(entry, "shapes", dict).items()},
        {key: _setting(name, value) for key, value in _field(entry, "settings", dict).items()},
        _field(entry, "masked", bool),
        tuple(
            DendritePlan(
                _field(item, "activation", str),
                _field(item, "masked", bool),
                str(item.get("kind", "")),
            )
            for item in _field(entry, "dendrites", list)
        ),
    )
    if kind not in KINDS:
        raise _damaged(f"layer {name!r} is of the unknown kind {kind!r}")
    if any(dendrite.activation not in ACTIVATION_NAMES for dendrite in plan.dendrites):
        raise _damaged(f"a dendrite of layer {name!r} has an unknown activation")
    if kind in WEIGHT_RANKS:
        weight = plan.shapes.get("weight", ())
        if len(weight) != WEIGHT_RANKS[kind] or plan.shapes.get("bias", weight[:1]) != weight[:1]:
            raise _damaged(f"the shapes of layer {name!r} are not those of a {kind} layer")
    elif plan.masked or plan.dendrites:
        raise _damaged(f"layer {name!r} is of a kind that has no dendrites or masks")
    return plan


def _field(table: object, key: str, kind: type) -> Any:
    if not isinstance(table, dict) or type(table.get(key)) is not kind:
        raise _damaged(f"{key!r} is missing, or is not of type {kind.__name__}")
    return table[key]


def _sizes(layer: str, values: object) -> tuple[int, ...]:
    if not isinstance(values, list) or any(type(n) is not int or n < 0 for n in values):
        raise _damaged(f"layer {layer!r} has a size that is not a whole number")
    return tuple(values)


def _setting(layer: str, value: object) -> Setting:
    if isinstance(value, str):
        return value
    return _sizes(layer, value) if isinstance(value, list) else _sizes(layer, [value])[0]


def _damaged(cause: str) -> GrowrlError:
    return GrowrlError(f"The blueprint is damaged: {cause}. Use another copy of the file.")
