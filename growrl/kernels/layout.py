"""The records that describe a network to the kernels.

Every layer multiplies rows by a matrix. A convolution's rows are the distinct patches of the batch,
and the other layers' rows are the samples. A layer's parameters are one matrix: a row for each
input, then the biases, the gates, and a row of links for each dendrite but the last. Its columns
are segments: the layer's own outputs, then each dendrite's, each padded with zeros to whole
vectors.
"""

from typing import Annotated, Any

from growrl.kernels.structs import Bytes, Floats, Indices, Ints, Struct

ACTIVATIONS = ("sigmoid", "tanh", "relu", "softsign")
SIGMOID, TANH, RELU, SOFTSIGN = range(4)
RMSPROP, CENTRED_RMSPROP, ADAM = range(3)
ONLINE, TARGET = range(2)
WEIGHT, BIAS, GATE, LINKS = range(4)
KERNEL = 3  # the side of a patch
MAX_PLANES = 32 // KERNEL  # a line of a patch is 32 bits at most
QUAD = 4  # positions whose products are added to the samples' sums together


class Rows(Struct):
    """Activations. A value whose bit is not set is zero, and needs no gradient."""

    count: Ints  # one number, shared by all layers that have the same rows
    values: Floats  # (rows, stride)
    errors: Floats  # (rows, stride): the loss's gradient
    stride: int  # 0 for boolean inputs, whose values are one row of ones
    bits: Ints  # (rows, words)
    words: int


class Tensor(Struct):
    """One torch parameter, as a block of its layer's matrix, and its optimizer."""

    trains: int
    weights: Floats
    means: Floats  # first moments, laid out like the weights
    squares: Floats  # second moments
    stride: int
    lanes: int  # padded outputs
    movable: Bytes  # a bit for each weight, laid out like them; null if all move
    owed: Indices  # for each row, the decays of its moments that are put off
    method: int
    steps: int
    rate: float
    mean_decay: float
    square_decay: float
    epsilon: float
    weight_decay: float  # decoupled, as in AdamW
    descent: float  # this step is weight * shrink + descent * direction / (root + offset)
    offset: float
    shrink: float


class Layer(Struct):
    """At each of `positions`, a block of `inputs` matrix rows applies to rows of `source`.

    Only the layer after the convolutions has several positions. There, the samples that show the
    same patch at a position form a group, which is multiplied once.
    """

    source: Rows
    output: Rows
    offset: int  # of the matrix, in the network's parameters
    inputs: int
    positions: int
    lanes: int
    width: int  # lanes * (1 + dendrites)
    dendrites: int
    activations: Ints  # (dendrites,)
    real: Ints  # a bit for each output that is no padding
    rectified: int
    narrow: int  # the number of outputs if `growrl.kernels.narrow` computes them, else 0
    transposed: Floats  # scratch for that: (narrow, source.stride)
    grouped: int
    capacity: int
    groups: Ints  # (positions,): how many
    picks: Indices  # (positions, capacity): each group's row of `source`
    members: Indices  # (positions, capacity): where in `pooled` each sample's product is
    run_counts: Ints  # (positions,). A run is the part of a group in one block of samples.
    runs: Ints  # (positions, capacity): the block's first sample, above a bit for each member
    run_groups: Indices  # (positions, capacity)
    tensors: Annotated[Any, Tensor]  # (4 kinds, 1 + dendrites)
    propagates: int  # whether a layer below trains
    pooled: Floats  # scratch: a row for each group of QUAD positions, and a last one of zeros
    gradients: Floats  # scratch: (CHUNK or dendrites, width)
    columns: Ints  # scratch: (words of groups, CHUNK)


class Patches(Struct):
    """The hash table that finds a batch's distinct patches."""

    height: int
    width: int
    planes: int
    frames: Bytes  # (capacity, frame_bytes): the batch, as bits
    frame_bytes: int
    table: Indices  # 1 + the row of the patch that hashes here, or 0
    table_bits: int
    places: Indices  # each row's place in the table
    seen: Indices  # for each row, where it was last seen: position * capacity + group
    span: int  # 32-bit words in a frame, and one more
    words: Indices  # scratch: (blocks, span, BLOCK)
    lines: Indices  # scratch: (blocks, height, BLOCK)
    grouped: Layer


class Network(Struct):
    forward: int  # the addresses of the two passes' routines
    descend: int
    layers: Annotated[Any, Layer]
    depth: int
    actions: int
    capacity: int  # samples in one pass
    samples: Ints  # one number: samples in this pass
    online: Floats
    target: Floats  # the same array as `online` if there is no target network
    size: int  # of each
    tensors: Annotated[Any, Tensor]  # all that train
    tensor_count: int
    convolutional: int
    patches: Patches
    boolean: int
    cells: int  # in an observation
    inputs: Bytes  # (capacity, input_bytes): where a batch's observations go
    input_bytes: int
    octets: int  # whether stored observations are uint8 numbers
    staged: Bytes  # (cells,): one boolean observation from Python, a byte each
    chosen: Ints  # (capacity,): greedy actions
