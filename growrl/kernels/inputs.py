"""From observations to the rows of the first layer.

A MinAtar batch has thousands of 3x3 patches but only a few hundred distinct ones. The convolution,
its dendrites and the bottleneck are computed once for each of those.
"""

import numpy as np
from numpy.typing import NDArray

from growrl.kernels.compiler import inlined, kernel
from growrl.kernels.layout import KERNEL, QUAD, Network, Patches, Rows
from growrl.kernels.vectors import (
    BLOCK,
    LANES,
    WORD,
    absolute,
    cut_lines,
    equal_to,
    fill,
    load,
    load_half_word,
    lowest,
    positive,
    shift,
    shift_right,
    store_bits,
)

_SCATTER = 0x9E3779B97F4A7C15 - 2**64  # odd multipliers that spread keys over the table
_SCATTER_HIGH = 0x2545F4914F6CDD1D


@inlined
def _transpose(patches: Patches, samples: int) -> None:
    """Put the same 32 bits of a block's frames side by side."""
    words, span = patches.words, patches.span
    for sample in range(samples):
        frame = shift(patches.frames, sample * patches.frame_bytes)
        first = (sample & -BLOCK) * span + (sample & BLOCK - 1)
        for word in range(span):
            words[first + word * BLOCK] = load_half_word(frame, 4 * word)


@inlined
def _find_patches(patches: Patches, rows: Rows, samples: int) -> None:
    """Fill `rows` with the distinct patches, and group the samples by patch at each position.

    Comparing a block of samples at once finds all that share a patch, so that the hash table is
    asked once for all of them. Positions run down each column in turn.
    """
    layer, table, seen, places = patches.grouped, patches.table, patches.seen, patches.places
    found, capacity, height = rows.bits, layer.capacity, patches.height
    picks, runs, run_groups = layer.picks, layer.runs, layer.run_groups
    line, unused = KERNEL * patches.planes, WORD - patches.table_bits
    count = position = earlier = 0
    _transpose(patches, samples)
    for x in range(patches.width - KERNEL + 1):
        for block in range(0, samples, BLOCK):
            words = shift(patches.words, block * patches.span)
            for y in range(height):
                cell = (y * patches.width + x) * patches.planes
                cut_lines(shift(patches.lines, block * height + y * BLOCK), words, cell, line)
        for y in range(height - KERNEL + 1):
            first = fresh = run = position * capacity
            earlier = earlier if position & QUAD - 1 else 0
            for block in range(0, samples, BLOCK):
                top = shift(patches.lines, block * height + y * BLOCK)
                middle, bottom = shift(top, BLOCK), shift(top, 2 * BLOCK)
                members = shift(layer.members, first + block)
                left = (1 << min(samples - block, BLOCK)) - 1
                while left:
                    one = lowest(left)
                    alike = equal_to(top, one) & equal_to(middle, one)
                    alike &= equal_to(bottom, one) & left
                    left ^= alike
                    low = top[one] | middle[one] << line | bottom[one] << 2 * line
                    high = bottom[one] >> WORD - 2 * line
                    place = shift_right(low * _SCATTER + high * _SCATTER_HIGH, unused)
                    row = table[place] - 1
                    while row >= 0 and (found[2 * row] ^ low) | (found[2 * row + 1] ^ high):
                        place = (place + 1) & shift_right(-1, unused)
                        row = table[place] - 1
                    if row < 0:
                        row = count
                        count += 1
                        table[place], places[row], seen[row] = count, place, -1
                        found[2 * row], found[2 * row + 1] = low, high
                    # No branch here: whether a later block's group is new is hard to predict.
                    new = seen[row] < first
                    group = fresh if new else seen[row]
                    picks[fresh], seen[row] = row, group
                    fresh += new
                    fill(members, alike, (earlier + group - first) * layer.width)
                    runs[run], run_groups[run] = block << BLOCK | alike, group - first
                    run += 1
            layer.groups[position], layer.run_counts[position] = fresh - first, run - first
            earlier += fresh - first
            position += 1
    for row in range(count):
        table[places[row]] = 0
    rows.count[0] = count


@inlined
def read_inputs(net: Network, samples: int) -> None:
    """Make the first `samples` of `net.inputs` the batch that the next passes work on."""
    rows = net.layers[0].source
    net.samples[0] = samples
    if net.convolutional:
        _find_patches(net.patches, rows, samples)
    elif not net.boolean:
        for sample in range(samples):
            for cell in range(0, net.cells, LANES):
                nonzero = positive(absolute(load(rows.values, sample * rows.stride + cell)))
                store_bits(shift(rows.bits, sample * rows.words), cell, nonzero)


@kernel
def gather_inputs(net: Network, frames: NDArray[np.uint8], slots: NDArray[np.int64]) -> None:
    """Copy rows `slots` of `frames` to `net.inputs`."""
    for sample, slot in enumerate(slots):
        octets = shift(net.inputs, sample * net.input_bytes)
        if net.octets:
            rows = net.layers[0].source
            for cell in range(net.cells):
                rows.values[sample * rows.stride + cell] = frames[slot, cell]
        else:
            for octet in range(frames.shape[1]):
                octets[octet] = frames[slot, octet]
