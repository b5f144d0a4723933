"""A policy as machine code, which reads a question just as LLVM sends it.

    int64_t decide(const char *question, const float *weights, float *scores);

The code depends on the network's shape and not on its weights. It has no fused multiply-add and
calls no library, so every processor gives the same answers, and a build can be repeated.
"""

import ctypes
import itertools
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir

from cocolab.errors import FormatError
from cocolab.kernels.jit import object_files
from cocolab.kernels.targets import target_named
from cocolab.mlgo.inputs import IS_OWN, NAN_MEANS, OWN_SLOT, Input

_FLOAT, _INT, _BYTE, _POINTER = ir.FloatType(), ir.IntType(64), ir.IntType(8), ir.PointerType()
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p)


@lru_cache(maxsize=32)
def decider(
    inputs: tuple[Input, ...], hidden: tuple[int, ...], layout: np.dtype[Any]
) -> Callable[[bytes, int, int], int]:
    """The `decide` function for a network of this shape, compiled once and then cached."""
    read = {name for each in inputs for name in (each.feature, each.against)} - {"", IS_OWN}
    if missing := read - set(layout.names or ()):
        raise FormatError(f"The policy reads {min(missing)!r}, which this LLVM does not give.")
    target = target_named("host")

    def generate() -> bytes:
        module = ir.Module(context=ir.Context())
        module.triple = target.triple
        _Writer(module, inputs, hidden, layout).write()
        return object_files.object_code(module, target.machine())

    key = f"{Path(__file__).read_text()} {inputs} {hidden} {layout} {target}"
    routine = object_files.loaded(object_files.cached("policies", key, generate), "decide", target)
    function: Any = _SIGNATURE(routine.address)
    function.owner = routine.owner
    return function


class _Writer:
    def __init__(
        self,
        module: ir.Module,
        inputs: tuple[Input, ...],
        hidden: tuple[int, ...],
        layout: np.dtype[Any],
    ) -> None:
        self._inputs, self._hidden = inputs, hidden
        self._fields: Any = layout.fields
        self._function = ir.Function(module, ir.FunctionType(_INT, [_POINTER] * 3), "decide")
        self._question, self._weights, self._scores = self._function.args
        self._ir = ir.IRBuilder(self._function.append_basic_block())

    def write(self) -> None:
        if "mask" in self._fields:
            self._ir.ret(self._best_slot())
            return
        score = self._score(_INT(0))
        self._keep(_FLOAT(0), _INT(0))
        self._keep(score, _INT(1))
        self._ir.ret(self._ir.zext(self._ir.fcmp_ordered(">", score, _FLOAT(0)), _INT))

    def _best_slot(self) -> ir.Value:
        b = self._ir
        best, top, counter = b.alloca(_INT), b.alloca(_FLOAT), b.alloca(_INT)
        for value, place in ((_INT(0), best), (_FLOAT(np.nan), top), (_INT(0), counter)):
            b.store(value, place)
        loop, done = (self._function.append_basic_block() for _ in range(2))
        b.branch(loop)
        b.position_at_end(loop)
        slot = b.load(counter, typ=_INT)
        self._keep(_FLOAT(-np.inf), slot)
        with b.if_then(b.fcmp_ordered("!=", self._read("mask", slot), _FLOAT(0))):
            score = self._score(slot)
            self._keep(score, slot)
            # Unordered, so that the first legal slot always takes the lead.
            with b.if_then(b.fcmp_unordered(">", score, b.load(top, typ=_FLOAT))):
                b.store(score, top)
                b.store(slot, best)
        b.store(b.add(slot, _INT(1)), counter)
        b.cbranch(b.icmp_signed("<", slot, _INT(OWN_SLOT)), loop, done)
        b.position_at_end(done)
        return b.load(best, typ=_INT)

    def _score(self, slot: ir.Value) -> ir.Value:
        """Emits the network. A layer is one wide vector, which LLVM cuts into registers."""
        b, position = self._ir, 0
        values = [self._input(each, slot) for each in self._inputs]
        for width, following in itertools.pairwise([*self._hidden, 1, 0]):
            vector = ir.VectorType(_FLOAT, width)
            total = self._load(self._weights, _INT(position), vector)  # the biases come first
            for row, value in enumerate(values, 1):
                weights = self._load(self._weights, _INT(position + 4 * width * row), vector)
                total = b.fadd(total, b.fmul(self._spread(value, vector), weights))
            position += 4 * width * (len(values) + 1)
            if following:
                total = b.select(b.fcmp_ordered(">", total, vector(None)), total, vector(None))
            values = [b.extract_element(total, _INT(lane)) for lane in range(width)]
        return values[0]

    def _input(self, each: Input, slot: ir.Value) -> ir.Value:
        b = self._ir
        x = b.fsub(self._read(each.feature, slot), _FLOAT(each.centre))
        y = self._read(each.against, _INT(OWN_SLOT)) if each.against else _FLOAT(0)
        fabs = b.module.declare_intrinsic("llvm.fabs", [_FLOAT])
        magnitude = b.fadd(b.fadd(b.call(fabs, [x]), b.call(fabs, [y])), _FLOAT(each.scale))
        return b.fdiv(b.fsub(x, y), magnitude)

    def _read(self, feature: str, slot: ir.Value) -> ir.Value:
        b = self._ir
        if feature == IS_OWN:
            return b.uitofp(b.icmp_signed("==", slot, _INT(OWN_SLOT)), _FLOAT)
        kind, start = self._fields[feature][:2]
        offset = b.add(_INT(start), b.mul(slot, _INT(kind.base.itemsize if kind.shape else 0)))
        if kind.base == np.int64:
            return b.sitofp(self._load(self._question, offset, _INT), _FLOAT)
        value = self._load(self._question, offset, _FLOAT)
        return b.select(b.fcmp_ordered("==", value, value), value, _FLOAT(NAN_MEANS))

    def _load(self, base: ir.Value, offset: ir.Value, kind: ir.Type) -> ir.Value:
        return self._ir.load(self._ir.gep(base, [offset], source_etype=_BYTE), typ=kind, align=1)

    def _keep(self, score: ir.Value, slot: ir.Value) -> None:
        self._ir.store(score, self._ir.gep(self._scores, [slot], source_etype=_FLOAT))

    def _spread(self, value: ir.Value, vector: ir.VectorType) -> ir.Value:
        first = self._ir.insert_element(vector(None), value, _INT(0))
        lanes = ir.VectorType(ir.IntType(32), vector.count)(None)
        return self._ir.shuffle_vector(first, first, lanes)
