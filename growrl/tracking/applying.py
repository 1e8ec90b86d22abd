"""Applying any step as one restructuring, and checking what it has left."""

from collections.abc import Iterable

from torch import Tensor

from growrl import surgery
from growrl.errors import NothingToDoError
from growrl.plugins import fault, label, running
from growrl.policies.budgets import Budget
from growrl.surgery.analysis.calling import example_outputs, shapes_in
from growrl.surgery.analysis.state import autograd, in_mode, undone_on_error
from growrl.surgery.transaction.attributes import read_attribute, set_attributes
from growrl.surgery.transaction.edits import Edit
from growrl.tracking.side_effects import Inventory
from growrl.tracking.steps.base import Context, Step

_ALLOWED = (
    "A step may call growrl's operations, and set weights, buffers, requires_grad and attributes "
    "that are numbers or text"
)


def apply_step(
    state: surgery.TrainState, step: Step, context: Context, budget: Budget | None = None
) -> surgery.Change:
    """The operations that the step calls, and its own changes, count as one.

    The network ends within `budget`: the binding cut goes on until it does, and any other step
    that would leave it is skipped.
    """
    net, kind = state.net, type(step)

    def work(edit: Edit) -> None:
        before, inventory = example_outputs(net), Inventory(net)
        was_finite = _is_finite(net.parameters(), before)
        with running("step", kind), undone_on_error(inventory.put_back):
            with autograd(True), in_mode(net, training=None):
                net.zero_grad()
                why = step.apply(net, context)
                net.zero_grad()
            after = example_outputs(net)
            if shapes_in(after) != shapes_in(before):
                raise fault("step", kind, f"changed the outputs' shapes to {shapes_in(after)}")
            if was_finite and not _is_finite(net.parameters(), after):
                raise fault("step", kind, "left NaN or infinity in the network")
            attributes, lasting = inventory.changes()
            if lasting:
                raise fault("step", kind, f"{lasting}, which no rollback could undo. {_ALLOWED}")
        set_attributes(net, {}, {path: old for path, (old, _) in attributes.items()})
        # A follower does not train, so its `requires_grad` stays as the caller has set it.
        shared = {p: new for p, (_, new) in attributes.items() if not p.endswith(".requires_grad")}
        for follower in state.followers:
            set_attributes(follower, shared, {p: read_attribute(follower, p) for p in shared})
        if budget and context.target_parameters:
            budget.enforce(net, context.seed)
        elif budget and not budget.fits(net):
            raise NothingToDoError(f"there is no room under the target of {budget}")
        edit.layers = edit.layers or [""]
        edit.details = {key: value for part in edit.parts for key, value in part.details.items()}
        if isinstance(why, str):
            edit.details["why"] = why
        if len(edit.parts) > 1:
            edit.details["operations"] = [part.to_json() for part in edit.parts]

    return state.restructure(label(step.step), work, context.seed)


def _is_finite(parameters: Iterable[Tensor], outputs: Iterable[Tensor]) -> bool:
    """An output may be infinite, as the value of an illegal action is."""
    return all(p.isfinite().all() for p in parameters) and not any(t.isnan().any() for t in outputs)
