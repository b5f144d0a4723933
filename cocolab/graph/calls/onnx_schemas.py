"""What ONNX says about an operator's inputs and attributes at one opset."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from onnx import AttributeProto, defs, helper

OLDEST_OPSET = 7  # before that, arithmetic did not broadcast as numpy does
NEWEST_OPSET = defs.onnx_opset_version()
DEFAULT_DOMAINS = ("", "ai.onnx")


@dataclass(frozen=True)
class Schema:
    """The parts of an `OpSchema` that are needed for every node, in a form that is quick to use."""

    inputs: tuple[str, ...]
    variadic: bool  # whether the last input takes all that remain
    input_counts: range
    output_counts: range
    kinds: dict[str, Any]  # each attribute's `AttributeProto` type
    defaults: dict[str, Any]  # None where there is none
    required: tuple[str, ...]  # inputs and attributes


@cache
def schema_of(op_type: str, opset: int) -> Schema | None:
    try:
        schema = defs.get_schema(op_type, opset)
    except defs.SchemaError:
        return None
    option, inputs = defs.OpSchema.FormalParameterOption, schema.inputs
    attributes: dict[str, Any] = schema.attributes
    return Schema(
        inputs=tuple(formal.name for formal in inputs),
        variadic=bool(inputs) and inputs[-1].option == option.Variadic,
        input_counts=range(schema.min_input, schema.max_input + 1),
        output_counts=range(schema.min_output, schema.max_output + 1),
        kinds={name: attribute.type.value for name, attribute in attributes.items()},
        defaults={name: plain(attribute.default_value) for name, attribute in attributes.items()},
        required=(
            *(formal.name for formal in inputs if formal.option == option.Single),
            *(name for name, attribute in attributes.items() if attribute.required),
        ),
    )


def plain(attribute: AttributeProto) -> Any:
    """An attribute's value, with text as `str`. Tensors and graphs stay protos."""
    if attribute.type == AttributeProto.STRING:
        return attribute.s.decode(errors="replace")
    if attribute.type == AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in attribute.strings]
    return helper.get_attribute_value(attribute) if attribute.type else None
