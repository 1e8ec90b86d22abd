"""Atari games through ale-py: cropped grey frames in stacks, and a game that starts by itself."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers
from numpy.typing import NDArray
from PIL import Image

from growrl.agents.names import looks_like_atari
from growrl.errors import missing_extra

STACK = 4
_SIDE = 80
_ROWS, _COLUMNS = slice(34, 194), slice(15, 145)  # Pong's court, without the score


def register_atari(env_id: str) -> None:
    """Make ale-py's ids known to Gymnasium. Its absence matters only if `env_id` is one."""
    try:
        import ale_py
    except ImportError:
        if looks_like_atari(env_id):
            raise missing_extra(env_id, "atari") from None
    else:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def is_atari(env_id: str) -> bool:
    return env_id in gym.registry and str(gym.spec(env_id).entry_point).startswith("ale_py")


def preprocessed(env: gym.Env[Any, Any], frame_skip: int) -> gym.Env[NDArray[Any], int]:
    """Turn the emulator's grey screens into (4, 80, 80) bytes, the newest frame last."""
    env = _FireOnReset(env)
    if frame_skip > 1:
        env = wrappers.MaxAndSkipObservation(env, frame_skip)
    env = wrappers.TransformObservation(env, _shrink, spaces.Box(0, 255, (_SIDE, _SIDE), np.uint8))
    return wrappers.FrameStackObservation(env, STACK, padding_type="reset")


def _shrink(screen: NDArray[np.uint8]) -> NDArray[np.uint8]:
    # Gymnasium's own resizing needs OpenCV. Averaging keeps a ball that sampling could miss.
    picture = Image.fromarray(screen[_ROWS, _COLUMNS])
    return np.array(picture.resize((_SIDE, _SIDE), Image.Resampling.BOX))


class _FireOnReset(gym.Wrapper[Any, Any, Any, Any]):
    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        screen, info = self.env.reset(seed=seed, options=options)
        meanings = self.get_wrapper_attr("get_action_meanings")()
        if "FIRE" in meanings:
            screen, *_, info = self.env.step(meanings.index("FIRE"))
        return screen, info
