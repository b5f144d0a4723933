"""Everyday Numba code for the embedded corpus: some with many calls, some with many live values."""

import heapq
from typing import Any

import numpy as np
from numba import njit


@njit
def sorted_median(values: np.ndarray) -> float:
    values.sort()
    middle = len(values) // 2
    return (values[middle] + values[len(values) - 1 - middle]) / 2


@njit
def commonest(values: np.ndarray) -> int:
    counts = {}
    for value in values:
        counts[value] = 0
    best = values[0]
    for value in values:
        counts[value] += 1
        if counts[value] > counts[best]:
            best = value
    return best


@njit
def primes_below(limit: int) -> list[int]:
    primes = [2]
    for candidate in range(3, limit, 2):
        for prime in primes:
            if candidate % prime == 0:
                break
        else:
            primes.append(candidate)
    return primes[::-1]


@njit
def shared_values(first: np.ndarray, second: np.ndarray) -> int:
    return len(set(first) & set(second))


@njit
def count_keyword(text: str, keyword: str) -> int:
    count, start = 0, text.find(keyword)
    while start >= 0:
        count += start == 0 or text[start - 1] == " "
        start = text.find(keyword, start + 1)
    return count


@njit
def shortest_paths(lengths: np.ndarray, origin: int) -> np.ndarray:
    best = np.full(len(lengths), np.inf)
    frontier = [(0.0, origin)]
    while frontier:
        distance, node = heapq.heappop(frontier)
        if distance < best[node]:
            best[node] = distance
            for neighbour in range(len(lengths)):
                heapq.heappush(frontier, (distance + lengths[node, neighbour], neighbour))
    return best


@njit
def _root(parents: np.ndarray, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@njit
def count_components(edges: np.ndarray, nodes: int) -> int:
    parents = np.arange(nodes)
    for first, second in edges:
        one, other = _root(parents, first), _root(parents, second)
        parents[one] = other
        nodes -= one != other
    return nodes


@njit
def edit_distance(first: np.ndarray, second: np.ndarray) -> int:
    above, row = np.arange(len(second) + 1), np.empty(len(second) + 1, np.int64)
    for i in range(len(first)):
        row[0] = i + 1
        for j in range(len(second)):
            row[j + 1] = min(above[j + 1] + 1, row[j] + 1, above[j] + (first[i] != second[j]))
        above, row = row, above
    return above[-1]


@njit
def _stir(a: Any, b: Any, c: Any, d: Any) -> Any:
    a += b
    d = (d ^ a) << 17 | (d ^ a) >> 47
    c += d
    return a, (b ^ c) << 29 | (b ^ c) >> 35, c, d


@njit
def stirred_hash(words: np.ndarray) -> int:
    a, b, c, d, e, f, g, h = 1, 2, 3, 5, 7, 11, 13, 17
    i, j, k, m, n, o, p, q = 19, 23, 29, 31, 37, 41, 43, 47
    for word in words:
        a, e, i, n = _stir(a ^ word, e, i, n)
        b, f, j, o = _stir(b, f, j, o)
        c, g, k, p = _stir(c, g, k, p)
        d, h, m, q = _stir(d, h, m, q)
        a, f, k, q = _stir(a, f, k, q)
        b, g, m, n = _stir(b, g, m, n)
        c, h, i, o = _stir(c, h, i, o)
        d, e, j, p = _stir(d, e, j, p)
    return a ^ b ^ c ^ d ^ e ^ f ^ g ^ h ^ i ^ j ^ k ^ m ^ n ^ o ^ p ^ q


@njit
def _curvature(before: float, here: float, after: float) -> float:
    return before - 2 * here + after


@njit
def diffuse(heat: np.ndarray, conductivity: np.ndarray, result: np.ndarray) -> None:
    for z in range(1, heat.shape[0] - 1):
        for y in range(1, heat.shape[1] - 1):
            for x in range(1, heat.shape[2] - 1):
                here = heat[z, y, x]
                flow = _curvature(heat[z - 1, y, x], here, heat[z + 1, y, x])
                flow += _curvature(heat[z, y - 1, x], here, heat[z, y + 1, x])
                flow += _curvature(heat[z, y, x - 1], here, heat[z, y, x + 1])
                result[z, y, x] = here + conductivity[z, y, x] * flow


SIGNATURES: dict[Any, str] = {
    sorted_median: "(float64[::1],)",
    commonest: "(int64[::1],)",
    primes_below: "(int64,)",
    shared_values: "(int64[::1], int64[::1])",
    count_keyword: "(unicode_type, unicode_type)",
    shortest_paths: "(float64[:, ::1], int64)",
    count_components: "(int64[:, ::1], int64)",
    edit_distance: "(uint8[:], uint8[:])",
    stirred_hash: "(int64[::1],)",
    diffuse: "(float32[:, :, :], float32[:, :, :], float32[:, :, :])",
}
