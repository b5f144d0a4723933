"""An ONNX file on disk, and the weights that it keeps beside it."""

import math
import os
from pathlib import Path, PureWindowsPath

import torch
from google.protobuf.message import DecodeError
from onnx import ModelProto, SparseTensorProto, TensorProto
from torch import Tensor

from cocolab.errors import FileError, FormatError
from cocolab.graph.calls.onnx_protos import tensor_of
from cocolab.graph.calls.references.dtypes import dtype_of
from cocolab.graph.limits import MOST_COMPUTED_BYTES, refuse_huge_tensor
from cocolab.graph.node import TensorType

_LFS_POINTER = b"version https://git-lfs"
_LFS_ADVICE = "is a git-LFS pointer, not the file itself: fetch that with `git lfs pull`."


def load_model(path: Path) -> ModelProto:
    """The model in the file, without its external data."""
    try:
        _check_is_file(path)
        content = path.read_bytes()
    except FileError:
        raise
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from None
    if not content:
        raise FormatError(f"{path} is empty.")
    if content.startswith(_LFS_POINTER):
        raise FormatError(f"{path} {_LFS_ADVICE}")
    try:
        model = ModelProto.FromString(content)
    except DecodeError:
        raise FormatError(f"{path} is not an ONNX model, or is corrupt or cut short.") from None
    if not model.HasField("graph"):
        raise FormatError(f"{path} is not an ONNX model: it holds no graph.")
    return model


def load_tensor(proto: TensorProto | SparseTensorProto, model: Path | None) -> Tensor:
    """A dense tensor's values, wherever the model at that path keeps them."""
    if isinstance(proto, SparseTensorProto):
        return _dense(proto, load_tensor(proto.values, model), load_tensor(proto.indices, model))
    if model is None or proto.data_location != TensorProto.EXTERNAL:
        return tensor_of(proto)
    return tensor_of(proto, _external_bytes(proto, model))


def _dense(proto: SparseTensorProto, values: Tensor, indices: Tensor) -> Tensor:
    kind = TensorType(tuple(proto.dims), values.dtype)
    refuse_huge_tensor(proto.values.name, kind, MOST_COMPUTED_BYTES)
    try:
        dense = torch.zeros(list(proto.dims), dtype=values.dtype)
        if indices.dim() == 1:
            dense.view(-1)[indices] = values
        else:
            dense[indices.unbind(1)] = values
    except (IndexError, RuntimeError):
        name, shape = proto.values.name, list(proto.dims)
        raise FormatError(f"The sparse tensor {name!r} does not fit {shape}.") from None
    return dense


def _external_bytes(proto: TensorProto, model: Path) -> bytearray:
    entries, owner = {entry.key: entry.value for entry in proto.external_data}, repr(proto.name)
    size = math.prod(proto.dims) * dtype_of(proto.data_type, f"Tensor {owner}").itemsize
    try:
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
    except ValueError:
        raise FormatError(f"The offset or length of tensor {owner} is not a number.") from None
    if offset < 0 or length < 0 or length != size:
        raise FormatError(
            f"Tensor {owner} needs {size} bytes, but has length {length} at offset {offset}."
        )
    try:
        path = _beside(model, entries.get("location", ""))
        _check_is_file(path)
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise FormatError(f"{path} {_LFS_ADVICE}")
            if offset + length > file.seek(0, os.SEEK_END):
                raise FormatError(f"{path} is cut short: it ends before tensor {owner} does.")
            file.seek(offset)
            content = bytearray(length)
            file.readinto(content)
    except FileError:
        raise
    except OSError as error:
        raise FileError(f"Cannot read the data of tensor {owner}: {error}.") from None
    return content


def _beside(model: Path, location: str) -> Path:
    """The file that a model names, which must not let it read any other file on the machine."""
    written = PureWindowsPath(location)  # which knows both kinds of slash, and drives
    if location and "\0" not in location and not written.anchor and ".." not in written.parts:
        path = model.parent / location
        target, true_model = Path(os.path.realpath(path)), model.resolve()
        # In Hugging Face's cache, a model and its data are both links into one folder of blobs.
        among_blobs = true_model.parent.name == "blobs" and target.parent == true_model.parent
        if among_blobs or target.is_relative_to(model.parent.resolve()):
            return path
    raise FormatError(f"The external data {location!r} is not inside the folder of {model}.")


def _check_is_file(path: Path) -> None:
    if path.is_dir():
        raise FileError(f"{path} is a directory, not a file.")
    if not path.is_file():  # reading a pipe or a device might never end
        problem = "is not an ordinary file" if path.exists() else "does not exist"
        raise FileError(f"{path} {problem}.")
