"""curves.png: return and parameter count over frames, with phases shaded and rollbacks marked."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, StrMethodFormatter

from growrl.files import write_atomically
from growrl.runs.folder import RunFolder
from growrl.runs.history import binned_means, read_columns, read_events

_BLUE, _GREY, _GREEN, _RED, _INK = "#0072b2", "#8a8a8a", "#009e73", "#d55e00", "#222222"


def plot_curves(folder: RunFolder, summary: Mapping[str, Any]) -> None:
    """Draw the run's logs, and the test result of `summary`, into its curves.png."""
    frames, events = summary["frames"], read_events(folder)
    figure = Figure(figsize=(9, 6), dpi=130, layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    _draw_returns(top, folder, summary)
    _draw_size(bottom, events, summary)
    for axes in (top, bottom):
        _draw_phases(axes, events, frames)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)
    bottom.set(xlabel="frames", xlim=(0, frames * 1.02))
    bottom.xaxis.set_major_formatter(EngFormatter(sep=""))
    title = "{env}, {network}, {recipe} recipe, {strategy}, seed {seed}".format(**summary)
    top.set_title(title, loc="left", parse_math=False)
    handles, labels = top.get_legend_handles_labels()
    entries = dict(zip(labels, handles, strict=True))
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=3, frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format="png")
    write_atomically(folder.curves, image.getvalue())


def _draw_returns(axes: Axes, folder: RunFolder, summary: Mapping[str, Any]) -> None:
    ended, returns = read_columns(folder.episodes, "frame", "return")
    training = binned_means(ended, returns, summary["frames"], bins=100)
    axes.plot(*training, color=_GREY, linewidth=1, label="training, with exploration")
    columns = ("frame", "return_mean", "return_sem", "episodes")
    frame, mean, sem, episodes = read_columns(folder.validations, *columns)
    label = "validation, ± standard error" if episodes.any() else "smoothed training score"
    if len(frame):
        axes.plot(frame, mean, color=_BLUE, marker=".", markersize=4, label=label)
        axes.fill_between(frame, mean - sem, mean + sem, color=_BLUE, alpha=0.2, linewidth=0)
    test = summary["test_return_mean"]
    axes.errorbar(
        summary["frames"],
        test,
        summary["test_return_sem"],
        fmt="D",
        color=_INK,
        label=f"exported policy: test return {test:.1f}",
    )
    axes.set_ylabel("return")


def _draw_size(axes: Axes, events: Sequence[Mapping[str, Any]], summary: Mapping[str, Any]) -> None:
    frames = [0, *(event["frame"] for event in events[1:]), summary["frames"]]
    sizes = [event["parameters"] for event in events] or [summary["start_parameters"]]
    axes.step(frames, [*sizes, sizes[-1]], where="post", color=_BLUE)
    exported = (summary["frames"], summary["parameters"])
    axes.plot(*exported, "D", color=_INK)
    axes.annotate(f"{exported[1]:,}", exported, (-4, 8), textcoords="offset points", ha="right")
    axes.set(ylabel="parameters", ylim=(0, np.max(sizes) * 1.15))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


def _draw_phases(axes: Axes, events: Sequence[Mapping[str, Any]], frames: int) -> None:
    ends = [*(event["frame"] for event in events[1:]), frames]
    for event, end in zip(events, ends, strict=False):
        start = event["frame"]
        if event["phase"] == "growth" and end > start:
            axes.axvspan(start, end, color=_GREEN, alpha=0.15, linewidth=0, label="growth phase")
        if event["kind"] == "rollback":
            axes.axvline(
                start, color=_RED, linestyle="--", linewidth=1.2, label="rollback", zorder=3
            )
        elif event["kind"] == "restructure":
            axes.axvline(start, color=_GREY, linestyle=":", linewidth=1, label="restructuring")
