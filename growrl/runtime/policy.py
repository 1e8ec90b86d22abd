"""A loaded policy: observations in, action values or an action out."""

import os
from typing import Any

import numpy as np

from growrl.errors import GrowrlError
from growrl.format.encoding import Array
from growrl.format.policy import PolicyFile, read_policy
from growrl.format.signature import put_together
from growrl.runtime.program import Program


class Policy:
    """An exported network, run in float32 by numpy. Get one from `load_policy`.

    Attributes:
        observation_shape: One observation's shape; a tuple or dict of shapes if it has parts.
        parameters: The network's weights, without masked ones.
        macs: Its multiply-adds per action.
        dtype: The precision that the file stores: "float32", "float16" or "int8".
        info: What the exporter recorded, such as the environment and the test return.
    """

    def __init__(self, file: PolicyFile, path: str | os.PathLike[str]) -> None:
        graph, self._signature = file.standalone(path)
        self._program = Program(graph, self._signature, file.weights.tensors)
        self._returns = graph.structure
        self.observation_shape: Any = self._signature.shapes
        self.parameters = file.parameters
        self.macs = file.macs
        self.dtype: str = file.dtype
        self.info = file.info
        first = self._signature.inputs[0]
        is_plain = self._signature.structure == 0 and first.batch_axis == 0
        self._plain_shape = first.shape if is_plain else None

    def q_values(self, batch: Any) -> Any:
        """What the network returns for `batch`, as float32: usually (batch, actions)."""
        arrays = self._arrays(batch)
        self._signature.check_batch([array.shape for array in arrays])
        if not arrays[0].size:
            raise GrowrlError("The batch is empty. Give at least one observation.")
        # Copied, since an output may be the caller's array or one of the policy's constants.
        return put_together(self._returns, [output.copy() for output in self._program(arrays)])

    def act(self, observation: Any) -> int:
        """The action of the highest value, the first among equals, for one observation.

        If the network has several outputs, the first holds the values.
        """
        if (
            type(observation) is np.ndarray
            and observation.shape == self._plain_shape
            and observation.dtype.kind in "buif"
        ):
            inputs = [observation[None].astype(np.float32, "C")]
        else:
            inputs = self._batch_of_one(observation)
        values = self._program(inputs)[0]
        if values.ndim != 2 and values.shape[-1] != values.size:
            raise GrowrlError(
                f"This policy gives values of shape {values.shape[1:]}, not one per action. "
                "Choose the action yourself from q_values(batch)."
            )
        action = int(values.argmax())
        best = values.item(action)
        if best != best:
            raise GrowrlError("The action values are NaN. Check the observation for NaN.")
        return action

    def __repr__(self) -> str:
        return (
            f"Policy(observation_shape={self.observation_shape}, "
            f"parameters={self.parameters}, dtype={self.dtype!r})"
        )

    def _batch_of_one(self, observation: Any) -> list[Array]:
        arrays, inputs = self._arrays(observation), self._signature.inputs
        shapes, wanted = [array.shape for array in arrays], [part.batched(1) for part in inputs]
        if shapes not in ([part.shape for part in inputs], wanted):
            given = f"shape {put_together(self._signature.structure, shapes)}"
            if [shape[1:] for shape in shapes] == [part.shape for part in inputs]:
                raise self._signature.mismatch(given, "For a batch, call q_values(batch).")
            raise self._signature.mismatch(given)
        return [array.reshape(shape) for array, shape in zip(arrays, wanted, strict=True)]

    def _arrays(self, observation: Any) -> list[Array]:
        leaves = self._signature.leaves(observation)
        try:
            arrays = [np.asarray(leaf) for leaf in leaves]
        except (TypeError, ValueError, RuntimeError):
            arrays = []
        if not arrays or any(array.dtype.kind not in "buif" for array in arrays):
            given = f"a {type(observation).__name__} that is no array of numbers"
            raise self._signature.mismatch(given, "Pass the observation alone, as an array.")
        return [array.astype(np.float32, "C") for array in arrays]


def load_policy(path: str | os.PathLike[str]) -> Policy:
    """Load a policy file to run without torch. Nothing that the file names is run or imported."""
    return Policy(read_policy(path), path)
