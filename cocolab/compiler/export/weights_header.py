"""The header of a weights file, by which it is known to be whole and to suit the code."""

import hashlib
import struct
import zlib
from typing import NamedTuple

from cocolab.runtime.memory import ALIGNMENT, aligned

WEIGHTS_VERSION = 1
WEIGHTS_START = ALIGNMENT  # in the file

_FIELDS = struct.Struct("<8sIIQQ")


def with_margins(weights: bytes | bytearray) -> bytes:
    """What follows the header. The file is used where it is mapped, so zeros align the weights,
    and leave room for a vector's load to pass their end."""
    after = aligned(len(weights)) - len(weights) + ALIGNMENT
    return b"".join([bytes(WEIGHTS_START - _FIELDS.size), weights, bytes(after)])


class WeightsHeader(NamedTuple):
    """The first bytes of a weights file. The C source holds a copy, to compare with."""

    magic: bytes
    version: int
    checksum: int
    export_id: int
    size: int

    @classmethod
    def of(cls, weights: bytes, code: str) -> "WeightsHeader":
        """Make the header. `code` is all else that the weights must agree with."""
        digest = hashlib.sha256(weights)
        digest.update(code.encode())
        export_id = int.from_bytes(digest.digest()[:8])
        return cls(b"COCOLABW", WEIGHTS_VERSION, zlib.crc32(weights), export_id, len(weights))

    @property
    def identity(self) -> str:
        return f"{self.export_id:016x}"

    def packed(self) -> bytes:
        return _FIELDS.pack(*self)
