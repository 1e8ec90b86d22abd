"""Reading a network's structure into a blueprint, and giving that structure to another instance."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from growrl.errors import GrowrlError, suggest
from growrl.format.blueprint import Blueprint, DendritePlan, LayerPlan, Setting
from growrl.surgery.analysis.calling import first_line, placement, tensors_in
from growrl.surgery.analysis.dendrite_kinds import fingerprint, kind_with, new_dendrite
from growrl.surgery.analysis.layers import (
    KINDS,
    MASK,
    Dendrite,
    Host,
    deeper_layers,
    dendrites_of,
    is_additive,
    is_stock,
    kind_of,
    laid_out_like,
    mask_of,
    new_deeper_layer,
    set_deeper_layers,
    set_dendrites,
    set_mask,
)
from growrl.surgery.analysis.layouts import (
    layout_of,
    named_layers,
    named_tensors,
    own_tensors,
)
from growrl.surgery.analysis.state import autograd, savepoint, uncompiled
from growrl.surgery.transaction.attributes import capture_attributes, reinstate_attributes

GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_GEOMETRY = ("kernel_size", "stride", "padding", "dilation", "padding_mode")
_NORM_EPSILON = 1e-5
_ONE_SLOPE = LayerPlan("other", {"weight": (1,)}, {"num_parameters": 1}, False, ())


class MismatchError(GrowrlError):
    """A stored structure cannot be given to this network. `cause` says why."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"The structure does not fit this network: {cause}. Use an instance of the class that "
            "it came from, with the same layer types registered."
        )
        self.cause = cause


def blueprint(net: nn.Module) -> Blueprint:
    """The current shape, dendrites and masks of every layer that restructuring can change."""
    return Blueprint({name: _plan(layer) for name, layer in _planned(net).items()})


def _planned(net: nn.Module) -> dict[str, nn.Module]:
    layers = named_layers(net)
    return {
        name: module
        for name, module in uncompiled(net).named_modules()
        if kind_of(module) == "identity" or (name in layers and layout_of(module))
    }


def _plan(layer: nn.Module) -> LayerPlan:
    return LayerPlan(
        _kind(layer),
        {key: tuple(tensor.shape) for key, tensor in own_tensors(layer).items()},
        _settings(layer),
        mask_of(layer) is not None,
        tuple(
            DendritePlan(d.activation, mask_of(d) is not None, fingerprint(type(d)))
            for d in dendrites_of(layer)
        ),
    )


def _kind(layer: nn.Module) -> str:
    kind = kind_of(layer)
    return "other" if kind in KINDS and "weight" not in own_tensors(layer) else kind


def _plain(value: Any) -> Setting:
    if isinstance(value, str):
        return value
    return tuple(map(int, value)) if isinstance(value, tuple | list) else int(value)


def _settings(layer: nn.Module) -> dict[str, Setting]:
    layout = layout_of(layer)
    keys = (*layout.input_sizes, *layout.output_sizes) if layout else ()
    if isinstance(layer, nn.Conv1d | nn.Conv2d):
        keys = ("in_channels", "out_channels", "groups", *_GEOMETRY)
    return {key: _plain(getattr(layer, key)) for key in keys if hasattr(layer, key)}


def apply_blueprint(net: nn.Module, blueprint: Blueprint) -> None:
    """Give `net`, wrapped or not, the structure in `blueprint`; or fail and change nothing.

    A tensor keeps its object and its values if its shape stays, and becomes zeros otherwise. An
    `nn.Identity` may become a plain Linear, convolution or LayerNorm and back, and an
    `nn.ModuleList` of Linears or convolutions may change its length.
    """
    net = uncompiled(net)
    with savepoint(net, weights=False), autograd(False):
        _fit_lists(net, blueprint)
        # A blueprint leaves out a PReLU with one slope, which pruning may have made of a wider one.
        slopes = {n: m for n, m in net.named_modules() if isinstance(m, nn.PReLU) and layout_of(m)}
        layers = _planned(net)
        plans = dict.fromkeys(slopes.keys() & layers.keys(), _ONE_SLOPE) | dict(blueprint.layers)
        added = {deeper for layer in layers.values() for deeper in deeper_layers(layer)}
        for name in layers.keys() - plans.keys():
            if kind_of(layers[name]) != "identity" and layers[name] not in added:
                raise MismatchError(f"it has no layer {name!r}")
        layers |= slopes
        for name, plan in plans.items():
            _fit_layer(name, layer := _fit_slot(net, layers, name, plan), plan)
            if plan.kind in KINDS:
                layers |= _fit_depth(cast(Host, layer), blueprint.names_under(f"{name}.deeper"))


