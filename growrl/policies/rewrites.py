"""Operations that the graph lacks, written with those that it has.

Each function takes the operation's arguments in the order of torch's schema and changes none of
them. It returns None for a case that it does not cover.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

DECOMPOSED = {
    *("unbind", "stack", "split", "unsafe_split", "masked_fill"),
    *("dot", "vdot", "mv", "baddbmm", "addcmul", "rsub", "logsumexp", "std", "linalg_vector_norm"),
    *("hardtanh", "hardsigmoid", "hardswish", "mish", "celu", "glu", "log_sigmoid_forward"),
    *("native_batch_norm", "_prelu_kernel", "_weight_norm_interface"),
}
"""The operations for which torch's own decomposition serves, so that they need no function here."""


def _transpose(x: Tensor, first: int, second: int) -> Tensor:
    axes = list(range(x.ndim))
    axes[first], axes[second] = axes[second], axes[first]
    return x.permute(axes)


def _split(x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
    return [x.narrow(axis, sum(sizes[:k]), size) for k, size in enumerate(sizes)]


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x.reshape(*[1] * (rank - x.ndim), *x.shape)


def _repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    x = _with_rank(x, len(repeats))
    for axis, times in enumerate(repeats):
        if x.shape[axis] == 1:
            x = x.expand([times if other == axis else -1 for other in range(x.ndim)])
        elif times > 1:
            x = torch.cat([x] * times, axis)
    return x


def _clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    x = x if low is None else x.clamp_min(low)
    return x if high is None else x.clamp_max(high)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor | None:
    if bias is None:
        return None
    return torch.convolution(x, weight, None, *rest) + bias.reshape(-1, *[1] * (x.ndim - 2))


def _layer_norm(x: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> Tensor | None:
    if weight is None and bias is None:
        return None
    x = functional.layer_norm(x, shape, eps=eps)
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _group_norm(x: Tensor, weight: Any, bias: Any, *rest: Any) -> Tensor:
    rows, per_channel = x.reshape(len(x), rest[-2], -1), (-1, *[1] * (x.ndim - 2))
    x = functional.layer_norm(rows, rows.shape[2:], eps=rest[-1]).reshape(x.shape)
    x = x if weight is None else x * weight.reshape(per_channel)
    return x if bias is None else x + bias.reshape(per_channel)


def _variance(x: Tensor, axes: Any, correction: float | None, keep: bool) -> Tensor:
    count = math.prod(x.shape[axis] for axis in axes or range(x.ndim))
    correction = 1 if correction is None else correction
    spread = (x - x.mean(axes, True)).pow(2).mean(axes, keep)
    return _scaled(spread, count / (count - correction))


def _over_windows(reduce: Callable[..., Tensor], x: Tensor, windows: list[list[slice]]) -> Tensor:
    """Pooling one axis at a time, for windows of any length. Each last axis has a list of them."""
    for axis, parts in enumerate(windows, x.ndim - len(windows)):
        x = torch.cat([reduce(x[*[slice(None)] * axis, part], axis, True) for part in parts], axis)
    return x


def _adaptive(reduce: Callable[..., Tensor], x: Tensor, sizes: Sequence[int]) -> Tensor:
    pairs = list(zip(x.shape[-len(sizes) :], sizes, strict=True))
    if len(sizes) == 2 and not any(n % size for n, size in pairs):
        pool = functional.avg_pool2d if reduce is torch.mean else functional.max_pool2d
        return pool(x, [n // size for n, size in pairs])
    windows = [
        [slice(k * n // size, math.ceil((k + 1) * n / size)) for k in range(size)]
        for n, size in pairs
    ]
    return _over_windows(reduce, x, windows)


def _cut_windows(x: Tensor, ceil: bool, *geometry: Sequence[int]) -> list[list[slice]]:
    """The windows of a pooling on two axes, without the parts that lie outside `x`."""
    windows = []
    for axis in (-2, -1):
        kernel, stride, padding, dilation = (2 * [*(sizes or geometry[0])] for sizes in geometry)
        n, k, s, p, d = x.shape[axis], kernel[axis], stride[axis], padding[axis], dilation[axis]
        span = d * (k - 1) + 1
        starts = range(-p, min(n, n + p - span + (s if ceil else 1)), s)
        windows.append([slice(at if at >= 0 else at % d, at + span, d) for at in starts])
    return windows


def _max_pool(x: Tensor, *arguments: Any) -> Tensor | None:
    *geometry, ceil = arguments
    if not ceil and set(geometry[3]) == {1}:
        return None
    return _over_windows(torch.amax, x, _cut_windows(x, ceil, *geometry))


def _average_pool(x: Tensor, *arguments: Any) -> Tensor | None:
    *geometry, ceil, counts_padding, divisor = arguments
    is_padded = any(geometry[2])
    if divisor or (is_padded and counts_padding) or not (ceil or is_padded):
        return None
    return _over_windows(torch.mean, x, _cut_windows(x, ceil, *geometry, [1]))


def _gelu(x: Tensor, approximate: str) -> Tensor | None:
    if approximate == "none":
        return None
    return x * (torch.tanh((x + x.pow(3) * 0.044715) * math.sqrt(2 / math.pi)) + 1) * 0.5


def _elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor | None:
    return functional.elu(x, alpha) * scale if scale != 1 == input_scale else None


def _copy(x: Tensor, dtype: torch.dtype | None, *_: Any) -> Tensor | None:
    return x.ne(0) if dtype == torch.bool != x.dtype else None


def _not(x: Tensor) -> Tensor | None:
    return x.eq(0) if x.dtype == torch.bool else None


def _minimum(x: Tensor, *rest: Any) -> Tensor | None:
    return None if rest and isinstance(rest[0], Tensor) else -(-x).amax(*rest)


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor | None:
    """Integer tensors that index neighbouring axes, as one selection along those axes merged."""
    used = {axis: index for axis, index in enumerate(indices) if index is not None}
    first, last = min(used), max(used)
    if len(used) <= last - first or any(index.dtype == torch.bool for index in used.values()):
        return None
    merged: Any = 0
    for axis, index in used.items():
        merged = merged * x.shape[axis] + torch.where(index < 0, index + x.shape[axis], index)
    chosen = x.flatten(first, last).index_select(first, merged.flatten())
    return chosen.reshape(*x.shape[:first], *merged.shape, *x.shape[last + 1 :])


def _gather(x: Tensor, axis: int, index: Tensor, _: bool) -> Tensor | None:
    """Only with one list of indices, which is expanded along all other axes."""
    index, rest = index.movedim(axis, -1), x.movedim(axis, -1).shape[:-1]
    strides = [stride for stride, n in zip(index.stride(), rest, strict=False) if n > 1]
    if index.shape[:-1] != rest or any(strides):
        return None
    return x.index_select(axis, index[(0,) * len(rest)])


def _unfold(x: Tensor, *geometry: Sequence[int]) -> Tensor:
    kernel, dilation, padding, stride = geometry
    x = functional.pad(x, [padding[1], padding[1], padding[0], padding[0]])
    rows, columns = (
        [slice(tap * d, n - (k - 1 - tap) * d, s) for tap in range(k)]
        for n, k, d, s in zip(x.shape[-2:], kernel, dilation, stride, strict=True)
    )
    taps = torch.stack([x[..., row, column] for row in rows for column in columns], -3)
    return taps.flatten(-2).flatten(-3, -2)


def _flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in axes:
        x = torch.cat(x.split(1, axis)[::-1], axis)
    return x


REWRITES: dict[str, Callable[..., Any]] = {
    "t": lambda x: _transpose(x, 0, -1),
    "transpose": _transpose,
    "select": lambda x, axis, index: x.narrow(axis, index, 1).squeeze(axis),
    "expand": lambda x, to, _: _with_rank(x, len(to)).expand(to) if len(to) > x.ndim else None,
    "split_with_sizes": _split,
    "repeat": _repeat,
    "flip": _flip,
    "index": _index,
    "gather": _gather,
    "im2col": _unfold,
    "addmm": lambda y, a, b, beta, alpha: _scaled(a.mm(b), alpha) + _scaled(y, beta),
    "add": lambda x, y, alpha: None if alpha == 1 else x + y * alpha,
    "sub": lambda x, y, alpha: None if alpha == 1 else x - y * alpha,
    "reciprocal": lambda x: x.pow(-1.0),
    "rsqrt": lambda x: x.pow(-0.5),
    "log1p": lambda x: (x + 1).log(),
    "expm1": lambda x: x.exp() - 1,
    "sign": lambda x: x.gt(0).to(x.dtype) - x.lt(0).to(x.dtype),
    "clamp": _clamp,
    "softplus": lambda x, beta, _: None if beta == 1 else functional.softplus(x * beta) / beta,
    "elu": _elu,
    "gelu": _gelu,
    "lt": lambda x, y: (-x.double()).gt(-y),
    "le": lambda x, y: x.gt(y).eq(0),
    "ge": lambda x, y: x.lt(y).eq(0),
    "ne": lambda x, y: x.eq(y).eq(0),
    "logical_not": lambda x: x.eq(0),
    "bitwise_not": _not,
    "_to_copy": _copy,
    "min": _minimum,
    "amin": _minimum,
    "var": _variance,
    "var_mean": lambda x, axes, *rest: (_variance(x, axes, *rest), x.mean(axes, rest[-1])),
    "convolution": _convolution,
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "max_pool2d_with_indices": _max_pool,
    "avg_pool2d": _average_pool,
    **{f"_adaptive_avg_pool{rank}d": partial(_adaptive, torch.mean) for rank in (2, 3)},
    **{f"adaptive_max_pool{rank}d": partial(_adaptive, torch.amax) for rank in (2, 3)},
}
