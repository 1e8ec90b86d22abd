"""A network from its class and a file that `torch.save` wrote. Only tensors are ever loaded."""

import pickle
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import torch
from torch import Tensor, nn

from growrl.agents.environments import Environment, dimensions
from growrl.errors import GrowrlError, SettingError, suggest
from growrl.plugins import find, name_of


def read_tensors(file: Path | IO[bytes], name: object) -> Any:
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise GrowrlError(
            f"{name} holds more than tensors and plain data, or is no PyTorch file. Unpickling it "
            "could run any code. Save the weights alone: torch.save(net.state_dict(), path)."
        ) from None
    except (RuntimeError, EOFError, KeyError, IndexError, ValueError):
        raise GrowrlError(f"{name} is damaged, or is no PyTorch file. Use another copy.") from None


def load_network(path: Path, network: Any, key: str | None, env: Environment) -> nn.Module:
    """An instance of `network` with the weights in `path`, which may lie anywhere in the file."""
    if network is None:
        cause = f"{path} holds weights, but not the code that uses them."
        raise SettingError("network", cause, "Name its class, as in --network ideas:QNetwork.")
    tensors = dict(_flat(read_tensors(path, path), ""))
    failures: list[str] = []
    for net in _instances(network, env, failures):
        places = _places(net, tensors)
        if key is not None and places:
            named = [place for place in places if f"{place}.".startswith(f"{key}.")]
            if not named:
                cause = f"{path} has no weights that fit under {key!r}."
                raise SettingError("weights_key", cause, suggest(key, places))
            places = named
        # A target network lags behind the one that plays.
        places = [place for place in places if "target" not in place.lower()] or places
        if len(places) > 1:
            cause = f"{path} has weights that fit under {' and '.join(map(repr, places))}."
            raise SettingError("weights_key", cause, f"Choose, as in --weights-key {places[0]}")
        if places:
            prefix = places[0] and f"{places[0]}."
            net.load_state_dict({name: tensors[prefix + name] for name in net.state_dict()})
            return net
        own = _listed(net.state_dict())
        failures.insert(0, f"its weights are {own}, and the file's are {_listed(tensors)}")
    cause = f"{name_of(network)} does not fit {path}: {failures[0]}."
    fix = "Name a function of (observation_shape, actions) that builds the saved network."
    raise SettingError("network", cause, fix)


def _instances(network: Any, env: Environment, failures: list[str]) -> Iterator[nn.Module]:
    """What the class gives for each usual form of arguments. `failures` hears of the others."""
    build, (shape, _, actions) = find("network", network), dimensions(env)
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    vector = SimpleNamespace(**spaces, **{f"single_{key}": space for key, space in spaces.items()})
    sizes = shape, (shape[-1], *shape[:-1]), torch.Size(shape).numel(), shape[-1], shape[0]
    for arguments in [*((size, actions) for size in sizes), (), (actions,), (vector,)]:
        try:
            net = build(*arguments)
        except Exception as error:  # whatever a user's class makes of arguments not meant for it
            failures.append(f"given {arguments} it raised {error!r:.100}")
            continue
        if isinstance(net, nn.Module):
            yield net
        else:
            failures.append(f"it gave a {type(net).__name__}, not a torch.nn.Module")


def _flat(node: Any, place: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(node, Tensor):
        yield place, node
    elif isinstance(node, Mapping | list | tuple):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _flat(child, f"{place}.{key}" if place else str(key))


def _places(net: nn.Module, tensors: Mapping[str, Tensor]) -> list[str]:
    """The prefixes under which `tensors` has every weight of `net`, in its shape."""
    wanted, places = net.state_dict(), []
    for name in tensors if wanted else ():
        prefix = name.removesuffix(next(iter(wanted)))
        with suppress(KeyError):
            if (
                all(
                    nn.parameter.is_lazy(own) or tensors[prefix + key].shape == own.shape
                    for key, own in wanted.items()
                )
                and prefix != name
            ):
                places.append(prefix.rstrip("."))
    return places


def _listed(tensors: Mapping[str, Tensor]) -> str:
    shown = [f"{name} {list(tensor.shape)}" for name, tensor in list(tensors.items())[:4]]
    return ", ".join(shown) + (", ..." if len(tensors) > 4 else "") or "none"
