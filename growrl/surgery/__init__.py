"""Growing and shrinking any torch network, in place. Nothing here knows of environments."""

from growrl.surgery.calling import call, calling_convention, example_input
from growrl.surgery.distillation import adopt, distill
from growrl.surgery.edits import Change
from growrl.surgery.growing import add_dendrites, widen
from growrl.surgery.holding import held_elements
from growrl.surgery.layers import ACTIVATIONS, Dendrite, dendrites_of, effective_weight, mask_of
from growrl.surgery.layouts import register_layer
from growrl.surgery.measuring import Size, count_parameters, size
from growrl.surgery.pruning import prune, smallest_size
from growrl.surgery.recycling import dormant_share, recycle
from growrl.surgery.rig import Rig
from growrl.surgery.sparsity import rewire, sparsify
from growrl.surgery.state import NothingToDoError, is_wrapped
from growrl.surgery.structure import apply_blueprint, blueprint, capture, copy_of, reinstate
from growrl.surgery.survey import LeftAloneWarning, check_layers
from growrl.surgery.wrapping import LayerRow, describe, wrap

__all__ = [
    "ACTIVATIONS",
    "Change",
    "Dendrite",
    "LayerRow",
    "LeftAloneWarning",
    "NothingToDoError",
    "Rig",
    "Size",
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
