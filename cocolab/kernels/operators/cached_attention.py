"""The generators of attention over a cache, for a few new tokens.

One step writes their keys and values into the cache. In the next, each head of each token reads
all that came before it. A page holds its keys in columns, so its tokens lie across the lanes and
their scores need no sum across a vector. Rotary embeddings are applied on the way.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cocolab.graph.node import Shape
from cocolab.graph.operators.cached_attention import PAGE
from cocolab.kernels.builder import F32, I64, POINTER, Builder, Int, Pointer, Vectors
from cocolab.kernels.kernel import Floats, Kernel, Place, Step, ceil_div, share_out
from cocolab.kernels.sums import summed
from cocolab.kernels.vector_math import decayed
from cocolab.kernels.vectors import Lanes

_CHAINS = 4  # of sums, for a page's scores
_USUAL_CONTEXT = 256  # tokens, to judge the work by


class CacheArguments(NamedTuple):
    queries: Place
    keys: Place
    values: Place
    span: Place
    cache: Place  # it holds the cache's address
    cos: Place
    sin: Place
    result: Place
    scale: Floats
    layer_start: int  # in a page
    page_floats: int
    times: int
    heads_for_a_key: int
    tasks: int  # each is one time of one head
    chunk_tasks: int


class Token(NamedTuple):
    """One task."""

    at: Int  # in the queries, keys, values or result
    head: Int
    time: Int
    slot: Int  # in the cache
    is_padding: Any


@dataclass(frozen=True)
class _OnTheCache(Kernel):
    Arguments = CacheArguments

    features: int
    is_rotary: bool

    def emit(self, b: Builder, args: Any) -> None:
        known, new = (Int(b.code, b.code.fptosi(args.span[n], I64)) for n in range(2))
        first, padding = b.chunk * args.chunk_tasks, args.times - new
        with b.range(first, (first + args.chunk_tasks).at_most(args.tasks)) as task:
            head, time = task // args.times, task % args.times
            token = Token(task * self.features, head, time, known + time - padding, time < padding)
            cases = [lambda: self.work(b, args, token), lambda: self.pad(b, args, token)]
            b.switch(token.is_padding, cases)

    def work(self, b: Builder, args: Any, token: Token) -> Vectors:
        raise NotImplementedError

    def pad(self, b: Builder, args: Any, token: Token) -> Vectors:
        return []

    def first_page(self, b: Builder, args: Any, head: Int) -> Pointer:
        cache = replace(args.cache, address=b.code.load(args.cache.address, typ=POINTER))
        return cache + (args.layer_start + head * (2 * PAGE * self.features))

    def rotated(self, b: Builder, args: Any, rows: Pointer, token: Token) -> Lanes:
        size, half = self.features, self.features // 2
        x = Lanes(b, b.load(rows + token.at, size))
        if not self.is_rotary:
            return x
        cos, sin = (Lanes(b, b.load(t + token.time * size, size)) for t in (args.cos, args.sin))
        swapped = Lanes(b, b.shuffle(x.value, np.roll(np.arange(size), half)))
        return x * cos + swapped * Lanes(b, x.value.type([-1.0] * half + [1.0] * half)) * sin


@dataclass(frozen=True)
class Remember(_OnTheCache):
    def work(self, b: Builder, args: Any, token: Token) -> Vectors:
        size, column = self.features, token.slot % PAGE
        page = self.first_page(b, args, token.head) + token.slot // PAGE * args.page_floats
        b.store(b.scratch, self.rotated(b, args, args.keys, token).value)
        with b.range(0, size) as feature:
            page[feature * PAGE + column] = b.scratch[feature]
        b.store(page + (column + PAGE) * size, b.load(args.values + token.at, size))
        return []


@dataclass(frozen=True)
class Attend(_OnTheCache):
    """Its scratch memory holds the query, and then a score for each slot."""

    def pad(self, b: Builder, args: Any, token: Token) -> Vectors:
        b.store(args.result + token.at, b.splat(0.0, self.features))
        return []

    def work(self, b: Builder, args: Any, token: Token) -> Vectors:
        size, pages = self.features, token.slot // PAGE + 1
        cache = self.first_page(b, args, token.head // args.heads_for_a_key)
        query = self.rotated(b, args, args.queries, token) * Lanes(b, b.splat(args.scale[0], size))
        b.store(b.scratch, query.value)
        scores = b.scratch + size

        def score(page: Int, peaks: Vectors) -> Vectors:
            keys = cache + page * args.page_floats
            b.prefetch(keys + args.page_floats, PAGE * size)
            own = self._scores(b, keys)
            last = b.splat(b.code.sitofp((token.slot - page * PAGE).value, F32), PAGE)
            is_later = Lanes(b, own.type(list(map(float, range(PAGE))))) > Lanes(b, last)
            own = is_later.choose(-math.inf, Lanes(b, own)).value
            b.store(scores + page * PAGE, own)
            return [b.at_least(peaks[0], own)]

        (peaks,) = b.loop(0, pages, [b.splat(-math.inf, PAGE)], score)
        peak = b.splat(b.intrinsic(f"llvm.vector.reduce.fmax.v{PAGE}f32", F32, [peaks]), PAGE)

        def weigh(page: Int, totals: Vectors) -> Vectors:
            weights = decayed(Lanes(b, b.load(scores + page * PAGE, PAGE)) - Lanes(b, peak)).value
            b.store(scores + page * PAGE, weights)
            return [b.add(totals[0], weights)]

        (totals,) = summed(b, 0, pages, [b.splat(0.0, PAGE)], weigh, is_long=True)
        total = b.intrinsic(f"llvm.vector.reduce.fadd.v{PAGE}f32", F32, [F32(0), totals])

        def blend(slot: Int, sums: Vectors) -> Vectors:
            value = cache + (slot // PAGE * args.page_floats + (slot % PAGE + PAGE) * size)
            b.prefetch(value + args.page_floats, size)
            return [b.multiply_add(b.load(value, size), b.splat(scores[slot], size), sums[0])]

        (sums,) = summed(b, 0, token.slot + 1, [b.splat(0.0, size)], blend, is_long=True)
        b.store(args.result + token.at, b.code.fdiv(sums, b.splat(total, size)))
        return []

    def _scores(self, b: Builder, keys: Pointer) -> Any:
        chains = [b.splat(0.0, PAGE)] * _CHAINS
        for n in range(self.features):
            column, own = b.load(keys + n * PAGE, PAGE), n % _CHAINS
            chains[own] = b.multiply_add(column, b.splat(b.scratch[n], PAGE), chains[own])
        return sum((Lanes(b, chain) for chain in chains[1:]), Lanes(b, chains[0])).value


def cached_attention_steps(
    places: list[Place],
    result: Place,
    shapes: tuple[Shape, Shape],
    threads: int,
    *,
    depth: int,
    scale: float,
    positions: int,
) -> list[Step]:
    """`places` are the operator's inputs, and `shapes` those of its queries and its cache."""
    (_, heads, times, features), (_, *page) = shapes
    queries, keys, values, span, cache, *rotary = places
    cos, sin = rotary or (queries, queries)
    arguments = partial(
        CacheArguments,
        *(queries, keys, values, span, cache, cos, sin, result),
        scale=np.array([scale], np.float32),
        layer_start=depth * math.prod(page[1:]),
        page_floats=math.prod(page),
        times=times,
        heads_for_a_key=heads // page[1],
    )
    scratch, steps = features + ceil_div(positions, PAGE) * PAGE, []
    for kernel, own_heads, work in ((Remember, page[1], 1), (Attend, heads, _USUAL_CONTEXT)):
        chunks, chunk_tasks = share_out(own_heads * times, work * features // 4, threads)
        own = arguments(tasks=own_heads * times, chunk_tasks=chunk_tasks)
        steps.append(Step(kernel(features, bool(rotary)), own, chunks, scratch))
    return steps
