"""Reads a policy file back into torch."""

import os
from dataclasses import replace
from typing import Any, TypeVar, overload

import torch
from torch import nn

from growrl.errors import GrowrlError
from growrl.format.blueprint import Blueprint
from growrl.format.encoding import CONSTANT_PREFIX, Array, Weights
from growrl.format.graph import Graph, member
from growrl.format.policy import PolicyFile, read_policy
from growrl.format.shapes import infer_shapes
from growrl.format.signature import Signature, put_together
from growrl.policies.network import PolicyNetwork, empty_layer
from growrl.policies.tensors import scratch_buffers, unstacked
from growrl.surgery import wrap
from growrl.surgery.analysis.calling import call_as, first_line, placement, tensors_in
from growrl.surgery.analysis.layers import Host
from growrl.surgery.analysis.layouts import named_tensors, own_tensors
from growrl.surgery.analysis.state import autograd, is_wrapped, observing, savepoint, wrapping_of
from growrl.surgery.transaction.structure import MismatchError, apply_blueprint, fit_dendrites

Network = TypeVar("Network", bound=nn.Module)

# What the layer is called once loaded, if the exported network was itself one layer.
_ONLY_LAYER = "layer"


@overload
def load(path: str | os.PathLike[str], *, into: None = None) -> nn.Module: ...
@overload
def load(path: str | os.PathLike[str], *, into: Network) -> Network: ...
def load(path: str | os.PathLike[str], *, into: nn.Module | None = None) -> nn.Module:
    """Load a policy as a wrapped torch module, to run, train, restructure or export again.

    Nothing that the file names is run or imported.

    Args:
        path: A file that `export` wrote.
        into: An instance of the exported network's class. It takes on the policy's structure and
            weights in place, or is left as it was. Without it the module is built from the file's
            graph, on the CPU and in eval mode, with the layers under their original names.
    """
    if into is not None and not isinstance(into, nn.Module):
        raise GrowrlError("into must be an instance of your network, as in into=MyQNet().")
    policy = read_policy(path)
    with autograd(True):
        return build_network(policy, path) if into is None else _load_into(into, policy, path)


def _load_into(net: nn.Module, policy: PolicyFile, path: str | os.PathLike[str]) -> nn.Module:
    if is_wrapped(net) and wrapping_of(net).train_state is not None:
        raise GrowrlError(
            "Cannot load a policy into a network that a Tracker holds: its optimizer and followers "
            "would be left behind. Load first, then make the Tracker."
        )
    try:
        with savepoint(net):
            # A blueprint would reshape a network for another game just as readily.
            before = _output_shapes(net, policy.signature)
            apply_blueprint(net, policy.blueprint)
            arrays = unstacked(policy.weights, net)
            known = {member(n, key) for n, m in net.named_modules() for key in own_tensors(m)}
            for name in sorted(arrays.keys() - known - named_tensors(net).keys()):
                if not name.startswith(CONSTANT_PREFIX):
                    raise MismatchError(f"the network has no tensor {name!r}")
            _fill(net, arrays)
            if (after := _output_shapes(net, policy.signature)) != before:
                raise MismatchError(f"the policy's outputs have the shapes {after}, not {before}")
            if policy.signature is not None and not is_wrapped(net):
                wrap(net, _example(net, policy.signature))
    except MismatchError as error:
        raise GrowrlError(
            f"{path} does not fit this {type(net).__name__}: {error.cause}. "
            "Pass an instance of the class that was exported, made for the same game."
        ) from error
    return net


def _fill(net: nn.Module, arrays: dict[str, Array]) -> None:
    optional = scratch_buffers(net)
    for name, tensor in named_tensors(net).items():
        if name not in arrays and (name in optional or name.endswith("num_batches_tracked")):
            continue
        if name not in arrays or arrays[name].shape != tensor.shape:
            raise MismatchError(f"the file has no tensor {name!r} of shape {list(tensor.shape)}")
        with torch.no_grad():
            tensor.copy_(torch.tensor(arrays[name]))


def _output_shapes(net: nn.Module, signature: Signature | None) -> list[list[int]]:
    if signature is None:
        return []
    convention: Any = signature.call
    try:
        with observing(net):
            outputs = call_as(convention, net, _example(net, signature))
    except Exception as error:  # The user's forward may refuse an input in any way.
        raise MismatchError(
            f"the network fails on observations of shape {signature.shapes} ({first_line(error)})"
        ) from error
    return [list(output.shape[1:]) for output in tensors_in(outputs)]


