"""Print what MLGO's policies cost in compile time and gain in run time, as Markdown.

    python -m figures.mlgo CORPUS [compile-time] [run-time] [kernels] [--rounds 15]

CORPUS is a folder that `cocolab mlgo corpus` built. `run-time` links with `cc`, and also checks
that libraries built by either policy, or by random decisions, give LLVM's own answers.
"""

import argparse
import ctypes
import random
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import cocolab
from cocolab import mlgo
from cocolab.measure.timing import Timing, cpu_name, race
from cocolab.mlgo.episodes import EVICTION, INLINING, play, ready_for
from cocolab.tuning.records import without_records
from figures.speed import ROWS, USUAL, by_magnitude, picture, print_headings, print_row

LINK_ORDERS = 5
LUA = b"""
local t, words, sum = {}, {}, 0
local function fib(n) if n < 2 then return n end return fib(n - 1) + fib(n - 2) end
for i = 1, 6000 do t[i] = (i * 7919) % 10007; words[i] = string.format("%x", t[i]) end
table.sort(t, function(a, b) return a > b end)
for word in table.concat(words, " "):gsub("a+", "_"):gmatch("%w+") do sum = sum + #word end
for i = 1, #t do sum = (sum * 31 + t[i]) % 1000003 end
return sum + fib(21)
"""


def compile_time(corpus: Path, rounds: int) -> None:
    """From bitcode to object, in a running process. LLVM and the bare policy alternate."""
    units = mlgo.load_corpus(corpus, split="test")
    seconds: Counter[tuple[str, str]] = Counter()
    for policy in ("llvm", "learned"):
        mlgo.compile_file(units[0], policy=policy, keep_smaller=False)
    for number, unit in enumerate(units):
        for policy in ("llvm", "learned")[:: 1 if number % 2 else -1]:
            start = time.perf_counter()
            mlgo.compile_file(unit, policy=policy, keep_smaller=False)
            taken = time.perf_counter() - start
            seconds.update(
                {(group, policy): taken for group in (unit.project, unit.language, "all")}
            )
    print_headings("Project", "LLVM, s", "Policy, s", "Change")
    for group in dict.fromkeys(group for group, _ in seconds):
        old, new = seconds[group, "llvm"], seconds[group, "learned"]
        print_row(group, f"{old:.1f}", f"{new:.1f}", f"{new / old - 1:+.0%}")


def lua(library: Any) -> Callable[[], Any]:
    library.luaL_newstate.restype, library.lua_tointegerx.restype = ctypes.c_void_p, ctypes.c_int64

    def run() -> int:
        state = ctypes.c_void_p(library.luaL_newstate())
        library.luaL_openlibs(state)
        if library.luaL_loadstring(state, LUA) or library.lua_pcallk(state, 0, 1, 0, None, None):
            raise RuntimeError("The Lua program failed.")
        result = library.lua_tointegerx(state, -1, None)
        library.lua_close(state)
        return result

    return run


def markdown(library: Any) -> Callable[[], Any]:
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    text = b"\n".join(page.read_bytes() for page in pages)
    library.cmark_markdown_to_html.restype = ctypes.c_void_p

    def run() -> bytes:
        address = library.cmark_markdown_to_html(text, ctypes.c_size_t(len(text)), 0)
        html = ctypes.string_at(address)
        ctypes.CDLL(None).free(ctypes.c_void_p(address))
        return html

    return run


def run_time(corpus: Path, rounds: int) -> None:
    """Where code lies moves its speed, so each side is linked in several orders."""
    print_headings("Library", "Work", "LLVM, ms", "LLVM again", "Policy")
    every, rng = mlgo.load_corpus(corpus), random.Random(0)
    for project, work in (("cmark-gfm", markdown), ("lua-5.4", lua)):
        units = [unit for unit in every if unit.project == project]
        builds = {}
        for problem in (INLINING, EVICTION):
            ready = [ready_for(problem, unit) for unit in units]
            advisors = {"llvm": None, "policy": mlgo.load_policy(problem)}
            for name, advisor in (advisors | {"random": lambda q: rng.choice(q.legal)}).items():
                episodes = (play(problem, unit, advisor, logged=False) for unit in ready)
                builds[problem, name] = [episode.object_code for episode in episodes]
        with tempfile.TemporaryDirectory() as folder:
            link = partial(linked, Path(folder), rng)
            answers = {name: work(link(objects))() for name, objects in builds.items()}
            if len(set(answers.values())) != 1:
                raise RuntimeError(f"The builds of {project} disagree.")
            sides = {"llvm": "llvm", "again": "llvm", "policy": "policy"}
            contenders = {
                (side, order): work(link(builds[EVICTION, build]))
                for order in range(LINK_ORDERS)
                for side, build in sides.items()
            }
        times = race(contenders, rounds, turn_seconds=0.03)
        rows = [[times[side, order] for order in range(LINK_ORDERS)] for side in sides]
        pooled = [
            Timing(tuple(map(statistics.fmean, zip(*(t.rounds for t in row), strict=True))))
            for row in rows
        ]
        print_row(project, work.__name__, *beside_control(*pooled))


def linked(folder: Path, rng: random.Random, objects: list[bytes]) -> Any:
    place = Path(tempfile.mkdtemp(dir=folder))
    paths = [place / f"{number}.o" for number in range(len(objects))]
    for path, contents in zip(paths, rng.sample(objects, len(objects)), strict=True):
        path.write_bytes(contents)
    subprocess.run(
        ["cc", "-shared", "-Wl,-Bsymbolic", *paths, "-lm", "-o", place / "lib.so"], check=True
    )
    return ctypes.CDLL(str(place / "lib.so"))


def kernels(corpus: Path, rounds: int) -> None:
    print_headings("Network", "Recipe", "LLVM, ms", "LLVM again", "Policy")
    x = picture(USUAL)
    for row in (ROWS["resnet18-connectivity"], ROWS["mobilenet-v2-pointwise"]):
        model = by_magnitude(row)
        sides = [
            cocolab.compile(model, x, threads=1, eviction=e) for e in ("llvm", "llvm", "learned")
        ]
        if not torch.equal(sides[0](x), sides[2](x)):
            raise RuntimeError(f"The builds of {row.network} disagree.")
        times = race({number: partial(fast, x) for number, fast in enumerate(sides)}, rounds)
        print_row(row.network, row.words, *beside_control(*times.values()))


def beside_control(llvm: Timing, *others: Timing) -> list[str]:
    """Each change is the median over the rounds, with its quartiles."""
    cells = [f"{llvm.median:.3g}"]
    for other in others:
        changes = [new / old - 1 for old, new in zip(llvm.rounds, other.rounds, strict=True)]
        low, middle, high = statistics.quantiles(changes, method="inclusive")
        cells.append(f"{middle:+.1%} ({low:+.1%} to {high:+.1%})")
    return cells


if __name__ == "__main__":
    parts = {"compile-time": compile_time, "run-time": run_time, "kernels": kernels}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--rounds", type=int, default=15)
    given = parser.parse_args()
    if unknown := set(given.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)!r}")
    print(cpu_name())
    with torch.no_grad(), without_records():
        for part in given.parts or parts:
            parts[part](given.corpus, given.rounds)
