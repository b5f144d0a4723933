"""Sums of any length. A running total in float32 loses the last digits of each later term."""

from collections.abc import Callable

from llvmlite import ir

from cocolab.kernels.builder import Builder, Int, Vectors

LONGEST_PLAIN_SUM = 1024  # terms, which if all are equal leave it off by about 1e-5
_BATCH = 256


def summed(
    b: Builder,
    start: Int | int,
    stop: Int,
    zeros: Vectors,
    add_term: Callable[[Int, Vectors], Vectors],
    *,
    is_long: bool,
) -> Vectors:
    """Adds up terms as `b.loop` would. A long sum takes batches, and totals those in float64."""
    if not is_long:
        return b.loop(start, stop, zeros, add_term)

    def add_batch(batch: Int, totals: Vectors) -> Vectors:
        first = batch * _BATCH + start
        parts = b.loop(first, (first + _BATCH).at_most(stop), zeros, add_term)
        pairs = zip(totals, parts, strict=True)
        return [b.add(total, b.code.fpext(part, total.type)) for total, part in pairs]

    batches = (stop - start + (_BATCH - 1)) // _BATCH
    totals = b.loop(0, batches, [_in_float64(zero.type)(None) for zero in zeros], add_batch)
    return [b.code.fptrunc(total, zero.type) for total, zero in zip(totals, zeros, strict=True)]


def _in_float64(kind: ir.Type) -> ir.Type:
    is_vector = isinstance(kind, ir.VectorType)
    return ir.VectorType(ir.DoubleType(), kind.count) if is_vector else ir.DoubleType()
