"""What `wrap` leaves on a network, and how to put a network back exactly as it was."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from growrl.errors import GrowrlError

ATTRIBUTE = "_growrl"
Convention = Literal["single", "args", "kwargs"]
Seed = int | torch.Generator | None


@dataclass
class Wrapping:
    """Kept on the network as a plain attribute, so that it is in no `state_dict`."""

    example: Any
    convention: Convention
    dtype: torch.dtype
    warned: set[tuple[str, str]] = field(default_factory=set)
    action_values: Callable[[Any], Tensor] | None = None
    """Maps the network's outputs to [states, actions], where they are something else."""
    train_state: Any = None
    """The `TrainState` that keeps followers and an optimizer in step with the network."""
    compiled_descent: Any = None
    """A `Descent` that takes the steps of distillation faster than torch does."""
    held: dict[nn.Parameter, Tensor | None] = field(default_factory=dict)
    """The held elements of each parameter that is held still; None for all of them."""

    def __reduce__(self) -> tuple[Any, ...]:
        kept = self.example, self.convention, self.dtype, self.warned, self.action_values
        return _unpickled, (list(self.held), *kept)


def _unpickled(held: list[nn.Parameter], *fields: Any) -> Wrapping:
    """A deep or pickled copy is untracked, so nothing would ever release what is held in it."""
    for parameter in held:
        parameter.requires_grad = True
    return Wrapping(*fields)


def is_wrapped(net: nn.Module) -> bool:
    """Whether `wrap` has been called on this network, or on the one that it is a copy of."""
    return isinstance(getattr(net, ATTRIBUTE, None), Wrapping)


def wrapping_of(net: nn.Module) -> Wrapping:
    """The network's wrapping. A bare network is an error."""
    if not is_wrapped(net):
        raise GrowrlError(
            f"This {type(net).__name__} is not wrapped. Call growrl.wrap(net, example_input) first."
        )
    wrapping: Wrapping = getattr(net, ATTRIBUTE)
    return wrapping


def remember_tables(tables: Iterable[Any]) -> Callable[[], None]:
    """A function that gives each of these dicts its present content back."""
    saved = [(table, table.copy()) for table in tables]

    def put_back() -> None:
        for table, content in saved:
            table.clear()
            table.update(content)

    return put_back


def remember(net: nn.Module, *, weights: bool) -> Callable[[], None]:
    """A function that puts every module back as it is now, with the very same tensor objects.

    The values of buffers are always saved, since a forward pass may change them. Those of
    parameters, which only training and operations write to, are saved if `weights` is set.
    """
    # A lazy layer takes its shapes on its first run, which cannot be undone.
    modules = [m for m in net.modules() if not hasattr(m, "_initialize_hook")]
    put_modules_back = remember_tables(
        table for m in modules for table in (vars(m), m._parameters, m._buffers, m._modules)
    )
    flags = [(p, p.requires_grad, p.grad) for p in net.parameters()]
    tensors = [*net.buffers(), *(net.parameters() if weights else ())]
    values = [(tensor, tensor.detach().clone()) for tensor in tensors if not is_lazy(tensor)]

    def put_back() -> None:
        put_modules_back()
        for parameter, requires_grad, grad in flags:
            parameter.requires_grad, parameter.grad = requires_grad, grad
        for tensor, value in values:
            # Through `.data`, so that a backward pass that the caller has pending stays valid.
            tensor.data.copy_(value)

    return put_back


@contextmanager
def borrowed(net: nn.Module) -> Iterator[None]:
    """Undo, on leaving, all but writes into parameters: structure, mode, buffers, attributes."""
    put_back = remember(net, weights=False)
    try:
        yield
    finally:
        put_back()


@contextmanager
def savepoint(net: nn.Module, *, weights: bool = True) -> Iterator[None]:
    """If the block raises, put the network back as it is now."""
    put_back = remember(net, weights=weights)
    try:
        yield
    except BaseException:
        put_back()
        raise


@contextmanager
def seeded(net: nn.Module, seed: int) -> Iterator[None]:
    """Give dropout and noisy layers their own random numbers, and leave the caller's alone."""
    devices = sorted({p.device.index for p in net.parameters() if p.is_cuda})
    with torch.random.fork_rng(devices=devices, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for device in devices:
            torch.cuda.default_generators[device].manual_seed(seed)
        yield


@contextmanager
def observing(net: nn.Module, *, grad: bool = False, seed: int = 0) -> Iterator[None]:
    """Run the network in eval mode, repeatably, and leave no trace on it."""
    with autograd(grad), borrowed(net), seeded(net, seed), in_mode(net, training=False):
        yield


@contextmanager
def in_mode(net: nn.Module, *, training: bool | None) -> Iterator[None]:
    """Switch to train or eval mode, or neither, and afterwards give each module its mode back."""
    modes = {module: module.training for module in net.modules()}
    try:
        for module, mode in modes.items():
            module.training = mode if training is None else training
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def autograd(enabled: bool) -> Iterator[None]:
    """Switch gradients on or off, whether the caller is under `no_grad` or `inference_mode`."""
    with torch.inference_mode(False), torch.set_grad_enabled(enabled):
        yield


def generator_from(seed: Seed) -> torch.Generator:
    """A CPU generator of its own for one operation, so that results match across devices."""
    if seed is None or isinstance(seed, torch.Generator):
        seed = draw_seed(seed)
    if isinstance(seed, bool) or not hasattr(seed, "__index__") or not 0 <= seed < 2**64:
        raise GrowrlError(f"seed must be a whole number from 0 up, or a generator, not {seed!r}.")
    return torch.Generator().manual_seed(int(seed))


def draw_seed(generator: torch.Generator | None) -> int:
    """A seed from `generator`, or from torch's global one."""
    device = generator.device if generator else "cpu"
    return int(torch.randint(2**62, (), generator=generator, device=device))
