"""A binary tree of sums in one array, for drawing leaves in proportion to their values.

Node 1 is the root, node i has the children 2i and 2i + 1, and the second half holds the leaves.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray


@njit(cache=True)
def set_leaves(
    tree: NDArray[np.float64], leaves: NDArray[np.int64], values: NDArray[np.float64]
) -> None:
    """Sums are made afresh, never adjusted, so that rounding cannot build up in them."""
    for row in range(len(leaves)):
        node = len(tree) // 2 + leaves[row]
        tree[node] = values[row]
        while node > 1:
            node //= 2
            tree[node] = tree[2 * node] + tree[2 * node + 1]


@njit(cache=True)
def find_leaves(tree: NDArray[np.float64], points: NDArray[np.float64]) -> NDArray[np.int64]:
    """The leaf at each of `points` along the leaves laid end to end. It is never one of value 0."""
    half, leaves = len(tree) // 2, np.empty(len(points), np.int64)
    for row in range(len(points)):
        node, point = 1, points[row]
        while node < half:
            node *= 2
            if point >= tree[node] and tree[node + 1] > 0:
                point -= tree[node]
                node += 1
        leaves[row] = node - half
    return leaves
