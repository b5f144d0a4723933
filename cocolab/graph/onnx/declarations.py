"""The shapes and types that an ONNX graph declares for its inputs and outputs."""

import itertools
from collections import Counter
from collections.abc import Iterable

import torch
from onnx import ModelProto, TensorShapeProto, ValueInfoProto, shape_inference

from cocolab.errors import FormatError, InputError
from cocolab.graph.calls.references.dtypes import dtype_of
from cocolab.graph.inputs import AGAIN, Free, Input

Declaration = tuple[tuple[int | str | None, ...] | None, torch.dtype | None]

# Exporters write these for any size that they do not know, so two of them need not be equal.
_PLACEHOLDERS = {"", "?", "*", "-1", "none", "null", "unk", "unknown", "dynamic"}


def declaration_of(value: ValueInfoProto) -> Declaration:
    """The shape and element type, with None for whatever is left open or is not a tensor's."""
    tensor = value.type.tensor_type
    shape = tuple(map(_side, tensor.shape.dim)) if tensor.HasField("shape") else None
    return shape, dtype_of(tensor.elem_type, repr(value.name)) if tensor.elem_type else None


def _side(dim: TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if dim.dim_param.strip().lower() in _PLACEHOLDERS else dim.dim_param


def interface_of(
    model: ModelProto, inputs: Iterable[ValueInfoProto]
) -> tuple[tuple[Input, ...], tuple[Input, ...]]:
    """Read the declarations of these inputs, and of the model's outputs."""
    inputs, outputs = list(inputs), list(model.graph.output)
    if not outputs:
        raise FormatError("The model has no outputs.")
    if not all(output.type.WhichOneof("value") for output in outputs):
        # An inner value that somebody has added to the outputs often has only its name.
        outputs = list(shape_inference.infer_shapes(model).graph.output)
    taken = {dim.dim_param for v in inputs + outputs for dim in v.type.tensor_type.shape.dim}
    unnamed = (symbol for n in itertools.count() if (symbol := f"?{n}") not in taken)

    uses: Counter[tuple[str, str]] = Counter()

    def free(title: str | None, role: str) -> Free:
        """Make a free dimension with its own symbol, as runtimes let those of one name differ."""
        if not title:
            return Free(next(unnamed))
        uses[role, title] += 1
        return Free(title + AGAIN * (uses[role, title] - 1))

    def described(value: ValueInfoProto, role: str, name: str) -> Input:
        kind = value.type.WhichOneof("value")
        if kind not in (None, "tensor_type"):
            kind = kind.removesuffix("_type").replace("_", " ")
            raise InputError(
                f"{role} {value.name!r} is of {kind} type: only tensors are supported."
            )
        sides, dtype = declaration_of(value)
        if dtype is None:
            raise FormatError(f"{role} {value.name!r} declares no type.")
        if sides is None:
            return Input(name, None, dtype)
        shape = (side if isinstance(side, int) else free(side, role) for side in sides)
        return Input(name, tuple(shape), dtype)

    return (
        tuple(described(value, "Input", f"%{value.name}") for value in inputs),
        tuple(described(value, "Output", value.name) for value in outputs),
    )
