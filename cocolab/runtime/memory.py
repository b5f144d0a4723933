"""Places every buffer in one arena, reusing the room of those that nobody will read again."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from cocolab.kernels.kernel import Buffer, ceil_div

ALIGNMENT = 64  # a cache line, and the widest vector


def aligned(nbytes: int) -> int:
    return ceil_div(nbytes, ALIGNMENT) * ALIGNMENT


def aligned_zeros(nbytes: int) -> np.ndarray:
    raw = np.zeros(nbytes + ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % ALIGNMENT :][:nbytes]


def place_buffers(
    uses: Sequence[Iterable[Buffer]], replaces: Mapping[Buffer, Buffer]
) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the arena's size, from the buffers that each moment uses.

    A buffer lies over the one that it `replaces`, if that is last used as it is first written.
    """
    last_use = {buffer: moment for moment, buffers in enumerate(uses) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    live: list[Buffer] = []

    def end(buffer: Buffer) -> int:
        return offsets[buffer] + aligned(4 * buffer.floats)

    for moment, buffers in enumerate(uses):
        live = [buffer for buffer in live if last_use[buffer] >= moment]
        for new in (buffer for buffer in buffers if buffer not in offsets):
            if (old := replaces.get(new)) in live and last_use[old] == moment:
                offsets[new] = offsets[old]
            else:
                # A load that shifts lanes reaches up to a vector beyond its buffer, to either side.
                # The room that this leaves at the start also holds the alarms.
                offsets[new] = ALIGNMENT
                for other in sorted(live, key=offsets.__getitem__):
                    if end(new) > offsets[other]:
                        offsets[new] = end(other)
            live.append(new)
    return offsets, max(map(end, offsets), default=0) + ALIGNMENT
