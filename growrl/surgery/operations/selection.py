"""What each operation may do to each layer of a network as it is now, and why not if not."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import nn

from growrl.errors import GrowrlError, NothingToDoError, suggest, unknown
from growrl.surgery.analysis.groups import IS_OUTPUT, Group, apart, find_groups, makes_units
from growrl.surgery.analysis.layers import (
    Host,
    deeper_layers,
    dendrites_of,
    has_foreign_forward,
    is_stock,
    own_modules,
    own_parameters,
)
from growrl.surgery.analysis.layouts import (
    has_loose_dendrites,
    is_registered,
    is_sealed,
    layout_of,
    own_tensors,
)
from growrl.surgery.analysis.paths import Trace
from growrl.surgery.analysis.state import autograd, borrowed, wrapping_of
from growrl.surgery.operations.checked import cut, extend
from growrl.surgery.operations.resizing import add_units
from growrl.surgery.transaction.edits import Edit
from growrl.surgery.transaction.freezer import is_frozen

Layers = str | Iterable[str] | None
OPERATIONS = ("dendrites", "widen", "prune", "sparsify", "recycle")
_VERBS = {"dendrites": "add dendrites to"}


class LeftAloneWarning(UserWarning):
    """Some layers cannot be changed safely, so operations skip them."""


class NetworkAnalysis(Trace):
    """Looks at a wrapped network once. The costlier questions are answered on first use."""

    def __init__(self, net: nn.Module) -> None:
        self._wrapping = wrapping_of(net)
        super().__init__(net)
        modules = {module for each in (net, *self.sharers.shapes) for module in each.modules()}
        owners = Counter(p for module in modules for p in module.parameters(recurse=False))
        self._tied = {p for p, count in owners.items() if count > 1}.union(
            *(path.borrowed for path in self.paths)
        )
        self._left_alone = {
            layer: reason for layer in self.names if (reason := self._why_untouchable(layer))
        }
        self._added = {added for layer in self.names for added in deeper_layers(layer)}
        self._trials: dict[str, dict[Group, str | None]] = {}

    @cached_property
    def groups(self) -> dict[nn.Module, Group]:
        """The group of each layer that makes units and is not left alone."""
        found = find_groups(self, self._left_alone)
        return {maker: group for group in found for maker in group.makers}

    def applies(self, operation: str, layer: nn.Module) -> bool:
        """Whether the operation is meant for such a layer at all: none is meant for a norm."""
        if operation == "deepen" and layer in self._added:
            return False
        if layer in self._left_alone or makes_units(layer):
            return True
        return operation in ("dendrites", "sparsify") and isinstance(layer, Host)

    def reason(self, operation: str, layer: nn.Module) -> str | None:
        """Why `operation` leaves `layer` alone, or None if it may change it.

        The operation "double" is widening by as many units as there are, which works under a norm.
        """
        if operation == "deepen" and layer in self._added:
            return "deepen has added it, and adds the next one to the same layer as before"
        if not self.applies(operation, layer):
            return "it has no units of its own, and follows the layer before it"
        if layer in self._left_alone:
            return self._left_alone[layer]
        if operation == "sparsify":
            return None if is_stock(layer) else "masks need a plain Linear, Conv1d or Conv2d"
        if operation == "dendrites":
            if not isinstance(layer, Host) or "weight" not in own_tensors(layer):
                return "dendrites need a Linear, Conv1d or Conv2d"
            taken = hasattr(layer, "dendrites") and not dendrites_of(layer)
            return "it has an attribute of its own called dendrites" if taken else None
        group = self.groups[layer]
        if operation == "deepen":
            if not is_stock(layer):
                return "deepening needs a plain Linear, Conv1d or Conv2d"
            if hasattr(layer, "deeper") and not deeper_layers(layer):
                return "it has an attribute of its own called deeper"
            return IS_OUTPUT if group.locked == IS_OUTPUT else None
        if group.locked:
            return group.locked
        if operation in ("widen", "recycle") and group.norm:
            cause = f"{self.names[group.norm]!r} normalises across its units, new ones included"
            return f"{cause}. Given its name, widen doubles it" if operation == "widen" else cause
        if operation == "recycle":
            # Another network that shares these units would go on reading the restarted ones.
            return self.reason("widen", layer) if self.sharers.shapes else None
        if operation not in self._trials:
            self._trials[operation] = self._try_all(operation)
        return self._trials[operation][group]

    def select(self, operation: str, layers: Layers) -> list[nn.Module]:
        """The named layers, which must all be changeable; or, for None, all that are."""
        if layers is None:
            self.warn([operation])
            chosen = [layer for layer in self.names if not self.reason(operation, layer)]
            if not chosen:
                reasons = "; ".join(f"{n!r}: {r}" for n, r in self._reasons([operation], True)[:3])
                verb = _VERBS.get(operation, operation)
                raise NothingToDoError(f"There is no layer to {verb} ({reasons or 'no weights'}).")
            return chosen
        names = list(layers) if isinstance(layers, Iterable) else []
        names = [layers] if isinstance(layers, str) else names
        if not names or not all(isinstance(name, str) for name in names):
            raise GrowrlError("Name layers as `named_modules` does, or pass None for all of them.")
        return list(dict.fromkeys(self._named(operation, name) for name in names))

    def select_groups(self, operation: str, layers: Layers) -> list[Group]:
        """The groups of the selected layers."""
        return list(dict.fromkeys(self.groups[layer] for layer in self.select(operation, layers)))

    def by_name(self, values: Mapping[Group, Any]) -> dict[str, Any]:
        """Each group's value, under the name of each layer that makes its units."""
        return {self.names[maker]: values[group] for group in values for maker in group.makers}

    def warn(self, operations: Iterable[str]) -> None:
        """Warn of the layers that these operations skip, once for each network and reason."""
        news = [
            pair for pair in self._reasons(operations, False) if pair not in self._wrapping.warned
        ]
        if news:
            lines = "".join(f"\n  {name}: {reason}" for name, reason in news)
            message = f"Some operations will leave these layers alone:{lines}"
            warnings.warn(message, LeftAloneWarning, stacklevel=3)
            self._wrapping.warned.update(news)

    def _reasons(self, operations: Iterable[str], with_outputs: bool) -> list[tuple[str, str]]:
        pairs = (
            (name, self.reason(operation, layer))
            for name, layer in self.layers.items()
            for operation in operations
            if self.applies(operation, layer)
        )
        expected = None if with_outputs else IS_OUTPUT
        return list(
            dict.fromkeys((n, reason) for n, reason in pairs if reason and reason != expected)
        )

    def _named(self, operation: str, name: str) -> nn.Module:
        modules = dict(self.net.named_modules(remove_duplicate=False))
        if name not in modules:
            raise unknown("layer", name, self.layers)
        layer = next((m for m in self.names if modules[name] in own_modules(m)), None)
        if layer is None:
            kind = type(modules[name]).__name__
            raise GrowrlError(
                f"{name!r} is a {kind}, not a layer with units. {suggest(name, self.layers)}"
            )
        doubles = operation == "widen" and layer in self.groups and self.groups[layer].norm
        reason = self.reason("double" if doubles else operation, layer)
        if layer is not modules[name]:
            reason = f"it is a part of {self.names[layer]!r}"
        if reason:
            others = [n for n, other in self.layers.items() if not self.reason(operation, other)]
            raise GrowrlError(
                f"Cannot {_VERBS.get(operation, operation)} {name!r}: {reason}. "
                + (f"Choose from: {', '.join(others)}." if others else "No other layer can either.")
            )
        return layer

    def _why_untouchable(self, layer: nn.Module) -> str | None:
        kind, layout = type(layer).__name__, layout_of(layer)
        if isinstance(layer, torch.jit.ScriptModule):
            return "it is scripted or traced, which fixes its insides"
        if has_loose_dendrites(layer):
            return "its dendrites were loaded without their class (give growrl.load an `into`)"
        if isinstance(layer, nn.RNNBase | nn.RNNCellBase) or is_sealed(layer):
            return f"the insides of a {kind} cannot be changed safely"
        if layout is None:
            return f"{kind} is not a layer type that growrl knows (see growrl.register_layer)"
        missing = [
            key
            for key in (*layout.input_sizes, *layout.output_sizes, *layout.inputs, *layout.outputs)
            if is_registered(layer) and not hasattr(layer, key)
        ]
        if missing:
            return f"it was registered with {missing[0]!r}, which it does not have"
        if has_foreign_forward(layer):
            return "its forward method has been replaced"
        if not self._tied.isdisjoint(own_parameters(layer)):
            return "its weights are tied: they are also used outside it"
        if any(is_frozen(self.net, parameter) for parameter in own_parameters(layer)):
            return "it is frozen (requires_grad is False)"
        return None if layer in self.called else "the example input does not reach it"

    def _try_all(self, operation: str) -> dict[Group, str | None]:
        """Groups that meet in no layer are tried at once, so a deep network needs few trials."""
        groups = [
            group
            for group in dict.fromkeys(self.groups.values())
            if not group.locked and (operation != "widen" or not group.norm)
        ]
        flaws: dict[Group, str | None] = {}
        waiting = apart(groups, lambda group: group.sites)
        while waiting:
            batch = waiting.pop()
            flaw = self._try(operation, batch)
            if flaw and len(batch) > 1:
                waiting += [batch[::2], batch[1::2]]
            elif flaw and operation != "prune" and batch[0].width == 1 and not batch[0].interleaved:
                # One unit does not show whether a flatten keeps units apart or interleaves them.
                batch[0].interleaved = True
                waiting.append(batch)
            else:
                flaws |= dict.fromkeys(batch, flaw)
        return flaws

    def _try(self, operation: str, groups: Sequence[Group]) -> str | None:
        """Make the smallest such change and undo it, which reveals a size fixed in `forward`."""
        edit = Edit(self.net)

        def grow() -> None:
            for group in groups:
                add_units(group, group.width if group.norm else group.blocks, edit, seed=0)

        with autograd(False), borrowed(self.net):
            if operation != "prune":
                return extend(self, grow)
            wide = [group for group in groups if group.width > group.blocks]
            return cut(edit, self, {g: torch.arange(0, g.width, g.width // g.blocks) for g in wide})
