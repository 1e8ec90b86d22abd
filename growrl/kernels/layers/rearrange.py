"""Moving the bits of boolean observations, to pad them or to put their planes last."""

from growrl.kernels.layout import Layer
from growrl.kernels.structs import Floats, Indices
from growrl.kernels.vectors import WORD, lowest, shift


class Rearrange(Layer):
    places: Indices  # where each bit of the source goes


def forward(layer: Rearrange, parameters: Floats) -> None:
    source, output = layer.source, layer.output
    for row in range(source.count[0]):
        moved = shift(output.bits, row * output.words)
        for word in range(output.words):
            moved[word] = 0
        for word in range(source.words):
            bits = source.bits[row * source.words + word]
            while bits:
                place = layer.places[word * WORD + lowest(bits)]
                bits &= bits - 1
                moved[place >> 6] |= 1 << (place & 63)
