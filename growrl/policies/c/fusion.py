"""Drops the steps that nothing needs, and merges elementwise ones into the loops that read them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from growrl.policies.c.steps import Buffer, Map, Places, Product, Stage, Step

AnyStep = TypeVar("AnyStep", bound=Step)

# Longer formulas could nest deeper than the 63 levels that every C compiler accepts.
_LONGEST_FORMULA = 160


def needed(steps: Sequence[AnyStep], read: set[Buffer]) -> list[AnyStep]:
    """The steps that lead to an output or to a buffer in `read`. Adds to `read` what they read."""
    kept = []
    for step in reversed(steps):
        if step.target.buffer in read or step.target.buffer.role == "output":
            kept.append(step)
            read.update(source.buffer for source in step.sources)
    return kept[::-1]


def fuse(stages: Sequence[Stage]) -> list[Stage]:
    """The same computation in fewer loops. Nothing is computed twice."""
    steps = [s for stage in stages for s in (stage.body if isinstance(stage, Places) else [stage])]
    writers = Counter(step.target.buffer for step in steps)
    reads: Counter[Buffer] = Counter()
    for buffer, cells in (source for step in steps for source in step.sources):
        reads[buffer] += cells.size
    read_once = {b for b, count in writers.items() if count == 1 and reads[b] <= b.size}

    def merged(step: Map | Product, producers: dict[Buffer, Map]) -> Map | Product:
        if isinstance(step, Product):
            return step
        for field, (buffer, _) in reversed(list(enumerate(step.sources))):
            inlined = _inlined(step, field, producers[buffer]) if buffer in producers else step
            step = inlined if len(inlined.formula) <= _LONGEST_FORMULA else step
        if step.target.buffer in read_once and not step.reduction:
            producers[step.target.buffer] = step
        return step

    outer: dict[Buffer, Map] = {}
    fused: list[Stage] = []
    for stage in stages:
        if isinstance(stage, Places):
            inner: dict[Buffer, Map] = {}
            fused.append(replace(stage, body=[merged(step, inner) for step in stage.body]))
        else:
            fused.append(merged(stage, outer))
    read: set[Buffer] = set()
    kept: list[Stage] = []
    for stage in reversed(fused):
        if isinstance(stage, Places):
            kept.append(replace(stage, body=needed(stage.body, read)))
        else:
            kept += needed([stage], read)
    return kept[::-1]


def _inlined(step: Map, field: int, producer: Map) -> Map:
    """`step` with the producer's formula in place of one source."""
    cells, extra = step.sources[field].cells, len(producer.sources)
    inner = producer.formula.format(*(f"{{{field + n}}}" for n in range(extra)))
    fields = [f"{{{n}}}" for n in range(len(step.sources) + extra - 1)]
    fields[field : field + extra] = [inner]
    sources = list(step.sources)
    sources[field : field + 1] = [view.at(view.cells[cells, 0]) for view in producer.sources]
    return replace(step, sources=sources, formula=step.formula.format(*fields))
