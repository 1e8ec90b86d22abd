"""Fixed sums of a row's units: selecting, repeating and reordering them, or taking their mean."""

from growrl.kernels.compiler import kernel
from growrl.kernels.layout import Layer
from growrl.kernels.structs import Floats, Indices
from growrl.kernels.vectors import LANES, clear, first_lanes, load, shift, store, where


class Mix(Layer):
    """Each run adds `factor` times some adjacent units of the source to as many of the output."""

    runs: int
    sources: Indices
    outputs: Indices
    lengths: Indices
    factor: float


@kernel
def _add(layer: Mix, values: Floats, step: int, sums: Floats, stride: int, length: int) -> None:
    """One run, for every row. Rows come innermost, so that no sum waits for the one before it."""
    factor, rows = layer.factor, layer.output.count[0]
    for column in range(0, length, LANES):
        real = first_lanes(length - column)
        for row in range(rows):
            terms, at = load(values, row * step + column), row * stride + column
            store(sums, at, load(sums, at) + where(real, terms * factor, 0.0))


def forward(layer: Mix, parameters: Floats) -> None:
    source, output = layer.source, layer.output
    for row in range(output.count[0]):
        clear(shift(output.values, row * output.stride), output.units)
    for run in range(layer.runs):
        values = shift(source.values, layer.sources[run])
        sums = shift(output.values, layer.outputs[run])
        _add(layer, values, source.stride, sums, output.stride, layer.lengths[run])


def backward(layer: Mix, parameters: Floats) -> None:
    source, output = layer.source, layer.output
    for run in range(layer.runs):
        errors = shift(output.errors, layer.outputs[run])
        sums = shift(source.errors, layer.sources[run])
        _add(layer, errors, output.stride, sums, source.stride, layer.lengths[run])
