"""How numbers lie in a device's memory, and how a kernel reads and writes them."""

from dataclasses import dataclass

import numpy as np

from cocolab.measure.agreement import TOLERANCE

DTYPES: dict[str, np.dtype] = {"float": np.dtype(np.float32), "half": np.dtype(np.float16)}
TOLERANCES = {"float": TOLERANCE, "half": 2e-2}  # of the largest output


@dataclass(frozen=True)
class Numbers:
    """The types in which numbers are stored and computed.

    Any device can store halves. Only one with `cl_khr_fp16` can compute with them.
    """

    stored: str = "float"
    computed: str = "float"

    @property
    def dtype(self) -> np.dtype:
        return DTYPES[self.stored]

    @property
    def in_float(self) -> "Numbers":
        return Numbers(self.stored, "float")

    def vector(self, width: int) -> str:
        return self.computed + _suffix(width)

    def load(self, pointer: str, at: str, width: int = 1) -> str:
        if self.stored != self.computed:
            return f"vload_half{_suffix(width)}(0, {pointer} + {at})"
        return f"vload{width}(0, {pointer} + {at})" if width > 1 else f"{pointer}[{at}]"

    def store(self, floats: str, pointer: str, at: str, width: int = 1) -> str:
        if self.stored == "half":
            return f"vstore_half{_suffix(width)}({floats}, 0, {pointer} + {at});"
        if width > 1:
            return f"vstore{width}({floats}, 0, {pointer} + {at});"
        return f"{pointer}[{at}] = {floats};"

    def as_floats(self, value: str, width: int) -> str:
        return value if self.computed == "float" else f"convert_float{_suffix(width)}({value})"


def _suffix(width: int) -> str:
    return str(width) if width > 1 else ""
