"""Atari games through ale-py: small grey frames in stacks, and a game that goes on by itself.

The preprocessing called `release-1`, which stored work may name, crops every game to Pong's court,
has no no-ops, fires only at the start, and skips frames on top of the id's own.
"""

from collections.abc import Callable, Mapping
from contextlib import closing
from functools import cache, partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.envs.registration import EnvSpec
from numpy.typing import NDArray
from PIL import Image

from growrl.agents.names import Preprocessing, environment_id, is_minatar, looks_like_atari
from growrl.errors import SettingError, missing_extra

_STACK = 4
_MOST_NO_OPS = 30
_ALE_SKIP = 4  # the emulator frames to an action where an id does not say
_SIDES = {"80x80": 80, "40x40": 40, "84x84": 84, "release-1": 80}
_COURT_ROWS, _COURT_COLUMNS = slice(34, 194), slice(15, 145)  # Pong's court, without the score
_LUMINANCE = np.array([0.299, 0.587, 0.114], np.float32)  # of red, green and blue

CLASSIC_FRAMES: dict[str, Any] = {"preprocessing": "84x84", "frame_skip": 4}
"""The conditions under which other libraries train on a game."""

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


def has_screens(env_id: str) -> bool:
    """Whether `env_id` is a game whose observations are the emulator's screens, untouched.

    An id that was registered with the console's memory as its observations, with a joystick of
    real numbers, or with wrappers that change what is seen, has none to preprocess.
    """
    spec = atari_spec(env_id)
    if spec is None or spec.kwargs.get("obs_type") == "ram" or spec.kwargs.get("continuous"):
        return False
    if not spec.additional_wrappers:
        return True
    with closing(gym.make(spec, disable_env_checker=True)) as env:
        return _shows_screens(env)


