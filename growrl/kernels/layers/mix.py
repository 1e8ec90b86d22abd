"""Fixed sums of a row's units: selecting, repeating and reordering them, or taking their mean."""

from growrl.kernels.layout import Layer
from growrl.kernels.structs import Floats, Indices
from growrl.kernels.vectors import clear, shift


class Mix(Layer):
    """Each term adds `factor` times a unit of the source to a unit of the output."""

    terms: int
    sources: Indices
    outputs: Indices
    factor: float


def forward(layer: Mix, parameters: Floats) -> None:
    source, output, sources, outputs = layer.source, layer.output, layer.sources, layer.outputs
    for row in range(output.count[0]):
        values = shift(source.values, row * source.stride)
        sums = shift(output.values, row * output.stride)
        clear(sums, output.units)
        for term in range(layer.terms):
            sums[outputs[term]] += layer.factor * values[sources[term]]


def backward(layer: Mix, parameters: Floats) -> None:
    source, output, sources, outputs = layer.source, layer.output, layer.sources, layer.outputs
    for row in range(output.count[0]):
        errors = shift(output.errors, row * output.stride)
        sums = shift(source.errors, row * source.stride)
        for term in range(layer.terms):
            sums[sources[term]] += layer.factor * errors[outputs[term]]
