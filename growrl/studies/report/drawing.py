"""What the report's figures share: colours, panels, axes and saving."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, NullFormatter

from growrl.studies.intervals import pareto_front

# Okabe and Ito's colours, which stay apart under colour blindness.
INK, BLUE, RED, GREEN, GREY = "#222222", "#0072b2", "#d55e00", "#009e73", "#8a8a8a"
_COLOURS = (INK, BLUE, RED, GREEN, "#cc79a7", "#e69f00", "#56b4e9")
_MARKERS = "osD^vPX<>"
_DASHES = ("-", "--", ":", "-.")
_WIDTH = 11
_APART = 0.015  # of a size axis


@contextmanager
def styled() -> Iterator[None]:
    """Draw in here. Users' names are text: a dollar sign starts no formula."""
    settings: Any = {
        "text.parse_math": False,
        "text.usetex": False,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "axes.axisbelow": True,
        "axes.titlelocation": "left",
        "grid.alpha": 0.25,
        "legend.frameon": False,
    }
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables still show the name
        yield


def look(place: int) -> dict[str, Any]:
    """The colour and marker of the arm at `place`."""
    return {"color": _COLOURS[place % len(_COLOURS)], "marker": _MARKERS[place % len(_MARKERS)]}


def dashes(place: int) -> str:
    return _DASHES[place // len(_COLOURS) % len(_DASHES)]


def short(name: str) -> str:
    return textwrap.fill(name, 40, max_lines=2, placeholder="...")


def new_figure(height: float) -> Figure:
    return Figure(figsize=(_WIDTH, height), dpi=120, layout="constrained")


def panels(count: int, legend_entries: int, height: float = 3.4) -> tuple[Figure, list[Any]]:
    """A figure with room for its legend, and a grid cell for each of `count` panels."""
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    figure = new_figure(rows * (height + (count < 3)) + 0.25 * math.ceil(legend_entries / 3))
    grid = figure.add_gridspec(rows, columns)
    return figure, [grid[place] for place in range(count)]


def add_legend(figure: Figure, handles: Sequence[Artist], labels: Sequence[str]) -> None:
    figure.legend(handles, list(map(short, labels)), loc="outside lower center", ncols=3)


def size_axis(axes: Axes, *, share: bool = False) -> None:
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    low, high = low / 1.3, high * 1.3
    axes.set_xlim(low, high)
    steps = (1,) if high / low > 300 else (1, 3) if high / low > 20 else (1, 2, 5)
    axes.xaxis.set_major_locator(LogLocator(subs=steps if high / low > 4 else (1, 1.5, 2, 3, 5, 7)))
    percent = FuncFormatter(lambda value, _: f"{100 * value:g}%")
    axes.xaxis.set_major_formatter(percent if share else EngFormatter(sep=""))
    axes.xaxis.set_minor_formatter(NullFormatter())


def set_apart(sizes: Sequence[float]) -> list[float]:
    """`sizes`, moved just enough to show each one. An arm and its controls are of one size."""
    step = (2 * max(sizes) / min(sizes)) ** _APART
    groups: list[list[int]] = []
    for place in sorted(range(len(sizes)), key=sizes.__getitem__):
        if not groups or sizes[place] > sizes[groups[-1][0]] * step:
            groups.append([])
        groups[-1].append(place)
    moved = list(sizes)
    for group in groups:
        for rank, place in enumerate(sorted(group)):
            moved[place] = sizes[group[len(group) // 2]] * step ** (rank - (len(group) - 1) / 2)
    return moved


def draw_front(axes: Axes, points: Sequence[tuple[float, float]]) -> Artist:
    sizes, scores = zip(*(points[place] for place in pareto_front(points)), strict=True)
    end = max(size for size, _ in points)
    line = axes.step([*sizes, end], [*scores, scores[-1]], where="post", color=GREY, zorder=1)
    return line[0]


def png(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", metadata={"Software": None})
    return image.getvalue()
