"""The generator of attention, with queries across the lanes.

    for each sample, head and few vectors of queries:
        for each few keys:      scores = sum over features of key * queries
        scores = exp(scale * scores + mask - their peak)
        for each few features:  result = sum over keys of value * scores, over the scores' sum

Keys and values are read one number at a time, so both products are shaped like a convolution's,
and the scores never leave the cache.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cocolab.kernels.builder import Builder, Int, Pointer, Vectors
from cocolab.kernels.integers import in_any_lane
from cocolab.kernels.kernel import Floats, Int64s, Kernel, Place, Step, ceil_div, share_out
from cocolab.kernels.layout import Stored
from cocolab.kernels.operators.layer_norm_softmax import peak_of, total_of
from cocolab.kernels.sums import LONGEST_PLAIN_SUM, summed
from cocolab.kernels.vector_math import decayed
from cocolab.kernels.vectors import Lanes

_VECTORS = 2  # of queries, in the register tile of both products


class AttentionArguments(NamedTuple):
    queries: Place
    keys: Place
    values: Place
    mask: Place
    result: Place
    scale: Floats
    key_places: Int64s  # in a row of the picture, in the order of memory
    key_masks: Int64s  # where each of those has its channel of the mask
    key_count: int
    features: int  # of a head
    value_features: int
    heads: int
    heads_for_a_key: int
    query_stride: int  # from channel to channel; the result's is the same
    query_pitch: int  # from sample to sample
    key_stride: int
    key_pitch: int
    mask_head_stride: int
    mask_pitch: int
    tiles: int  # in a sample
    tasks: int
    chunk_tasks: int


@dataclass(frozen=True)
class Attention(Kernel):
    Arguments = AttentionArguments

    vectors: int
    keys_at_once: int
    features_at_once: int
    masked: bool
    forgiving: bool  # a query that may see no key gives zeros, and not NaN
    fills: bool = False  # where the mask is not zero it takes the score's place, and is not added
    clears_nan: bool = False  # weights that are NaN become zeros
    is_long: bool = False  # see `summed`
    uneven: bool = False  # a sample's last tile has one vector

    def emit(self, b: Builder, args: Any) -> None:
        first, widths = b.chunk * args.chunk_tasks, [self, replace(self, vectors=1)]
        with b.range(first, (first + args.chunk_tasks).at_most(args.tasks)) as task:
            tile, rest = task % args.tiles, task // args.tiles
            where = rest // args.heads, rest % args.heads, tile * (self.vectors * b.lanes)
            cases = [partial(each._tile, b, args, *where) for each in widths[: 1 + self.uneven]]
            b.switch(tile + 2 > args.tiles, cases)

    def _tile(self, b: Builder, args: Any, sample: Int, head: Int, left: Int) -> Vectors:
        def of_head(picture: Pointer, features: Int) -> Pointer:
            channel = head // args.heads_for_a_key * features
            return picture + (channel * args.key_stride + sample * args.key_pitch)

        corner = sample * args.query_pitch + left
        queries = args.queries + (head * args.features * args.query_stride + corner)
        self._score(b, args, queries, of_head(args.keys, args.features))
        mask = args.mask + (head * args.mask_head_stride + sample * args.mask_pitch + left)
        factor = self._weigh(b, args, mask)
        result = args.result + (head * args.value_features * args.query_stride + corner)
        self._blend(b, args, of_head(args.values, args.value_features), factor, result)
        return []

    def _score(self, b: Builder, args: Any, queries: Pointer, keys: Pointer) -> None:
        count = self.keys_at_once
        with b.range(0, (args.key_count + (count - 1)) // count) as turn:
            first = turn * count
            own = [keys + args.key_places[first + n] for n in range(count)]
            sums = self._product(
                b,
                args.features,
                lambda feature: queries + feature * args.query_stride,
                lambda feature: feature * args.key_stride,
                own,
                is_long=False,
            )
            for n, total in enumerate(sums):
                b.store(self._scores(b, first + n), total.value)

    def _weigh(self, b: Builder, args: Any, mask: Pointer) -> Lanes:
        """Turn the scores into weights, and give the factor that would make those sum to 1."""
        width = self.vectors * b.lanes
        scale = Lanes(b, b.splat(args.scale[0], width))

        def changed(change: Callable[[Int, Lanes], Lanes]) -> Callable[[Int], Lanes]:
            def column(key: Int) -> Lanes:
                score = change(key, Lanes(b, b.load(self._scores(b, key), width)))
                b.store(self._scores(b, key), score.value)
                return score

            return column

        def scaled(key: Int, score: Lanes) -> Lanes:
            if not self.masked:
                return score * scale
            score, own = score * scale, Lanes(b, b.load(mask + args.key_masks[key], width))
            return own.equals(0.0).choose(score, own) if self.fills else score + own

        peak = peak_of(b, changed(scaled), args.key_count, width)
        if self.forgiving:
            peak = peak.equals(-math.inf).choose(0.0, peak)
        weights = changed(lambda _, score: decayed(score - peak))
        total = total_of(b, weights, args.key_count, width, is_long=self.is_long)
        if self.clears_nan:
            is_spoiled = total.is_nan()
            with b.when(in_any_lane(is_spoiled)), b.range(0, args.key_count) as key:
                changed(lambda _, weight: is_spoiled.choose(0.0, weight))(key)
            total = is_spoiled.choose(0.0, total)
        return total.equals(0.0).choose(0.0, 1.0 / total)

    def _blend(
        self, b: Builder, args: Any, values: Pointer, factor: Lanes, result: Pointer
    ) -> None:
        count = self.features_at_once
        with b.range(0, (args.value_features + (count - 1)) // count) as turn:
            first = (turn * count).at_most(args.value_features - count)
            sums = self._product(
                b,
                args.key_count,
                lambda key: self._scores(b, key),
                lambda key: args.key_places[key],
                [values + (first + n) * args.key_stride for n in range(count)],
                is_long=self.is_long,
            )
            for n, total in enumerate(sums):
                b.store(result + (first + n) * args.query_stride, (total * factor).value)

    def _product(
        self,
        b: Builder,
        terms: Int,
        vectors_at: Callable[[Int], Pointer],
        number_at: Callable[[Int], Int],
        rows: list[Pointer],
        *,
        is_long: bool,
    ) -> list[Lanes]:
        """For each row, the sum over all terms of its number times the vectors."""
        width = self.vectors * b.lanes

        def add_term(term: Int, sums: Vectors) -> Vectors:
            vectors, at = b.load(vectors_at(term), width), number_at(term)
            pairs = zip(rows, sums, strict=True)
            return [b.multiply_add(vectors, b.splat(row[at], width), total) for row, total in pairs]

        sums = summed(b, 0, terms, [b.splat(0.0, width)] * len(rows), add_term, is_long=is_long)
        return [Lanes(b, total) for total in sums]

    def _scores(self, b: Builder, key: Int) -> Pointer:
        return b.scratch + key * (self.vectors * b.lanes)


def attention_step(
    pictures: list[Stored],
    result: Stored,
    heads: tuple[int, int],
    scale: float,
    threads: int,
    *,
    forgiving: bool,
    fills: bool,
    clears_nan: bool,
) -> Step:
    """`pictures` are the queries, keys, values and perhaps a mask, with all lanes along a row.

    `heads` counts those of the queries and those of the keys.
    """
    queries, keys, values, mask = (*pictures, pictures[0])[:4]
    _, channels, samples, _ = queries.layout.shape
    lanes, (*_, places) = queries.layout.grid.lanes, keys.layout.offsets()
    order, value_features = np.argsort(places), values.layout.shape[1] // heads[1]
    vectors = min(_VECTORS, queries.layout.tile[1])
    tiles = ceil_div(queries.layout.tile[1], vectors)
    tasks, features = samples * heads[0] * tiles, channels // heads[0]
    chunks, chunk_tasks = share_out(tasks, len(order) * (features + value_features), threads)
    _, mask_channels, mask_samples, _ = mask.layout.shape
    numbers = 8 if lanes == 16 else 6  # as many as the registers have sums for
    key_places = np.pad(places[order], (0, -len(order) % numbers), "edge")
    arguments = AttentionArguments(
        queries=queries.place(),
        keys=keys.place(),
        values=values.place(),
        mask=mask.place(),
        result=result.place(),
        scale=np.array([scale], np.float32),
        key_places=key_places,
        key_masks=order * mask.layout.channel_stride,
        key_count=len(order),
        features=features,
        value_features=value_features,
        heads=heads[0],
        heads_for_a_key=heads[0] // heads[1],
        query_stride=queries.layout.channel_stride,
        query_pitch=queries.layout.row_stride,
        key_stride=keys.layout.channel_stride,
        key_pitch=keys.layout.row_stride,
        mask_head_stride=len(order) * mask.layout.channel_stride * (mask_channels > len(order)),
        mask_pitch=mask.layout.row_stride * (mask_samples > 1),
        tiles=tiles,
        tasks=tasks,
        chunk_tasks=chunk_tasks,
    )
    masking = len(pictures) == 4, forgiving, fills, clears_nan
    is_long = len(order) > LONGEST_PLAIN_SUM
    uneven = queries.layout.tile[1] % vectors > 0
    kernel = Attention(vectors, numbers, min(numbers, value_features), *masking, is_long, uneven)
    return Step(kernel, arguments, chunks, len(key_places) * vectors * lanes)
