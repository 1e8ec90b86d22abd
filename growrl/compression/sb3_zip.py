"""The acting network of a Stable-Baselines3 zip. Its pickled fields are never read as such.

Beside each pickle, SB3 writes the object's attributes as plain JSON, and only that is used here.
"""

import io
import json
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from growrl.agents.environments import Environment, dimensions
from growrl.agents.factory import require_memory
from growrl.compression.adapter import Adapter, Statistics
from growrl.compression.weights import read_tensors
from growrl.errors import GrowrlError, SettingError
from growrl.plugins import find, running

_NATURE_STRIDES = (4, 2, 1)


def load_agent(
    path: Path, env: Environment, extractor: Any, statistics: Statistics | None, *, stated: bool
) -> Adapter:
    """`stated` says that the user has given the statistics, or said that there are none."""
    data, weights = _read(path)
    options = data.get("policy_kwargs") or {}
    is_dqn = "q_net.q_net.0.weight" in weights
    # A DQN fills this field with or without VecNormalize, so its zip does not tell.
    if data.get("_last_original_obs") is not None and not (stated or is_dqn):
        raise SettingError(
            "statistics",
            f"{path} was trained under VecNormalize, whose statistics are not in the zip.",
            'Save them with numpy.savez("stats.npz", mean=env.obs_rms.mean, var=env.obs_rms.var), '
            "and pass --statistics stats.npz; or --statistics none if it had norm_obs=False.",
        )
    if is_dqn:
        activation = _activation(options, "ReLU", path)
        reader = _under(weights, "q_net.features_extractor.")
        layers = _stack(_under(weights, "q_net.q_net."), activation)[:-1]
    elif (
        "action_net.weight" in weights and "log_std" not in weights and not _under(weights, "lstm")
    ):
        activation = _activation(options, "Tanh", path)
        reader = _under(weights, "pi_features_extractor.") or _under(weights, "features_extractor.")
        parts = ("mlp_extractor.shared_net.", "mlp_extractor.policy_net.", "action_net.")
        layers = [layer for part in parts for layer in _stack(_under(weights, part), activation)][
            :-1
        ]
    else:
        raise GrowrlError(
            f"{path} is not a DQN, PPO or A2C agent with discrete actions. Load it yourself, and "
            "pass a module that gives its action values or logits to growrl.compress."
        )

    shape, dtype, _ = dimensions(env)
    space = data.get("observation_space") or {}
    seen = tuple(space.get("_shape") or shape) if "Box" in space.get(":type:", "") else shape
    # SB3 moves the channels of an image to the front, and stores the space that results.
    image = dtype == np.uint8 and len(shape) == 3 and _is_byte_range(env.observation_space)
    moved = image and int(np.argmin(shape)) != 0
    if seen != ((shape[-1], *shape[:-1]) if moved else shape):
        cause = f"{path} takes observations of {seen}, and this environment gives {shape}."
        raise SettingError("env", cause, "Register one with the wrappers that it was trained with.")
    features = _extractor(path, reader, options, extractor, _space(env, seen))
    scale = 255 if image and options.get("normalize_images", True) else 1
    return Adapter(nn.Sequential(features, *layers), torch.float32, moved, scale, statistics)


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(archive.getinfo(name).file_size for name in ("data", "policy.pth"))
            require_memory(2 * size, f"Reading {path}", "Use a smaller agent.")
            data, weights = json.loads(archive.read("data")), archive.read("policy.pth")
        return dict(data), dict(read_tensors(io.BytesIO(weights), f"policy.pth in {path}"))
    except GrowrlError:
        raise
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError):
        raise GrowrlError(
            f"{path} is damaged, or is not from Stable-Baselines3. Give what `model.save` wrote."
        ) from None


def _under(weights: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): t for key, t in weights.items() if key.startswith(prefix)}


def _activation(options: Mapping[str, Any], default: str, path: Path) -> type[nn.Module]:
    written = options.get("activation_fn", f"<class 'torch.nn.modules.activation.{default}'>")
    name = re.fullmatch(r"<class 'torch\.nn\.modules\.\w+\.(\w+)'>", str(written))
    if not name or name[1] == "PReLU" or not hasattr(nn, name[1]):
        raise GrowrlError(
            f"{path} has the activation {written!s:.80}, which cannot be rebuilt without its code. "
            "Load the agent yourself, and pass its network to growrl.compress."
        )
    kind: type[nn.Module] = getattr(nn, name[1])
    return kind


def _stack(weights: Mapping[str, Tensor], activation: type[nn.Module]) -> list[nn.Module]:
    """A Linear layer and the activation for each weight, in the order in which they were saved."""
    layers: list[nn.Module] = []
    for prefix in (key.removesuffix("weight") for key in weights if key.endswith("weight")):
        outputs, inputs = weights[f"{prefix}weight"].shape
        layer = nn.Linear(inputs, outputs)
        layer.load_state_dict(_under(weights, prefix))
        layers += [layer, activation()]
    return layers


def _extractor(
    path: Path, weights: dict[str, Tensor], options: Mapping[str, Any], given: Any, space: Any
) -> nn.Module:
    named = str(options.get("features_extractor_class", "'stable_baselines3."))
    if given is not None:
        arguments = options.get("features_extractor_kwargs")
        with running("network", given):
            own: nn.Module = find("network", given)(
                space, **(arguments if isinstance(arguments, dict) else {})
            )
            own.load_state_dict(weights)
        return own
    if "'stable_baselines3." not in named or (weights and "cnn.4.weight" not in weights):
        cause = f"{path} has a features extractor of its own, {named:.80}, but not its code."
        raise SettingError("network", cause, "Name that class, as in --network ideas:Extractor.")
    if not weights:
        return nn.Flatten()
    layers: list[nn.Module] = []
    for index, stride in zip((0, 2, 4), _NATURE_STRIDES, strict=True):
        outputs, inputs, side, _ = weights[f"cnn.{index}.weight"].shape
        layers += [nn.Conv2d(inputs, outputs, side, stride), nn.ReLU()]
        layers[-2].load_state_dict(_under(weights, f"cnn.{index}."))
    return nn.Sequential(*layers, nn.Flatten(), *_stack(_under(weights, "linear."), nn.ReLU))


def _is_byte_range(space: Any) -> bool:
    return bool((space.low == 0).all() and (space.high == 255).all())


def _space(env: Environment, shape: tuple[int, ...]) -> Any:
    """The observations as SB3 showed them to the extractor."""
    own = env.observation_space
    return own if own.shape == shape else gym.spaces.Box(0, 255, shape, np.uint8)
