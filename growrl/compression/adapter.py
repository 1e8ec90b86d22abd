"""A foreign network, made to take what the environment returns and to give action values."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from growrl.errors import SettingError
from growrl.surgery.analysis.calling import tensors_in

Statistics = tuple[Tensor, Tensor, float]
"""The mean and the standard deviation of observations, and where normalised ones are clipped."""

# As in Stable-Baselines3's VecNormalize.
_VARIANCE_FLOOR, _CLIP = 1e-8, 10.0


class Adapter(nn.Module):
    """Of several outputs the first counts, such as a policy's logits before its critic's value."""

    def __init__(
        self,
        net: nn.Module,
        dtype: torch.dtype,
        channels_first: bool = False,
        scale: int = 1,
        statistics: Statistics | None = None,
    ) -> None:
        super().__init__()
        self.net, self.dtype, self.statistics = net, dtype, statistics
        self.channels_first, self.scale = channels_first, scale

    def forward(self, observations: Tensor) -> Tensor:
        x = observations.to(self.dtype)
        if self.statistics:
            mean, deviation, clip = self.statistics
            x = ((x - mean) / deviation).clamp(-clip, clip).to(self.dtype)
        x = x.movedim(-1, 1).contiguous() if self.channels_first else x
        outputs = self.net(x if self.scale == 1 else x / self.scale)
        first = outputs[0] if isinstance(outputs, tuple | list) else outputs
        values: Tensor = tensors_in(getattr(first, "logits", first))[0]
        return values.float()

    def describe(self) -> str:
        parts = [str(self.dtype).removeprefix("torch."), *["channels first"] * self.channels_first]
        return ", ".join(parts + [f"divided by {self.scale}"] * (self.scale != 1))


def adapters(net: nn.Module, example: Tensor, statistics: Statistics | None) -> Iterator[Adapter]:
    """Each usual way to feed `net` observations like `example`, the plainest first."""
    floats = next((p.dtype for p in net.parameters() if p.is_floating_point()), torch.float32)
    scales = (1, 255) if example.dtype == torch.uint8 and not statistics else (1,)
    for channels_first in (False, True)[: 1 + (example.ndim == 4)]:
        for scale in scales:
            yield Adapter(net, floats, channels_first, scale, statistics)
        if example.dtype != floats and not statistics:
            yield Adapter(net, example.dtype, channels_first)


def read_statistics(path: Path, shape: tuple[int, ...]) -> Statistics:
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays: dict[str, Any] = dict(file)
        mean, variance = (torch.tensor(np.broadcast_to(arrays[k], shape)) for k in ("mean", "var"))
        return mean, (variance + _VARIANCE_FLOOR).sqrt(), float(arrays.get("clip", _CLIP))
    except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile):
        cause = f"{path} is not a .npz file with a `mean` and a `var` of the shape {shape}."
        fix = "Write one with numpy.savez(path, mean=..., var=...); a pickle is never read."
        raise SettingError("statistics", cause, fix) from None
