"""Finding the distinct 3x3 patches of boolean frames, which are (height, width, planes).

A MinAtar batch has thousands of patches but only a few hundred distinct ones. The convolution, and
whatever else treats all positions alike, is computed once for each of those.
"""

from growrl.kernels.compiler import inlined
from growrl.kernels.layout import Layer
from growrl.kernels.structs import Floats, Indices
from growrl.kernels.vectors import (
    BLOCK,
    WORD,
    clear,
    cut_lines,
    load_half_word,
    lowest,
    nonzero_among,
    shift,
    shift_right,
)

KERNEL = 3  # the side of a patch
MAX_PLANES = 32 // KERNEL  # a line of a patch is 32 bits at most
_SCATTER = 0x9E3779B97F4A7C15 - 2**64  # odd multipliers that spread keys over the table
_SCATTER_HIGH = 0x2545F4914F6CDD1D


class Patches(Layer):
    """The output's bits are the patches, the empty one first. Positions run down each column."""

    height: int
    width: int
    planes: int
    positions: int
    capacity: int  # samples, in whole blocks
    rows: Indices  # (positions, capacity): each sample's row of the output
    table: Indices  # the row of the patch that hashes here, or 0; at most half is filled
    span: int  # 32-bit words in a frame, and one more
    words: Indices  # scratch: (blocks, span, BLOCK)
    lines: Indices  # scratch: (blocks, height, BLOCK)


@inlined
def _transpose(layer: Patches, samples: int) -> None:
    """Put the same 32 bits of a block's frames side by side."""
    words, span = layer.words, layer.span
    for sample in range(samples):
        frame = shift(layer.source.bits, sample * layer.source.words)
        first = (sample & -BLOCK) * span + (sample & BLOCK - 1)
        for word in range(span):
            words[first + word * BLOCK] = load_half_word(frame, word)


def forward(layer: Patches, parameters: Floats) -> None:
    height, samples, line = layer.height, layer.source.count[0], KERNEL * layer.planes
    size = 2
    while size < 2 * samples * layer.positions:
        size *= 2
    clear(layer.table, size)
    layer.output.count[0], position = 1, 0
    _transpose(layer, samples)
    for x in range(layer.width - KERNEL + 1):
        for block in range(0, samples, BLOCK):
            words = shift(layer.words, block * layer.span)
            for y in range(height):
                cell = (y * layer.width + x) * layer.planes
                cut_lines(shift(layer.lines, block * height + y * BLOCK), words, cell, line)
        for y in range(height - KERNEL + 1):
            for block in range(0, samples, BLOCK):
                top = shift(layer.lines, block * height + y * BLOCK)
                rows = shift(layer.rows, position * layer.capacity + block)
                _look_up(layer, top, rows, min(samples - block, BLOCK), size)
            position += 1


@inlined
def _look_up(layer: Patches, top: Indices, rows: Indices, samples: int, size: int) -> None:
    """Find or add the row of each patch of one block, whose three lines begin at `top`."""
    table, found, count = layer.table, layer.output.bits, layer.output.count[0]
    middle, bottom, line = shift(top, BLOCK), shift(top, 2 * BLOCK), KERNEL * layer.planes
    left = nonzero_among(top, middle, bottom) & (1 << samples) - 1
    unused = WORD - lowest(size)
    clear(rows, BLOCK)
    while left:
        one = lowest(left)
        left &= left - 1
        low = top[one] | middle[one] << line | bottom[one] << 2 * line
        high = bottom[one] >> WORD - 2 * line
        place = shift_right(low * _SCATTER + high * _SCATTER_HIGH, unused)
        row = table[place]
        while (found[2 * row] ^ low) | (found[2 * row + 1] ^ high):
            if row:
                place = place + 1 & size - 1
                row = table[place]
            else:
                row = table[place] = count
                found[2 * row], found[2 * row + 1] = low, high
                count += 1
        rows[one] = row
    layer.output.count[0] = count
