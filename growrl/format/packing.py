"""The compact container, for policies so small that a plain header would outweigh them.

Files in int8, and files with a sparse tensor, add two uint8 tensors:

- `:description` is zlib-compressed JSON with the fields `blueprint`, `graph`, `layers`, `layout`
  and `observation`, which the metadata then lacks, and `small`: name to `[safetensors dtype,
  shape]`.
- `:small` has the little-endian bytes of those small tensors (under 2,048 bytes each), in the order
  of their names.
"""

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from growrl.format import checks
from growrl.format.checks import FormatError, require
from growrl.format.encoding import Array

STORED_DTYPES = {
    "F32": "<f4",
    "F16": "<f2",
    "I8": "|i1",
    "U8": "|u1",
    "I64": "<i8",
    "BOOL": "|b1",
}
"""From the name that safetensors gives a dtype to numpy's."""

_DESCRIPTION, _SMALL = ":description", ":small"
_DEFLATED = ("blueprint", "graph", "layers", "layout", "observation", "spaces")
_SMALL_BYTES = 2048

Contents = tuple[dict[str, Any], dict[str, Array]]


def to_text(data: object) -> str:
    """JSON that is the same for equal data."""
    return json.dumps(data, sort_keys=True, separators=(",", ":"), allow_nan=False)


def from_text(text: str | bytes) -> dict[str, Any]:
    try:
        return checks.typed(json.loads(text), dict, "its description")
    except ValueError:
        raise FormatError("its description is not a JSON object") from None


def pack(header: Mapping[str, Any], stored: Mapping[str, Array]) -> Contents:
    small = {name: stored[name] for name in sorted(stored) if stored[name].nbytes < _SMALL_BYTES}
    dtypes = {code: name for name, code in STORED_DTYPES.items()}
    inner = {key: value for key, value in header.items() if key in _DEFLATED}
    inner["small"] = {name: [dtypes[array.dtype.str], array.shape] for name, array in small.items()}
    text = to_text(inner).encode()
    check_header_size(len(text))
    packed = {name: array for name, array in stored.items() if name not in small}
    packed[_DESCRIPTION] = np.frombuffer(zlib.compress(text, 9), np.uint8)
    packed[_SMALL] = np.frombuffer(b"".join(array.tobytes() for array in small.values()), np.uint8)
    return {key: value for key, value in header.items() if key not in inner}, packed


def unpack(header: dict[str, Any], stored: dict[str, Array]) -> Contents:
    """The reverse of `pack`. Contents that were never packed come back as they are."""
    if _DESCRIPTION not in stored:
        return header, stored
    try:
        text = zlib.decompressobj().decompress(
            stored[_DESCRIPTION].tobytes(), checks.MAX_HEADER_BYTES + 1
        )
    except zlib.error:
        raise FormatError("its description cannot be inflated") from None
    check_header_size(len(text))
    inner, what = from_text(text), "its list of small tensors"
    require(_SMALL in stored, "it lacks its small tensors")
    tensors = {name: array for name, array in stored.items() if name not in (_DESCRIPTION, _SMALL)}
    data, start = stored[_SMALL].tobytes(), 0
    for name, entry in sorted(checks.typed(inner.pop("small", None), dict, what).items()):
        stored_as, shape = checks.row(entry, what, checks.one_of(*STORED_DTYPES), checks.integers)
        dtype = np.dtype(STORED_DTYPES[stored_as])
        checks.within_element_limit([shape])
        end = start + math.prod(shape) * dtype.itemsize
        require(end <= len(data) and name not in tensors, f"{what} does not fit them")
        tensors[name], start = np.frombuffer(data[start:end], dtype).reshape(shape), end
    require(start == len(data), f"{what} does not fit them")
    return inner | header, tensors


def check_header_size(size: int) -> None:
    require(
        size <= checks.MAX_HEADER_BYTES,
        f"its header is over the limit of {checks.MAX_HEADER_BYTES:,} bytes",
    )
