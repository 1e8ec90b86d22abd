"""The names that people give environments and networks. Imports neither torch nor Gymnasium."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from growrl.errors import GrowrlError, suggest
from growrl.plugins import check_name, name_of

GAMES = {
    "asterix": "Asterix",
    "breakout": "Breakout",
    "freeway": "Freeway",
    "seaquest": "Seaquest",
    "space_invaders": "SpaceInvaders",
}
_MOST_LAYERS = 100

Preprocessing = Literal["80x80", "40x40", "84x84", "none", "release-1"]
"""How Atari screens become observations. Stored work that names none has `release-1`."""


def environment_id(name: str) -> str:
    """The Gymnasium id for `name`. A game's bare name, in any spelling, has all six actions."""
    name = name.strip()
    match = re.fullmatch(r"(?:minatar/)?(.+?)(?:-(v\d+))?", name.lower())
    if match and (not match[2] or name.lower().startswith("minatar/")):
        letters = re.sub(r"[-_ ]", "", match[1])
        for title in GAMES.values():
            if letters == title.lower():
                return f"MinAtar/{title}-{match[2] or 'v0'}"
    return name


def is_minatar(env_id: str) -> bool:
    return env_id.startswith("MinAtar/")


def looks_like_atari(env_id: str) -> bool:
    """Whether `env_id` has the form of ale-py's ids, which can be told without importing it."""
    return bool(re.match(r"ALE/|\w+NoFrameskip-v\d", env_id))


def short_name(name: str) -> str:
    """One spelling for tables and folders, which `environment_id` turns back into the id."""
    games = {f"MinAtar/{title}-v0": game for game, title in GAMES.items()}
    return games.get(environment_id(name), environment_id(name))


@dataclass(frozen=True)
class NetworkName:
    """A parsed network name. `str` gives its clean spelling."""

    kind: Literal["conv", "mlp", "atari", "pixels", "factory"]
    units: tuple[int, ...] = ()
    channels: int = 0
    bottleneck: int | None = None
    convolutions: tuple[int, ...] = ()
    factory: Any = None
    norm: bool = False

    def __str__(self) -> str:
        if self.kind == "factory":
            return name_of(self.factory)
        widths = "x".join(map(str, self.units))
        if self.convolutions:
            return f"{self.kind}:{'-'.join(map(str, self.convolutions))}x{widths}"
        if self.kind == "mlp":
            return f"mlp:{widths}"
        bottleneck = f"-{self.bottleneck}" if self.bottleneck else ""
        return f"conv:{self.channels}{bottleneck}x{widths}{'+norm' * self.norm}"


def parse_network(name: Any) -> NetworkName:
    """Read a built-in network's name, such as `conv:16x128`, or `module:factory`."""
    text = "".join(str(name).lower().split())
    width = r"0*[1-9]\d{0,8}"
    if match := re.fullmatch(rf"conv:({width})(?:-({width}))?x({width})(\+norm)?", text):
        channels, bottleneck = int(match[1]), int(match[2] or 0) or None
        return NetworkName("conv", (int(match[3]),), channels, bottleneck, norm=bool(match[4]))
    if re.fullmatch(rf"mlp:{width}(x{width})*", text):
        if text.count("x") >= _MOST_LAYERS:
            raise GrowrlError(f"an mlp may have at most {_MOST_LAYERS} hidden layers. Give fewer")
        return NetworkName("mlp", tuple(map(int, text[4:].split("x"))))
    if match := re.fullmatch(rf"(atari|pixels):({width})-({width})-({width})x({width})", text):
        *widths, units = map(int, match.groups()[1:])
        family: Any = match[1]
        return NetworkName(family, (units,), convolutions=tuple(widths))
    kinds = ("conv", "mlp", "atari", "pixels")
    kind = text.partition(":")[0]
    if callable(name) or (kind not in kinds and re.search(r":[^\W\d]|:<|[/\\]", text)):
        return NetworkName("factory", factory=check_name("network", name))
    hint = "" if kind in kinds else f" {suggest(kind, kinds)}"
    raise GrowrlError(
        f"{name!r} is not a network.{hint} Write it as in conv:16x128, conv:16x128+norm, "
        "conv:10-2x16, mlp:100, atari:32-64-64x384, pixels:16-32-32x128 or "
        "package.module:factory, with widths of at least 1."
    )
