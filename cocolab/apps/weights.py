"""An application's file: its dense and its pruned network, as safetensors."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from cocolab.apps.training.settings import SETTINGS
from cocolab.errors import FileError, FormatError, InputError
from cocolab.support.files import write_whole

FORMAT, VERSION, SUFFIX = "cocolab-app", 1, ".safetensors"
BUNDLED = Path(__file__).parent / "bundled"


def write(path: Path, name: str, networks: Mapping[str, nn.Module]) -> None:
    tensors = {
        f"{form}.{key}": _stored(tensor)
        for form, network in networks.items()
        for key, tensor in network.state_dict().items()
    }
    write_whole(path, save(tensors, {"format": FORMAT, "version": str(VERSION), "app": name}))


def _stored(tensor: Tensor) -> Tensor:
    """Filters take half the room in float16, and lose nothing that shows."""
    dtype = torch.float16 if tensor.ndim == 4 else tensor.dtype
    return tensor.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


def read(path: Path, name: str, *, pruned: bool) -> nn.Module:
    prefix = "pruned." if pruned else "dense."
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            _check(header, path, name)
            keys = [key for key in file.keys() if key.startswith(prefix)]  # noqa: SIM118
            with torch.random.fork_rng(devices=[]):
                network = SETTINGS[name].network()
            network.load_state_dict({k.removeprefix(prefix): file.get_tensor(k) for k in keys})
    except (SafetensorError, RuntimeError) as error:
        raise FormatError(f"{path} is damaged, or is no safetensors file.") from error
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error}") from error
    return network.eval()


def _check(header: Mapping[str, str], path: Path, name: str) -> None:
    if header.get("format") != FORMAT:
        raise FormatError(
            f"{path} was not written by `cocolab app train`. For a network of your own, give the "
            "module, an .onnx file or file.py:factory."
        )
    if header.get("version") != str(VERSION):
        raise FormatError(f"{path} is of version {header.get('version')}. Upgrade cocolab.")
    if header.get("app") != name:
        raise InputError(f"{path} was trained for {header.get('app')!r}, not for {name!r}.")
