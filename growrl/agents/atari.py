"""Atari games through ale-py: small grey frames in stacks, and a game that goes on by itself."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.envs.registration import EnvSpec
from numpy.typing import NDArray
from PIL import Image

from growrl.agents.names import Preprocessing, environment_id, is_minatar, looks_like_atari
from growrl.errors import missing_extra

_STACK = 4
_MOST_NO_OPS = 30
_NO_OP = 0
_SIDES: dict[Preprocessing, int] = {"80x80": 80, "40x40": 40, "release-1": 80}
_COURT_ROWS, _COURT_COLUMNS = slice(34, 194), slice(15, 145)  # Pong's court, without the score

Game = gym.Env[Any, Any]


def atari_spec(env_id: str) -> EnvSpec | None:
    """The game of ale-py's that `env_id` names, with or without its version and `ale_py:`."""
    env_id = env_id.removeprefix("ale_py:")
    if env_id not in gym.registry and ":" not in env_id and not is_minatar(environment_id(env_id)):
        try:
            import ale_py
        except ImportError:
            if looks_like_atari(env_id):
                raise missing_extra(env_id, "atari") from None
        else:
            ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        versions = [known for known in gym.registry if known.rpartition("-v")[0] == env_id]
        env_id = max(versions, default=env_id)
    spec = gym.registry.get(env_id)
    return spec if spec and str(spec.entry_point).startswith("ale_py") else None


def is_atari(env_id: str) -> bool:
    return atari_spec(env_id) is not None


def default_conditions(env_id: str) -> dict[str, Any]:
    """The settings under which new work plays `env_id`, where they are not the stored defaults."""
    if (spec := atari_spec(env_id)) is None:
        return {}
    # On record, so that the policy plays at the same pace under another id of its game.
    skip = spec.kwargs.get("frameskip")
    return {"preprocessing": "80x80", "frame_skip": skip if isinstance(skip, int) else 1}


def is_preprocessed(env_id: str, preprocessing: Preprocessing | None) -> bool:
    """Whether observations are stacks of frames. Release 1 knew a game only by its exact id."""
    return is_atari(env_id) and (preprocessing != "release-1" or env_id in gym.registry)


def make_atari(make: Callable[..., Game], frame_skip: int, preprocessing: Preprocessing) -> Game:
    """The game that `make(**options)` builds, seen as (4, side, side) bytes, the newest frame last.

    Gymnasium's `AtariPreprocessing` needs OpenCV and cannot crop, so it is not used.
    """
    env: Game
    crop: tuple[slice, ...]
    if preprocessing == "release-1":
        env = _Fire(make(obs_type="grayscale"), after_lost_life=False)
        env, crop = _skipping(env, frame_skip), (_COURT_ROWS, _COURT_COLUMNS)
    else:
        env = make(obs_type="grayscale", **({"frameskip": 1} if frame_skip > 1 else {}))
        # FIRE is held for a whole step, since a sticky action may swallow one frame of it.
        env = _Fire(_skipping(_NoOpStart(env), frame_skip), after_lost_life=True)
        spec = env.unwrapped.spec
        crop = (_COURT_ROWS,) if spec and spec.kwargs.get("game") == "pong" else ()
    side = _SIDES[preprocessing]
    frames = spaces.Box(0, 255, (side, side), np.uint8)
    env = wrappers.TransformObservation(env, partial(_shrink, crop=crop, side=side), frames)
    return wrappers.FrameStackObservation(env, _STACK, padding_type="reset")


def _skipping(env: Game, frame_skip: int) -> Game:
    return wrappers.MaxAndSkipObservation(env, frame_skip) if frame_skip > 1 else env


def _shrink(screen: NDArray[np.uint8], crop: tuple[slice, ...], side: int) -> NDArray[np.uint8]:
    # Averaging keeps a ball that sampling could miss.
    return np.array(Image.fromarray(screen[crop]).resize((side, side), Image.Resampling.BOX))


class _NoOpStart(gym.Wrapper[Any, Any, Any, Any]):
    """Waits a random while at the start, so that games differ even without sticky actions."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        screen, info = self.env.reset(seed=seed, options=options)
        for _ in range(self.np_random.integers(1, _MOST_NO_OPS + 1)):
            screen, *_, info = self.env.step(_NO_OP)
        return screen, info


class _Fire(gym.Wrapper[Any, Any, Any, Any]):
    """Presses FIRE, in a game that has it, at the points where the game may be waiting for it."""

    def __init__(self, env: Game, *, after_lost_life: bool) -> None:
        super().__init__(env)
        meanings = self.get_wrapper_attr("get_action_meanings")()
        self._fire = meanings.index("FIRE") if "FIRE" in meanings else None
        self._after_lost_life = after_lost_life and self._fire is not None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        screen, info = self.env.reset(seed=seed, options=options)
        if self._fire is not None:
            screen, *_, info = self.env.step(self._fire)
        self._lives = info["lives"]
        return screen, info

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        screen, reward, terminal, truncated, info = self.env.step(action)
        if self._after_lost_life and info["lives"] < self._lives and not (terminal or truncated):
            screen, more, terminal, truncated, info = self.env.step(self._fire)
            reward = float(reward) + float(more)
        self._lives = info["lives"]
        return screen, float(reward), terminal, truncated, info
