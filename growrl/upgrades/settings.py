"""The defaults of each release, and its settings files in today's form.

A study, and each settings file that growrl writes, records under the key `defaults` the edition of
the defaults that it began with, and is completed by those ever after. To change a default, give
the new recipe or plan a name of its own, keep the old one, and choose between them in `Defaults`.
Never change what a name stands for, or a default in a settings class: studies hash both.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from growrl.errors import SettingError
from growrl.options import LARGEST, clean_key

EDITION = 3
"""Today's edition of the defaults. Version 0.1.0 had the first, and 0.2.0 the second."""


@dataclass(frozen=True)
class Defaults:
    """What completes the settings that a user leaves out. The values here are today's."""

    minatar_recipe: str = "large-batch"
    atari_recipe: str = "atari-small"
    other_recipe: str = "mlp"
    finds_size: bool = True
    """`grow` and `grow-prune` start small and grow in every way. Otherwise they start with the
    recipe's network, and only try dendrites."""
    judges_by_twin: bool = True
    """Whether `grow` does, where a twin can be trained."""
    student: Literal["thinned", "masked"] = "thinned"
    """How `grow-prune` cuts its student."""
    as_written: bool = True
    """Each setting works or is refused. Otherwise one without effect is accepted, DQN ignores
    `max_grad_norm`, and a fixed schedule that does not fit is squeezed."""


_SECOND = Defaults(minatar_recipe="fast", atari_recipe="atari", finds_size=False, as_written=False)
_EDITIONS = {
    1: replace(_SECOND, judges_by_twin=False, student="masked"),
    2: _SECOND,
    EDITION: Defaults(),
}


def defaults_of(given: Mapping[str, Any]) -> Defaults:
    """The defaults that the settings `given` ask for."""
    edition = given.get("defaults", EDITION)
    if type(edition) is not int or edition not in _EDITIONS:
        cause = f"this growrl knows the editions 1 to {EDITION}, and not {edition!r:.40}."
        raise SettingError("defaults", cause, "Upgrade growrl, or remove it.")
    return _EDITIONS[edition]


def upgrade_file(values: Mapping[str, Any]) -> dict[str, Any]:
    """The content of a settings file, with the edition and preprocessing that it was meant for."""
    values = dict(values)
    if values.pop("release_1_strategies", False):
        values["defaults"] = 1
    if "format" in values and "env" in values:  # growrl wrote it
        values.setdefault("defaults", 2)
        values.setdefault("preprocessing", "release-1")
        return values if values["defaults"] == EDITION else dict(capped(values))
    return values


def capped(stored: Any) -> Any:
    """Stored settings from before there was a limit, where a vast number stood for "never"."""
    if isinstance(stored, Mapping):
        return {key: capped(value) for key, value in stored.items()}
    if isinstance(stored, list):
        return [capped(item) for item in stored]
    return min(stored, LARGEST) if isinstance(stored, int | float) else stored


def earlier_atari(
    given: Mapping[str, Any], named_as_atari: bool, find_game: Callable[[], Any]
) -> dict[str, Any] | None:
    """The default recipe and conditions that an earlier release gave an Atari game.

    They are empty if it saw no game in the environment, and None if `given` asks for today's.
    `find_game` gives the game's Gymnasium spec, or None.
    """
    recipe = {"recipe": _SECOND.atari_recipe}
    if clean_key(given.get("preprocessing")) == "release_1":
        return recipe if named_as_atari else {}
    if given.get("defaults", EDITION) > 2:
        return None
    if (game := find_game()) is None:
        return {}
    skip = game.kwargs.get("frameskip")
    return recipe | {"preprocessing": "80x80", "frame_skip": skip if isinstance(skip, int) else 1}