def default_conditions(env_id: str, recipe: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The preprocessing and frame skip with which new work plays `env_id`, if it is a game.

    They are those of the `recipe`, except for what the id was registered with.
    """
    if (spec := atari_spec(env_id)) is None:
        return {}
    if not has_screens(env_id):
        return {"preprocessing": "none", "frame_skip": 1}
    recipe, own = recipe or {}, spec.kwargs.get("frameskip")
    skip = own if isinstance(own, int) and own > 1 else recipe.get("frame_skip", 1)
    return {
        "preprocessing": recipe.get("preprocessing", "80x80"),
        # A wrapper may skip frames itself, and a skip of 1 leaves the id's pace alone.
        "frame_skip": 1 if spec.additional_wrappers else skip,
    }


def own_pace(env_id: str) -> dict[str, Any]:
    """The arguments with which another id of the game holds an action for as long as `env_id`."""
    spec = atari_spec(env_id)
    return {"frameskip": spec.kwargs.get("frameskip", _ALE_SKIP)} if spec else {}


def is_preprocessed(env_id: str, preprocessing: Preprocessing | None) -> bool:
    """Whether observations are stacks of frames. With no `preprocessing`, the id decides."""
    if preprocessing is None:
        return has_screens(env_id)
    if preprocessing == "release-1":  # which knew a game only by its exact id
        return is_atari(env_id) and env_id in gym.registry
    return preprocessing != "none" and is_atari(env_id)


def make_atari(make: Callable[..., Game], frame_skip: int, preprocessing: Preprocessing) -> Game:
    """The game that `make(**options)` builds, seen as (4, side, side) bytes, the newest frame last.

    "84x84" gives the frames of Stable-Baselines3's `AtariWrapper` and `VecFrameStack`. Those and
    Gymnasium's `AtariPreprocessing` need OpenCV and cannot crop, so they are not used.
    """
    env: Game
    crop: tuple[slice, ...]
    is_sb3 = preprocessing == "84x84"
    if preprocessing == "release-1":
        env = _Fire(make(obs_type="grayscale"), after_lost_life=False)
        env, crop = _skipping(env, frame_skip), (_COURT_ROWS, _COURT_COLUMNS)
    else:
        colours = "rgb" if is_sb3 else "grayscale"
        env = make(obs_type=colours, **({"frameskip": 1} if frame_skip > 1 else {}))
        if not _shows_screens(env):
            env.close()
            raise SettingError(
                "preprocessing",
                "this id has wrappers that change the screens, so they cannot be preprocessed.",
                "Leave it out to play the game as it was registered.",
            )
        # FIRE is held for a whole step, since a sticky action may swallow one frame of it.
        env = _Fire(_skipping(_NoOpStart(env), frame_skip), after_lost_life=True, moves_on=is_sb3)
        spec = env.unwrapped.spec
        crop = (_COURT_ROWS,) if spec and spec.kwargs.get("game") == "pong" else ()
    side = _SIDES[preprocessing]
    frames = spaces.Box(0, 255, (side, side), np.uint8)
    shrink = _warp if is_sb3 else partial(_shrink, crop=crop)
    env = wrappers.TransformObservation(env, partial(shrink, side=side), frames)
    return wrappers.FrameStackObservation(env, _STACK, padding_type="zero" if is_sb3 else "reset")


def _shows_screens(env: Game) -> bool:
    if not isinstance(env, gym.Wrapper):
        return True
    changed = env.observation_space != env.env.observation_space
    return not (changed or isinstance(env, gym.ObservationWrapper)) and _shows_screens(env.env)


def _skipping(env: Game, frame_skip: int) -> Game:
    return wrappers.MaxAndSkipObservation(env, frame_skip) if frame_skip > 1 else env


def _shrink(screen: NDArray[np.uint8], crop: tuple[slice, ...], side: int) -> NDArray[np.uint8]:
    # Averaging keeps a ball that sampling could miss.
    return np.array(Image.fromarray(screen[crop]).resize((side, side), Image.Resampling.BOX))


def _warp(screen: NDArray[np.uint8], side: int) -> NDArray[np.uint8]:
    """What OpenCV's conversion to grey and its area interpolation give, to within rounding."""
    rows, columns = (_coverage(size, side) for size in screen.shape[:2])
    return np.asarray(np.rint(rows @ np.rint(screen @ _LUMINANCE) @ columns.T), np.uint8)


@cache
def _coverage(size: int, side: int) -> NDArray[np.float32]:
    """The share that each of `size` pixels has in each of `side` larger ones."""
    edges = np.linspace(0, size, side + 1)[:, None] - np.arange(size)
    return np.asarray(np.diff(edges.clip(0, 1), axis=0) * side / size, np.float32)


class _NoOpStart(gym.Wrapper[Any, Any, Any, Any]):
    """Waits a random while at the start, so that games differ even without sticky actions."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        screen, info = self.env.reset(seed=seed, options=options)
        meanings = self.get_wrapper_attr("get_action_meanings")()
        for _ in range(self.np_random.integers(1, _MOST_NO_OPS + 1)):
            if "NOOP" in meanings:
                screen, *_, info = self.env.step(meanings.index("NOOP"))
            else:  # A few games do not offer the agent that action, but the emulator takes it.
                self.get_wrapper_attr("ale").act(0)
        return screen, info


class _Fire(gym.Wrapper[Any, Any, Any, Any]):
    """Presses FIRE, in a game that has it, at the points where the game may be waiting for it.

    With `moves_on`, the next action follows FIRE at the start, as in Stable-Baselines3.
    """

    def __init__(self, env: Game, *, after_lost_life: bool, moves_on: bool = False) -> None:
        super().__init__(env)
        self._moves_on = moves_on
        meanings = self.get_wrapper_attr("get_action_meanings")()
        self._fire = meanings.index("FIRE") if "FIRE" in meanings else None
        self._after_lost_life = after_lost_life and self._fire is not None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        screen, info = self.env.reset(seed=seed, options=options)
        if self._fire is not None:
            for action in range(self._fire, self._fire + 1 + self._moves_on):
                screen, *_, info = self.env.step(action)
        self._lives = info["lives"]
        return screen, info

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        screen, reward, terminal, truncated, info = self.env.step(action)
        if self._after_lost_life and info["lives"] < self._lives and not (terminal or truncated):
            screen, more, terminal, truncated, info = self.env.step(self._fire)
            reward = float(reward) + float(more)
        self._lives = info["lives"]
        return screen, float(reward), terminal, truncated, info
