"""Growing and shrinking any torch network, in place. Nothing here knows of environments."""

from growrl.surgery.analysis.calling import call
from growrl.surgery.analysis.dendrite_kinds import dendrite_kind
from growrl.surgery.analysis.layers import Dendrite, dendrites_of, mask_of, set_mask
from growrl.surgery.analysis.layouts import register_layer
from growrl.surgery.analysis.sizes import Size, count_parameters, size
from growrl.surgery.analysis.state import is_wrapped
from growrl.surgery.analysis.units import Units
from growrl.surgery.distillation.operation import adopt, distill
from growrl.surgery.distillation.thinning import TooLargeError
from growrl.surgery.operations.deepening import deepen
from growrl.surgery.operations.growing import add_dendrites, widen
from growrl.surgery.operations.prospects import prospects
from growrl.surgery.operations.pruning import prune
from growrl.surgery.operations.ranking import OutOfReachError
from growrl.surgery.operations.recycling import dormant_share, dormant_units, recycle
from growrl.surgery.operations.selection import LeftAloneWarning, NetworkAnalysis
from growrl.surgery.operations.sparsity import rewire, sparsify, start_sparse
from growrl.surgery.transaction.edits import Change
from growrl.surgery.transaction.structure import blueprint, capture, copy_of
from growrl.surgery.transaction.train_state import TrainState
from growrl.surgery.wrapping import describe, wrap