def _fit_depth(layer: Host, names: list[str]) -> dict[str, nn.Module]:
    """Give `layer` a deeper layer for each of the `names`, and return them by those names."""
    old = deeper_layers(layer)
    added = [old[at] if at < len(old) else new_deeper_layer(layer) for at in range(len(names))]
    if added != old:
        set_deeper_layers(layer, added)
    return dict(zip(names, added, strict=True))


def _fit_lists(net: nn.Module, blueprint: Blueprint) -> None:
    for name, module in list(net.named_modules()):
        if type(module) is not nn.ModuleList or any(type(m) not in KINDS.values() for m in module):
            continue
        length = len(blueprint.names_under(name))
        if length and len(set(module)) == len(module):
            del module[length:]
            module.extend(nn.Identity().train(module.training) for _ in range(length - len(module)))


def _fit_slot(
    net: nn.Module, layers: Mapping[str, nn.Module], name: str, plan: LayerPlan
) -> nn.Module:
    """The layer called `name`, after filling or emptying its slot if the plan asks for that."""
    if name not in layers:
        raise MismatchError(f"the network has no layer {name!r} ({suggest(name, layers)[:-1]})")
    layer, kind = layers[name], _kind(layers[name])
    if kind == plan.kind:
        return layer
    # A blueprint does not record a norm's epsilon, so only the usual one can be built again.
    is_usual_norm = type(layer) is nn.LayerNorm and layer.eps == _NORM_EPSILON
    can_return = (is_stock(layer) or is_usual_norm) and _builder(_plan(layer))
    if name and plan.kind == "identity" and can_return:
        replacement: nn.Module = nn.Identity()
    elif name and kind == "identity" and (build := _builder(plan)):
        device, dtype = placement(net)
        replacement = build(device="meta", dtype=dtype).to_empty(device=device)
        for parameter in replacement.parameters():
            parameter.zero_().requires_grad_(any(p.requires_grad for p in net.parameters()))
    else:
        raise MismatchError(f"layer {name!r} is {plan.kind} there and {kind} here")
    net.set_submodule(name, replacement.train(layer.training))
    return replacement


def _builder(plan: LayerPlan) -> Callable[..., nn.Module] | None:
    """What builds the smallest layer of the plan's type, if that is one which can fill a slot."""
    if plan.kind in KINDS:
        return partial(KINDS[plan.kind], *((1, 1) if plan.kind == "linear" else (1, 1, 1)))
    is_norm = "normalized_shape" in plan.settings and plan.shapes.keys() == {"weight", "bias"}
    return partial(nn.LayerNorm, 1) if is_norm else None


def _fit_layer(name: str, layer: nn.Module, plan: LayerPlan) -> None:
    if is_stock(layer) and ("bias" in plan.shapes) != (layer.bias is not None):
        weight = layer.get_parameter("weight")
        bias = nn.Parameter(weight.new_zeros(0), weight.requires_grad)
        layer.register_parameter("bias", bias if "bias" in plan.shapes else None)
    tensors = own_tensors(layer)
    if tensors.keys() != plan.shapes.keys() or _settings(layer).keys() != plan.settings.keys():
        raise MismatchError(f"layer {name!r} has other tensors or settings there")
    for key, shape in plan.shapes.items():
        if tensors[key].shape != shape:
            replace_tensor(layer, key, tensors[key].new_zeros(shape))
    if isinstance(layer, nn.Conv1d | nn.Conv2d):
        _fit_padding(name, layer, plan.settings)
    for key, value in plan.settings.items():
        setattr(layer, key, value)
    if plan.kind in KINDS:
        fit_dendrites(cast(Host, layer), plan)


def _fit_padding(name: str, layer: nn.Conv1d | nn.Conv2d, settings: Mapping[str, Any]) -> None:
    """Torch derives the padding of its other modes once, in the constructor."""
    if any(_plain(getattr(layer, key)) != settings[key] for key in _GEOMETRY):
        try:
            geometry = {key: settings[key] for key in _GEOMETRY}
            model = KINDS[kind_of(layer)](1, 1, **geometry, device="meta")
        except (ValueError, TypeError) as error:
            cause = f"layer {name!r} has no valid geometry ({first_line(error)})"
            raise MismatchError(cause) from error
        key = "_reversed_padding_repeated_twice"
        setattr(layer, key, getattr(model, key))


