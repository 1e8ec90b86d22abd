"""Operations that the graph lacks, written with those that it has.

Each function takes the operation's arguments in the order of torch's schema and changes none of
them. It returns None for a case that it does not cover.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _transpose(x: Tensor, first: int, second: int) -> Tensor:
    axes = list(range(x.ndim))
    axes[first], axes[second] = axes[second], axes[first]
    return x.permute(axes)


def _split(x: Tensor, sizes: int | Sequence[int], axis: int) -> list[Tensor]:
    if isinstance(sizes, int):
        sizes = [min(sizes, x.shape[axis] - start) for start in range(0, x.shape[axis], sizes)]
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


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    def per_channel(tensor: Tensor) -> Tensor:
        return tensor.reshape(-1, *[1] * trailing) if trailing else tensor

    x = x if weight is None else x * per_channel(weight)
    return x if bias is None else x + per_channel(bias)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor | None:
    if bias is None:
        return None
    return _affine(torch.convolution(x, weight, None, *rest), None, bias, x.ndim - 2)


def _layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Tensor | None:
    if weight is bias is None:
        return None
    return _affine(functional.layer_norm(x, shape, eps=eps), weight, bias)


def _group_norm(x: Tensor, weight: Any, bias: Any, *rest: Any) -> Tensor | None:
    if weight is bias is None:
        return None
    return _affine(functional.group_norm(x, rest[-2], eps=rest[-1]), weight, bias, x.ndim - 2)


def _batch_norm(x: Tensor, *arguments: Any) -> Tensor:
    weight, bias, mean, variance, from_batch, _, eps = arguments
    if from_batch:
        axes = [0, *range(2, x.ndim)]
        x = (x - x.mean(axes, True)) / (_variance(x, axes, 0, True) + eps).sqrt()
    else:
        x = _affine(_affine(x, None, -mean, x.ndim - 2), (variance + eps).rsqrt(), None, x.ndim - 2)
    return _affine(x, weight, bias, x.ndim - 2)


def _variance(x: Tensor, axes: Any, correction: float | None, keep: bool) -> Tensor:
    count = math.prod(x.shape[axis] for axis in axes or range(x.ndim))
    correction = 1 if correction is None else correction
    spread = (x - x.mean(axes, True)).pow(2).mean(axes, keep)
    return _scaled(spread, count / (count - correction))


def _adaptive(pool: Callable[..., Tensor], x: Tensor, sizes: Sequence[int]) -> Tensor | None:
    pairs = list(zip(x.shape[-2:], sizes, strict=True))
    return None if any(n % size for n, size in pairs) else pool(x, [n // size for n, size in pairs])


def _norm(x: Tensor, order: float, axes: Any, keep: bool, *_: Any) -> Tensor | None:
    return x.abs().pow(order).sum(axes, keep).pow(1 / order) if 0 < order < math.inf else None


def _weight_norm(direction: Tensor, length: Tensor, axis: int) -> Tensor:
    others = [other for other in range(direction.ndim) if other != axis]
    return direction * length / direction.pow(2).sum(others, True).sqrt()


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


def _lstm_layer(steps: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    weight_ih, weight_hh, bias_ih, bias_hh, hidden, cell, reverse, *_, has_biases = arguments[:12]
    biases = (bias_ih, bias_hh) if has_biases else (None, None)
    order, outputs = -1 if reverse else 1, []
    for drive in functional.linear(steps, weight_ih, biases[0]).unbind()[::order]:
        gates = drive + functional.linear(hidden, weight_hh, biases[1])
        admit, forget, candidate, emit = gates.chunk(4, -1)
        cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
        hidden = emit.sigmoid() * cell.tanh()
        outputs.append(hidden)
    return torch.stack(outputs[::order]), hidden, cell


def _attention(query: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> Tensor:
    _, is_causal, mask, scale = arguments
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        mask = scores.new_full(scores.shape[-2:], -math.inf).triu(1)
    return torch.softmax(scores if mask is None else scores + mask, -1) @ value


def _flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in axes:
        x = torch.cat(x.split(1, axis)[::-1], axis)
    return x


def _log_sum_exp(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return (x - x.amax(axes, True)).exp().sum(axes, keep).log() + x.amax(axes, keep)


REWRITES: dict[str, Callable[..., Any]] = {
    "t": lambda x: _transpose(x, 0, -1),
    "transpose": _transpose,
    "select": lambda x, axis, index: x.narrow(axis, index, 1).squeeze(axis),
    "unbind": lambda x, axis: [x.select(axis, index) for index in range(x.shape[axis])],
    "stack": lambda parts, axis: torch.cat([part.unsqueeze(axis) for part in parts], axis),
    "split": _split,
    "unsafe_split": _split,
    "split_with_sizes": _split,
    "expand": lambda x, to, _: _with_rank(x, len(to)).expand(to) if len(to) > x.ndim else None,
    "repeat": _repeat,
    "flip": _flip,
    "dot": lambda x, y: (x * y).sum(),
    "vdot": lambda x, y: (x * y).sum(),
    "addmm": lambda y, a, b, beta, alpha: _scaled(a.mm(b), alpha) + _scaled(y, beta),
    "baddbmm": lambda y, a, b, beta, alpha: _scaled(a.bmm(b), alpha) + _scaled(y, beta),
    "mv": lambda matrix, vector: matrix.mm(vector.unsqueeze(1)).squeeze(1),
    "addcmul": lambda x, a, b, value: x + _scaled(a * b, value),
    "add": lambda x, y, alpha: None if alpha == 1 else x + y * alpha,
    "sub": lambda x, y, alpha: None if alpha == 1 else x - y * alpha,
    "rsub": lambda x, y, alpha: -_scaled(x, alpha) + y,
    "reciprocal": lambda x: x.pow(-1.0),
    "rsqrt": lambda x: x.pow(-0.5),
    "log1p": lambda x: (x + 1).log(),
    "expm1": lambda x: x.exp() - 1,
    "sign": lambda x: x.gt(0).to(x.dtype) - x.lt(0).to(x.dtype),
    "clamp": _clamp,
    "hardtanh": _clamp,
    "hardsigmoid": lambda x: (x / 6 + 0.5).clamp(0, 1),
    "hardswish": lambda x: x * functional.hardsigmoid(x),
    "mish": lambda x: x * functional.softplus(x).tanh(),
    "softplus": lambda x, beta, _: None if beta == 1 else functional.softplus(x * beta) / beta,
    "log_sigmoid_forward": lambda x: -functional.softplus(-x),
    "celu": lambda x, alpha: functional.elu(x / alpha) * alpha,
    "glu": lambda x, axis: x.chunk(2, axis)[0] * x.chunk(2, axis)[1].sigmoid(),
    "elu": _elu,
    "gelu": _gelu,
    "_prelu_kernel": lambda x, slope: x.relu() + slope * x.clamp_max(0),
    "lt": lambda x, y: (-x.double()).gt(-y),
    "le": lambda x, y: x.gt(y).eq(0),
    "ge": lambda x, y: x.lt(y).eq(0),
    "ne": lambda x, y: x.eq(y).eq(0),
    "logical_not": lambda x: x.eq(0),
    "bitwise_not": _not,
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x),
    "_to_copy": _copy,
    "min": _minimum,
    "amin": _minimum,
    "logsumexp": _log_sum_exp,
    "var": _variance,
    "std": lambda *arguments: _variance(*arguments).sqrt(),
    "linalg_vector_norm": _norm,
    "_weight_norm_interface": _weight_norm,
    "mkldnn_rnn_layer": _lstm_layer,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "convolution": _convolution,
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "_adaptive_avg_pool2d": lambda x, sizes: _adaptive(functional.avg_pool2d, x, sizes),
    "adaptive_max_pool2d": lambda x, sizes: _adaptive(functional.max_pool2d, x, sizes),
}
