"""Grouping, at each position, the samples that show the same patch."""

from growrl.kernels.layers.patches import Patches
from growrl.kernels.layout import Layer
from growrl.kernels.structs import Floats, Indices
from growrl.kernels.vectors import BLOCK, equal_to, lowest, shift


class Groups(Layer):
    """Groups are numbered through the whole batch. Each position's first is the empty patch's."""

    patches: Patches
    firsts: Indices  # (positions + 1,): each position's first group
    picks: Indices  # each group's patch
    heads: Indices  # each group's first sample, or -1
    links: Indices  # (positions, patches.capacity): the next sample of the same group, or -1
    seen: Indices  # each patch's latest group


def forward(layer: Groups, parameters: Floats) -> None:
    patches, picks, heads, seen = layer.patches, layer.picks, layer.heads, layer.seen
    samples, fresh = patches.source.count[0], 0
    for row in range(patches.output.count[0]):
        seen[row] = -1
    for position in range(patches.positions):
        first, own = fresh, position * patches.capacity
        rows, links, head = shift(patches.rows, own), shift(layer.links, own), -1
        fresh += 1
        for block in range(0, samples, BLOCK):
            left = (1 << min(samples - block, BLOCK)) - 1
            empty = left & equal_to(shift(rows, block), 0)
            left ^= empty
            while empty:
                sample = block + lowest(empty)
                empty &= empty - 1
                links[sample], head = head, sample
            while left:
                sample = block + lowest(left)
                left &= left - 1
                # No branch here: whether the group is new is hard to predict.
                row = rows[sample]
                new = seen[row] < first
                picks[fresh], heads[fresh] = row, -1
                seen[row] = group = fresh if new else seen[row]
                links[sample], heads[group] = heads[group], sample
                fresh += new
        picks[first], heads[first], layer.firsts[position + 1] = 0, head, fresh
