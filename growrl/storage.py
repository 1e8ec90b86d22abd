"""Nested training state in one checksummed safetensors file, with no pickle.

A tree is made of dicts (keys of str or int), lists, tuples, None, bool, int, float, str, numpy
arrays and torch tensors. It comes back with the same types, its tensors on the CPU.
"""

import json
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from growrl.errors import DamagedFileError, GrowrlError, newer_format
from growrl.files import write_atomically

_KEY = "growrl"


def save_tree(path: str | os.PathLike[str], tree: Any, *, kind: str, version: int) -> None:
    """Write `tree` atomically, marked as a `kind` file of format `version`."""
    tensors: dict[str, torch.Tensor] = {}
    skeleton = json.dumps(_encode(tree, tensors))
    header = {"kind": kind, "version": version, "tree": skeleton}
    header["crc32"] = _checksum(skeleton, tensors)
    write_atomically(path, *_file_parts(tensors, {_KEY: json.dumps(header)}))


def _file_parts(
    tensors: dict[str, torch.Tensor], metadata: dict[str, str]
) -> list[bytes | memoryview]:
    """A safetensors file whose data are the tensors' own memory, since a replay may be large.

    The library's `save` would copy them twice, and its `save_file` does not tell a full disk from
    other errors. So it only names their types and puts them in order, from empty stand-ins.
    """
    empty = {name: tensor.new_empty(0) for name, tensor in tensors.items()}
    header, end = json.loads(safetensors.torch.save(empty, metadata)[8:]), 0
    names = [name for name in header if name in tensors]
    for name in names:
        start, end = end, end + tensors[name].nbytes
        header[name] |= {"shape": tensors[name].shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little"), text, *(_bytes_of(tensors[name]) for name in names)]


def _bytes_of(tensor: torch.Tensor) -> bytes | memoryview:
    flat = tensor.as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy().data if len(flat) else b""


def load_tree(path: str | os.PathLike[str], *, kind: str, version: int) -> Any:
    """Read what `save_tree` wrote with this `kind` and a version no newer than `version`."""
    if not Path(path).is_file():
        raise GrowrlError(f"There is no {kind} file at {path}. Check the path.")
    try:
        with safe_open(path, framework="pt") as file:
            header = json.loads((file.metadata() or {})[_KEY])
            if header["kind"] != kind:
                raise DamagedFileError(
                    f"{path} is not a growrl {kind} file: it is of the kind "
                    f"{str(header['kind'])[:40]!r}. Give a {kind} file."
                )
            if header["version"] > version:
                raise newer_format(path, header["version"], version)
            # Cloned, so that nothing stays mapped to a file that will be replaced.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if header["crc32"] != _checksum(header["tree"], tensors):
            raise ValueError("wrong checksum")
        return _decode(json.loads(header["tree"]), tensors)
    except GrowrlError:
        raise
    except (SafetensorError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise DamagedFileError(
            f"{path} is damaged, or is not a growrl {kind} file. Use another copy."
        ) from error


def _checksum(skeleton: str, tensors: dict[str, torch.Tensor]) -> int:
    crc = zlib.crc32(skeleton.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name}{tensor.dtype}{list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(_bytes_of(tensor), crc)
    return crc


def _encode(node: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """JSON for `node`. Every JSON object in it has one key, which names the type that it holds."""
    if isinstance(node, np.generic):
        node = node.item()
    if node is None or isinstance(node, bool | int | float | str):
        return node
    if isinstance(node, list):
        return [_encode(item, tensors) for item in node]
    if isinstance(node, tuple):
        return {"tuple": [_encode(item, tensors) for item in node]}
    if isinstance(node, dict):
        return {"dict": [[_encode(k, tensors), _encode(v, tensors)] for k, v in node.items()]}
    name = str(len(tensors))
    if isinstance(node, np.ndarray):
        tensors[name] = torch.from_numpy(np.require(node, requirements=["C", "W"]))
        return {"array": name}
    if isinstance(node, torch.Tensor):
        tensors[name] = node.detach().cpu().contiguous()
        return {"tensor": name}
    raise GrowrlError(
        f"Cannot store a {type(node).__name__} without pickle. "
        "Keep state in numbers, strings, lists, dicts and tensors."
    )


def _decode(node: Any, tensors: dict[str, torch.Tensor]) -> Any:
    match node:
        case list():
            return [_decode(item, tensors) for item in node]
        case {"tuple": items}:
            return tuple(_decode(item, tensors) for item in items)
        case {"dict": pairs}:
            return {_decode(key, tensors): _decode(value, tensors) for key, value in pairs}
        case {"array": name}:
            return tensors[name].numpy()
        case {"tensor": name}:
            return tensors[name]
    return node
