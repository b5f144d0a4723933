"""What makes training fast on this machine, and safe to interrupt."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from cocolab.errors import InputError
from cocolab.graph.pytorch.modules import plain_copy
from cocolab.pruning.inputs import Inputs, run, tensors_in
from cocolab.support.options import shown
from cocolab.support.torch_private import cpu_has_bfloat16


def usable_device(name: Any) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (AssertionError, ImportError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"device={shown(name)} cannot be used here: {reason:.200}") from error
    return device


def bfloat16_is_faster(model: nn.Module, device: torch.device) -> bool:
    """Whether the device has instructions for bfloat16. Emulated, it is several times slower."""
    # Under autocast, torch's recurrent layers refuse some processors and some mixtures of types.
    if any(isinstance(part, nn.RNNBase | nn.RNNCellBase) for part in model.modules()):
        return False
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    # Every processor with AMX has these instructions too.
    return device.type == "cpu" and cpu_has_bfloat16()


def working_copy(model: nn.Module, inputs: Inputs) -> nn.Module:
    """A copy on the inputs' device, in float32 at least, with channels last if it allows that."""
    copy = plain_copy(model).to(tensors_in(inputs)[0].device)
    if any(weight.dtype in (torch.float16, torch.bfloat16) for weight in copy.parameters()):
        copy.float()  # small steps would be rounded away
    filters = [weight for weight in copy.parameters() if weight.ndim == 4]
    for weight in filters:
        weight.data = weight.data.to(memory_format=torch.channels_last)
    try:
        with torch.no_grad():
            run(copy, inputs)
    except RuntimeError:  # it calls .view on a picture
        for weight in filters:
            weight.data = weight.data.clone(memory_format=torch.contiguous_format)
    return copy


@contextmanager
def denormals_flushed() -> Iterator[None]:
    """Flushes denormals to zero. They are slow, and a pruned weight's momentum decays to them."""
    flushed_before = bool(torch.tensor(1e-30) * 1e-10 == 0)  # torch has no way to ask
    # Threads inherit the mode, so torch's must be started before it is set or they would keep it.
    torch.ones(2**17).sum()
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(flushed_before)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C until the block ends. Only the main thread receives it."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received = []
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if received:
        handler(*received[0])
