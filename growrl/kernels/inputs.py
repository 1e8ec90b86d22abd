"""From observations to the rows of the first layer.

A MinAtar batch has thousands of 3x3 patches but only a few hundred distinct ones. The convolution,
its dendrites and the bottleneck are computed once for each of those.
"""

from growrl.kernels.compiler import inlined, kernel
from growrl.kernels.layout import KERNEL, Network, Patches, Rows
from growrl.kernels.structs import Bytes, Ints
from growrl.kernels.vectors import (
    LANES,
    WORD,
    absolute,
    copy,
    load,
    load_word,
    positive,
    shift,
    shift_right,
    store_bits,
)

_SCATTER = 0x9E3779B97F4A7C15 - 2**64  # odd multipliers that spread keys over the table
_SCATTER_HIGH = 0x2545F4914F6CDD1D


@inlined
def _find_patches(patches: Patches, rows: Rows, samples: int) -> None:
    """Fill `rows` with the distinct patches, and group the samples by patch at each position.

    Positions run up each column in turn, so that a patch is the one before with a new top line.
    """
    layer, table, seen, places = patches.grouped, patches.table, patches.seen, patches.places
    found, capacity, frame_bytes = rows.bits, layer.capacity, patches.frame_bytes
    lows, highs = patches.keys, shift(patches.keys, capacity)
    line = KERNEL * patches.planes
    low_mask = shift_right(-1, max(WORD - KERNEL * line, 0))
    high_mask = (1 << max(KERNEL * line - WORD, 0)) - 1
    unused = WORD - patches.table_bits
    count = position = 0
    for x in range(patches.width - KERNEL + 1):
        for y in range(patches.height - 1, -1, -1):
            cell = (y * patches.width + x) * patches.planes
            frames = shift(patches.frames, cell >> 3)
            for sample in range(samples):
                top = (load_word(frames, sample * frame_bytes) >> (cell & 7)) & ((1 << line) - 1)
                low = lows[sample]
                highs[sample] = (highs[sample] << line | shift_right(low, WORD - line)) & high_mask
                lows[sample] = (low << line | top) & low_mask
            if y > patches.height - KERNEL:
                continue
            first = position * capacity
            picks, members, fresh = layer.picks, shift(layer.members, first), first
            for sample in range(samples):
                low, high = lows[sample], highs[sample]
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
                # No branch here: whether a group is new is too hard to predict.
                new = seen[row] < first
                group = fresh if new else seen[row]
                picks[fresh], seen[row], members[sample] = row, group, group - first
                fresh += new
            layer.groups[position] = fresh - first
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
def gather_inputs(net: Network, frames: Bytes, slots: Ints, samples: int) -> None:
    """Copy rows `slots` of `frames` to `net.inputs`."""
    size = net.frame_bytes
    for sample in range(samples):
        frame = shift(frames, slots[sample] * size)
        if net.octets:
            rows = net.layers[0].source
            for cell in range(net.cells):
                rows.values[sample * rows.stride + cell] = frame[cell]
        else:
            copy(shift(net.inputs, sample * net.input_bytes), frame, size)
