"""A stand-in for a GPU, so that a tensor on the wrong device fails a test on any machine.

Inside `pretend_gpu()`, a tensor that is moved to "cuda" stays in main memory, but its storage is
marked. It says that it is on "cuda", its results are too, and it refuses what a CUDA tensor
refuses: to meet a CPU tensor or a CPU generator, and to become a numpy array.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 0)
_MAY_MIX = {"copy_", "backward", "grad", "view_as", "expand_as", "reshape_as"}
_MAY_MIX |= {"_has_compatible_shallow_copy_type", "__deepcopy__"}
_AS_ARRAY = {"numpy", "__array__"}


def on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        lazy = torch.nn.parameter.is_lazy(tensor)
        return not lazy and getattr(tensor.untyped_storage(), "on_gpu", False)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _marked(tree):
    for tensor in _tensors(tree):
        tensor.untyped_storage().on_gpu = True
    return tree


def _is_gpu(place):
    return on_gpu(place) if isinstance(place, Tensor) else torch.device(place).type == "cuda"


class pretend_gpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        if name == "_parse_to" and args and isinstance(args[0], Tensor) and on_gpu(args[0]):
            return func(GPU, args[0].dtype, **kwargs)
        if name in ("device", "_parse_to"):
            return func(*args, **kwargs)
        if name == "__get__" and func.__self__.__name__ == "device" and on_gpu(args[0]):
            return GPU
        if name in ("to", "type_as", "cpu", "cuda"):
            return _move(name, args[0], args[1:], kwargs)
        tensors = _tensors((args, kwargs))
        remote = any(map(on_gpu, tensors))
        if (device := kwargs.get("device")) is not None:
            remote = _is_gpu(device)
            kwargs["device"] = "cpu" if remote else device
        elif remote and name in _MAY_MIX:
            result = func(*args, **kwargs)
            return _marked(result) if name in ("grad", "__deepcopy__") else result
        elif remote and not (name == "__set__" and func.__self__.__name__ == "data"):
            _check(name, args, tensors)
        if remote and kwargs.get("generator") is not None:
            raise RuntimeError(f"{name}: expected a generator on cuda, but found one on the cpu")
        result = func(*args, **kwargs)
        return _marked(result) if remote else result


def _check(name, args, tensors):
    if name in _AS_ARRAY:
        raise TypeError("can't convert a cuda tensor to numpy")
    if name in ("__getitem__", "__setitem__") and on_gpu(args[0]):
        return  # Indices may be on the CPU.
    writes = name.endswith("_") and not name.endswith("__") and isinstance(args[0], Tensor)
    if any(not on_gpu(t) and (t.ndim or (writes and t is args[0])) for t in tensors):
        raise RuntimeError(f"{name}: expected all tensors on one device, but found cuda and cpu")


def _move(name, tensor, args, kwargs):
    given = [*args, *(kwargs.pop(key) for key in ("device", "dtype") if key in kwargs)]
    places = [x for x in given if isinstance(x, Tensor | torch.device | str)]
    places += [name] * (name in ("cpu", "cuda"))
    dtypes = [getattr(x, "dtype", x) for x in given if isinstance(x, Tensor | torch.dtype)]
    remote = _is_gpu(places[0]) if places else on_gpu(tensor)
    kwargs["copy"] = kwargs.get("copy", False) or remote != on_gpu(tensor)
    moved = tensor.to(dtypes[0] if dtypes else tensor.dtype, **kwargs)
    return _marked(moved) if remote else moved
