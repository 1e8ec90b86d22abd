"""A policy as ONNX, checked in onnxruntime before it is written. Needs the `onnx` extra."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from growrl.errors import GrowrlError, missing_extra
from growrl.format.encoding import Array
from growrl.format.policy import KEY, PolicyFile
from growrl.format.signature import Structure
from growrl.policies.capture import agrees
from growrl.runtime.lowering import Lowered
from growrl.runtime.program import Program

_CHECKED_SIZES = (1, 3)
_TOLERANCE = 1e-4


def onnx_bytes(policy: PolicyFile) -> bytes:
    """The model, once onnxruntime has computed with it what the numpy runtime does."""
    if policy.dtype != "float32":
        raise GrowrlError(
            f"ONNX files are written as float32, not {policy.dtype}. Leave out the dtype, or "
            "write a .safetensors file."
        )
    graph, signature = policy.graph, policy.signature
    if graph is None or signature is None:
        raise GrowrlError(
            f"This network cannot be written as ONNX, because {policy.no_graph}. Write a "
            ".safetensors file and load it with growrl.load(path, into=YourNetwork())."
        )
    try:
        from growrl.policies.onnx_graph import build_model
    except ImportError:
        raise missing_extra("Writing ONNX", "onnx") from None
    inputs = _names(signature.structure, "observation")
    outputs = _names(graph.structure, "q_values" if graph.structure == 0 else "output")
    model = build_model(Lowered(graph, signature, policy.weights.tensors), inputs, outputs)
    model.producer_name, model.producer_version = "growrl", policy.versions.get("growrl", "")
    description = {"info": policy.info, "parameters": policy.parameters, "macs": policy.macs}
    model.metadata_props.add(key=KEY, value=json.dumps(description, sort_keys=True))
    data: bytes = model.SerializeToString(deterministic=True)
    run, program = open_session(data), Program(graph, signature, policy.weights.tensors)
    for batch in map(signature.sample, _CHECKED_SIZES):
        with np.errstate(all="ignore"):
            pairs = zip(run(batch), program(batch), strict=True)
        if not all(agrees(theirs, ours, _TOLERANCE) for theirs, ours in pairs):
            raise GrowrlError(
                "onnxruntime does not reproduce this policy's outputs, so no file was written. "
                "Write a .safetensors file instead."
            )
    return data


def _names(structure: Structure, prefix: str) -> list[str]:
    """A name for each leaf, in order: `observation`, or `observation.0`, `observation.image`."""

    def visit(node: Structure, name: str) -> list[tuple[int, str]]:
        if isinstance(node, int):
            return [(node, name)]
        items = node.items() if isinstance(node, dict) else enumerate(node)
        return [leaf for key, item in items for leaf in visit(item, f"{name}.{key}")]

    return [name for _, name in sorted(visit(structure, prefix))]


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
