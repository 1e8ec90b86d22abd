"""Growing and shrinking any torch network, in place. Nothing here knows of environments."""

from growrl.errors import NothingToDoError
from growrl.surgery.analysis.calling import call, calling_convention, example_input
from growrl.surgery.analysis.layers import (
    ACTIVATIONS,
    Dendrite,
    dendrites_of,
    effective_weight,
    mask_of,
)
from growrl.surgery.analysis.layouts import register_layer
from growrl.surgery.analysis.sizes import Size, count_parameters, size
from growrl.surgery.analysis.state import is_wrapped
from growrl.surgery.distillation.operation import adopt, distill
from growrl.surgery.operations.growing import add_dendrites, widen
from growrl.surgery.operations.pruning import prune, smallest_size
from growrl.surgery.operations.recycling import dormant_share, recycle
from growrl.surgery.operations.selection import LeftAloneWarning, check_layers
from growrl.surgery.operations.sparsity import rewire, sparsify
from growrl.surgery.transaction.edits import Change
from growrl.surgery.transaction.freezer import held_elements
from growrl.surgery.transaction.structure import (
    apply_blueprint,
    blueprint,
    capture,
    copy_of,
    reinstate,
)
from growrl.surgery.transaction.train_state import TrainState
from growrl.surgery.wrapping import LayerRow, describe, wrap

__all__ = [
    "ACTIVATIONS",
    "Change",
    "Dendrite",
    "LayerRow",
    "LeftAloneWarning",
    "NothingToDoError",
    "Size",
    "TrainState",
    "add_dendrites",
    "adopt",
    "apply_blueprint",
    "blueprint",
    "call",
    "calling_convention",
    "capture",
    "check_layers",
    "copy_of",
    "count_parameters",
    "dendrites_of",
    "describe",
    "distill",
    "dormant_share",
    "effective_weight",
    "example_input",
    "held_elements",
    "is_wrapped",
    "mask_of",
    "prune",
    "recycle",
    "register_layer",
    "reinstate",
    "rewire",
    "size",
    "smallest_size",
    "sparsify",
    "widen",
    "wrap",
]