def _example(net: nn.Module, signature: Signature) -> Any:
    device, dtype = placement(net)
    generator = torch.Generator().manual_seed(0)
    leaves = []
    for part in signature.inputs:
        kind = getattr(torch, part.dtype)
        values = torch.rand(part.batched(1), generator=generator)
        if kind.is_floating_point:
            leaves.append(values.to(device, dtype))
        else:
            # Zero is the one index that every embedding has.
            leaves.append((values < 0.3 * (kind in (torch.bool, torch.uint8))).to(device, kind))
    return put_together(signature.structure, leaves)


def build_network(policy: PolicyFile, path: str | os.PathLike[str]) -> nn.Module:
    """The policy's graph as a wrapped module. It holds only the tensors that the graph reads."""
    graph, signature = policy.standalone(path)
    weights, blueprint = policy.weights, policy.blueprint
    if any(node.attributes.get("layer") == "" for node in graph.nodes):
        graph, weights, blueprint = _nested(graph, weights, blueprint)
    try:
        net = PolicyNetwork(graph, signature)
        _add_layers(net, graph, signature, weights, blueprint)
        _add_loose_tensors(net, graph, weights)
        _tie(net, weights)
        _fill(net, unstacked(weights, net))
        wrap(net.eval(), _example(net, signature))
    except (GrowrlError, KeyError, AttributeError, TypeError, RuntimeError) as error:
        raise GrowrlError(
            f"{path} cannot be built in torch ({first_line(error)}). "
            "Load it with growrl.load(path, into=YourNetwork())."
        ) from error
    return net


def _nested(graph: Graph, weights: Weights, plans: Blueprint) -> tuple[Graph, Weights, Blueprint]:
    def moved(name: str) -> str:
        return f"{_ONLY_LAYER}.{name}" if name else _ONLY_LAYER

    nodes = tuple(
        node._replace(
            attributes={
                key: moved(value) if key in ("layer", "name") else value
                for key, value in node.attributes.items()
            }
        )
        for node in graph.nodes
    )
    weights = Weights(
        {moved(name): array for name, array in weights.tensors.items()},
        {moved(name): mask for name, mask in weights.masks.items()},
        set(map(moved, weights.buffers)),
        {moved(name): moved(first) for name, first in weights.tied.items()},
    )
    layers = {moved(name): plan for name, plan in plans.layers.items()}
    return replace(graph, nodes=nodes), weights, Blueprint(layers)


def _parent(net: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that holds `name`, made of empty modules where need be, and the last part."""
    *path, key = name.split(".")
    for part in path:
        if part not in net._modules:
            net.add_module(part, nn.Module())
        net = net.get_submodule(part)
    return net, key


def _add_layers(
    net: nn.Module, graph: Graph, signature: Signature, weights: Weights, blueprint: Blueprint
) -> None:
    stored = weights.shapes
    shapes = infer_shapes(graph, signature, stored, batch=1)
    nodes = {node.attributes["layer"]: node for node in graph.nodes if "layer" in node.attributes}
    # The blueprint has the order in which the original network listed its layers.
    for name in dict.fromkeys([*blueprint.layers, *nodes]):
        plan = blueprint.layers.get(name)
        if name not in nodes:
            if plan is not None and plan.kind == "identity" and name:
                parent, key = _parent(net, name)
                parent.add_module(key, nn.Identity())
            continue
        layer = empty_layer(nodes[name], shapes[nodes[name].inputs[0]], stored)
        layer.to_empty(device="cpu")
        for buffer in layer.buffers():
            buffer.zero_()
        if plan is not None and isinstance(layer, Host):
            fit_dendrites(layer, replace(plan, dendrites=plan.stacked))
        parent, key = _parent(net, name)
        parent.add_module(key, layer)


def _add_loose_tensors(net: nn.Module, graph: Graph, weights: Weights) -> None:
    for name in (node.attributes["name"] for node in graph.nodes if node.op == "tensor"):
        parent, key = _parent(net, name)
        if key in own_tensors(parent):
            continue
        tensor = torch.tensor(weights.tensors[name])
        if name in weights.buffers:
            parent.register_buffer(key, tensor, persistent=not key.startswith(CONSTANT_PREFIX))
        else:
            parent.register_parameter(key, nn.Parameter(tensor))


def _tie(net: nn.Module, weights: Weights) -> None:
    shared: dict[str, torch.Tensor] = {}
    for name, tensor in named_tensors(net).items():
        first = shared.setdefault(weights.tied.get(name, name), tensor)
        if first is not tensor:
            setattr(*_parent(net, name), first)
