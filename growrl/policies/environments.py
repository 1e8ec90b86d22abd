"""Works out, from Gymnasium's spaces, how an environment's observations reach a network."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from torch import nn

from growrl.errors import GrowrlError
from growrl.format.signature import INPUT_DTYPES, Input, Signature, take_apart
from growrl.format.spaces import LARGEST_CATEGORY, Categories, Spaces
from growrl.policies.probes import has_text_keys, signature_of


def spaces_of(net: nn.Module, observations: gym.Space[Any], actions: gym.Space[Any]) -> Spaces:
    """How a wrapped network plays an environment that has these two spaces.

    The network may take the observation as it is, with its images' channels first, or as
    `gymnasium.spaces.flatten` gives it.
    """
    first_action = int(actions.start) if isinstance(actions, gym.spaces.Discrete) else 0
    network, plain, nested = signature_of(net), Spaces(first_action), _nested(observations)
    parts, structure = take_apart(nested)
    # A file cannot describe text and the like, so such a policy takes what its network takes.
    if network is None or any(part.shape is None for part in parts) or not has_text_keys(structure):
        return plain
    given = Signature(tuple(Input(_dtype(part), part.shape or ()) for part in parts), structure)
    categories = tuple(map(_categories, parts))
    if any(abs(first) + count > LARGEST_CATEGORY for part in categories for first, count in part):
        return plain
    candidates = [replace(plain, flattened=given, categories=categories)]
    with suppress(GrowrlError):  # The network's inputs need not be the observation's parts.
        pairs = enumerate(zip(network.inputs, network.leaves(nested), strict=True))
        turned = [at for at, (ours, its) in pairs if ours.shape != getattr(its, "shape", None)]
        candidates.insert(0, replace(plain, channels_last=tuple(turned)))
    for spaces in candidates:
        if spaces.fits(network) and spaces.observation(network).shapes == given.shapes:
            return spaces
    raise GrowrlError(
        f"The network takes inputs of shape {network.shapes}, and the environment's observations "
        f"of shape {given.shapes} fit them neither as they are, nor flattened, nor with channels "
        "first. Give the environment that it plays, with its wrappers."
    )


def _nested(space: gym.Space[Any]) -> Any:
    """A `Tuple` or `Dict` space as a tuple or dict of simple ones."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _nested(part) for key, part in space.items()}
    return tuple(map(_nested, space)) if isinstance(space, gym.spaces.Tuple) else space


def _dtype(space: gym.Space[Any]) -> str:
    name = np.dtype(space.dtype).name
    return name if name in INPUT_DTYPES else "int64"


def _categories(space: gym.Space[Any]) -> Categories:
    if isinstance(space, gym.spaces.Discrete):
        return ((int(space.start), int(space.n)),)
    if isinstance(space, gym.spaces.MultiDiscrete):
        return tuple(zip(space.start.ravel().tolist(), space.nvec.ravel().tolist(), strict=True))
    return ()
