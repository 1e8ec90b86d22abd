"""A policy as ONNX, checked in onnxruntime before it is written. Needs the `onnx` extra.

The file is float32, in operator set 19, with a free batch axis. The input is `observation`, with
parts such as `observation.0`. A box's output is `action`. Otherwise it is `q_values`, and `action`
follows if there are several choices or they do not count from 0. An observation that `act` refuses
gives NaN, and a choice one below its first.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from growrl.errors import GrowrlError, missing_extra
from growrl.format.actions import Actions, Choice
from growrl.format.encoding import Array
from growrl.format.policy import KEY, PolicyFile
from growrl.format.signature import leaf_names
from growrl.policies.capture import require_agreement
from growrl.policies.guard import guarded
from growrl.runtime.lowering import Lowered
from growrl.runtime.program import Program

_CHECKED_SIZES = (1, 3)


def onnx_bytes(policy: PolicyFile) -> bytes:
    """The model, once onnxruntime has computed with it what the numpy runtime does."""
    if policy.dtype != "float32":
        raise GrowrlError(
            f"ONNX files are written as float32, not {policy.dtype}. Leave out the dtype, or "
            "write a .safetensors file."
        )
    network = policy.standalone("This network cannot be written as ONNX")
    graph, signature, *_ = whole = policy.spaces.around(network)
    try:
        from growrl.policies.onnx_graph import build_model
    except ImportError:
        raise missing_extra("Writing ONNX", "onnx") from None
    inputs = leaf_names(signature.structure, "observation")
    outputs = leaf_names(graph.structure, "q_values" if graph.structure == 0 else "output")
    actions = policy.actions
    if not actions.counts:
        outputs[0] = "action"
    lowered = Lowered(guarded(whole, policy.spaces))
    model = build_model(lowered, inputs, outputs, actions if _adds_action(actions) else None)
    model.producer_name, model.producer_version = "growrl", policy.versions.get("growrl", "")
    description = {"info": policy.info, "parameters": policy.parameters, "macs": policy.macs}
    model.metadata_props.add(key=KEY, value=json.dumps(description, sort_keys=True))
    data: bytes = model.SerializeToString(deterministic=True)
    batches = [policy.spaces.sample(network.signature, size) for size in _CHECKED_SIZES]
    require_agreement(open_session(data), Program(*whole), batches, "onnxruntime")
    return data


def _adds_action(actions: Actions) -> bool:
    """Whether a last output gives the action, since that is more than the highest value's place."""
    return bool(actions.counts) and (actions.shape != () or any(actions.firsts))


def open_session(data: bytes) -> Callable[[Sequence[Array]], list[Array]]:
    """A function from the model's inputs, of any dtype, to its outputs in onnxruntime."""
    try:
        import onnx
        import onnxruntime
    except ImportError:
        raise missing_extra("Checking ONNX", "onnx") from None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    dtypes = {
        item.name: onnx.helper.tensor_dtype_to_np_dtype(item.type.tensor_type.elem_type)
        for item in onnx.load_model_from_string(data).graph.input
    }

    def run(inputs: Sequence[Array]) -> Any:
        pairs = zip(dtypes.items(), inputs, strict=True)
        return session.run(None, {name: array.astype(dtype) for (name, dtype), array in pairs})

    return run


def onnx_actor(data: bytes, policy: PolicyFile) -> Callable[[Any], Any]:
    """A function from one observation to the action, by the model that was written of `policy`."""
    assert policy.signature is not None
    run, signature = open_session(data), policy.spaces.observation(policy.signature)

    actions = policy.actions

    def act(observation: Any) -> Any:
        pairs = zip(signature.leaves(observation), signature.inputs, strict=True)
        outputs = run([np.reshape(leaf, part.batched(1)) for leaf, part in pairs])
        if actions.counts and not _adds_action(actions):
            return actions.decode(outputs[0])
        action = outputs[-1 if actions.counts else 0].reshape(actions.shape).astype(actions.dtype)
        return action.item() if isinstance(actions, Choice) else action

    return act
