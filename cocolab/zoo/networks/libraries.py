"""What is alike in loading a network from timm and from torchvision."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cocolab.errors import Error, FileError, InputError
from cocolab.zoo.networks import checkpoints
from cocolab.zoo.networks.checkpoints import State

UNTRAINED = "untrained"  # stands in a name where that of published weights would


@contextmanager
def library(package: str, wanted: str) -> Iterator[Any]:
    """Imports an optional package. Its random weights repeat, and leave torch's generator alone."""
    try:
        module = importlib.import_module(package)
    except ImportError as error:
        raise InputError(
            f"Loading {wanted} needs {package}. Install cocolab with its `{package}` extra."
        ) from error
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"Loading {wanted} needs {package}, which cannot be imported ({error!s:.100}). "
            f"Install the torchvision that was built for torch {torch.__version__}."
        ) from error
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield module
    except Error:
        raise
    except Exception as error:  # It passes on the errors of many other libraries.
        cause = str(error).strip().partition("\n")[0]
        raise FileError(
            f"{package} cannot load {wanted} ({type(error).__name__}: {cause:.200}). If the "
            "weights cannot be fetched, give a checkpoint as weights."
        ) from error


def from_checkpoint(
    build: Callable[..., nn.Module], state: State, path: Path
) -> tuple[nn.Module, int | None]:
    """The network with these weights, and their number of classes if that is not the usual one."""
    model = build()
    saved = {checkpoints.plain_name(name): x for name, x in checkpoints.apply_masks(state).items()}
    # A fine-tuned network has its own number, which its last layer shows.
    other_rows = [
        len(found)
        for name, own in model.named_parameters()
        if (found := saved.get(checkpoints.plain_name(name))) is not None
        if found.ndim > 1 and found.shape[1:] == own.shape[1:] and len(found) != len(own)
    ]
    classes = other_rows[-1] if other_rows else None
    model = model if classes is None else build(num_classes=classes)
    checkpoints.load_into(model, state, path)
    return model, classes