def fit_dendrites(layer: Host, plan: LayerPlan) -> None:
    """Give the layer the plan's dendrites and masks, whose values are yet to be filled in."""
    old, dendrites = dendrites_of(layer), []
    for index, wanted in enumerate(plan.dendrites):
        fresh = new_dendrite(kind_with(wanted.kind), layer, index, wanted.activation)
        fits = index < len(old) and _form(old[index]) == _form(fresh)
        dendrites.append(_resized(old[index], fresh) if fits else fresh)
        dendrites[-1].activation = wanted.activation
    set_dendrites(layer, dendrites)
    wishes = [plan.masked, *(wanted.masked for wanted in plan.dendrites)]
    for part, masked in zip([layer, *dendrites], wishes, strict=True):
        mask = mask_of(part)
        if masked and (mask is None or mask.shape != layer.weight.shape):
            mask = torch.ones_like(layer.weight, dtype=torch.bool)
        set_mask(layer, part, mask if masked else None)


def _form(dendrite: Dendrite) -> tuple[type, set[str]]:
    kind = type(dendrite)
    return Dendrite if is_additive(kind) else kind, {MASK, *named_tensors(dendrite)}


def _resized(dendrite: Dendrite, model: Dendrite) -> Dendrite:
    """The same object, which may carry the caller's hooks, with the sizes of `model`."""
    for part, fresh in zip(dendrite.modules(), model.modules(), strict=True):
        vars(part).update(_settings(fresh))
        for key, tensor in own_tensors(fresh).items():
            if getattr(part, key).shape != tensor.shape:
                replace_tensor(part, key, tensor)
    return dendrite


def replace_tensor(module: nn.Module, key: str, value: Tensor) -> Tensor:
    """Put `value` in the place of a parameter or buffer, as a new object of the same sort."""
    old = getattr(module, key)
    if isinstance(old, nn.Parameter):
        value = nn.Parameter(laid_out_like(old, value), old.requires_grad)
        # The caller's marks, such as "no weight decay", and hooks on the gradient go with it.
        vars(value).update(vars(old))
        share_hooks(old, value)
    setattr(module, key, value)
    return value


def share_hooks(source: Tensor, target: Tensor, own_table: bool = False) -> None:
    """Give `target` the hooks on the gradient of `source`, which no copy of a tensor has.

    With `own_table`, a hook that is later added to one of them does not reach the other.
    """
    for key in GRADIENT_HOOKS:
        if (table := getattr(source, key)) is not None:
            setattr(target, key, table.copy() if own_table else table)


def capture(net: nn.Module) -> dict[str, Any]:
    """The network's structure and tensors, copied to the CPU, as a `growrl.storage` tree."""
    tensors = {name: t.detach().to("cpu", copy=True) for name, t in named_tensors(net).items()}
    captured = {"blueprint": blueprint(net).to_json(), "tensors": tensors}
    return captured | ({"attributes": found} if (found := capture_attributes(net)) else {})


def reinstate(net: nn.Module, captured: Mapping[str, Any]) -> None:
    """Give `net` the structure and tensors that `capture` took; or fail and change nothing."""
    with savepoint(net, weights=False), autograd(False):
        apply_blueprint(net, Blueprint.from_json(captured["blueprint"]))
        live, saved = named_tensors(net), captured["tensors"]
        for name in sorted(live.keys() | saved.keys()):
            if name not in live or name not in saved or live[name].shape != saved[name].shape:
                raise MismatchError(
                    f"the tensor {name!r} is missing from one, or has another shape"
                )
        for name, tensor in live.items():
            tensor.copy_(saved[name])
        reinstate_attributes(net, captured.get("attributes", {}))


def copy_of(net: nn.Module, captured: Mapping[str, Any] | None = None) -> nn.Module:
    """An untracked copy of `net` that shares nothing with it, on which to try an operation.

    `captured` is for growrl's own use: a snapshot that the copy takes on.
    """
    with autograd(False):
        # Torch refuses to copy an activation that a module has kept from its last forward pass.
        kept = (t for module in net.modules() for t in tensors_in(vars(module)))
        memo = {id(t): t.detach().clone() for t in kept if not t.is_leaf}
        duplicate = copy.deepcopy(uncompiled(net), memo)
    if captured is not None:
        reinstate(duplicate, captured)
    return duplicate
