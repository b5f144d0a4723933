"""Lets Numba code treat an integer as the address of an array."""

from typing import Any

from numba import types
from numba.extending import intrinsic


def _pointer_to(element: Any) -> Any:
    pointer = types.CPointer(element)

    def cast(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return intrinsic(lambda _typing, address: (pointer(types.int64), cast))


floats_at = _pointer_to(types.float32)
integers_at = _pointer_to(types.int64)
