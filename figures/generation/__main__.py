"""Print how fast language models generate, beside torch and ONNX Runtime, and at what perplexity.

    python -m figures.generation [MODEL]... [--rounds 5] [--windows 16]

Each chooses 128 tokens greedily, after 32 of the Penn Treebank's test text. int8 is calibrated on
its validation text. Perplexity is of the last 96 tokens of test windows, taken one by one.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

import cocolab
from cocolab.batches import batches
from cocolab.compiler.flags import Flags
from cocolab.explore.profile import roofs
from cocolab.measure.perplexity import Perplexity, token_losses
from cocolab.measure.timing import Retakes, Timing, by_turns, cpu_name
from cocolab.runtime.system import return_free_memory
from cocolab.support.text import with_spread
from cocolab.zoo import preprocessing_for
from figures.generation.contenders import Cocolab, Contender, OnnxRuntime, Run, Torch
from figures.generation.onnx_decoder import FAMILIES, by_blocks, by_filters, cache_heads, in_floats

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
PROMPT, TOKENS, LONGER = 32, 128, 10
SEARCHED = 48  # windows, of which `accelerate` holds a quarter out
TORCH, FLOAT32 = "torch", "cocolab float32"
_REST_SECONDS = 0.2  # after which the last contender's threads have stopped spinning
_TOLERANCE = 1e-3  # of the largest logit

# Contenders that take turns, each made for a number of threads. Memory holds one heat at a time.
Heat = dict[str, Callable[[int], Contender]]


def windows_of(model: Any, split: str, count: int) -> Tensor:
    text = cocolab.load_dataset("ptb", split, transform=preprocessing_for(model, "ptb"))
    return next(batches(text, count, limit=count)).inputs


def int8_file(model: Any, name: str, options: argparse.Namespace, *, searches: bool) -> Path:
    """The network rounded as it is, or else as `accelerate` leaves it for 5% more perplexity."""
    path = options.folder / f"{Path(name).name}{'-accelerated' * searches}.coco"
    if options.reuse and path.exists():
        return path
    options.folder.mkdir(parents=True, exist_ok=True)
    data = windows_of(model, "val", SEARCHED if searches else options.calibration)
    if searches:
        limits = {"perplexity": 5, "minutes": options.minutes, "threads": 1}
        print(result := cocolab.accelerate(model, data[:1, :PROMPT], data, **limits), flush=True)
        result.compiled.save(path)
    else:
        cocolab.compile(model, data[:1], precision="int8", data=data).save(path)
    return path


def heats_of(model: Any, name: str, options: argparse.Namespace) -> list[Heat]:
    """The contenders in float32, and those in int8."""
    data, path = windows_of(model, "val", 1), int8_file(model, name, options, searches=False)
    exact: Heat = {
        TORCH: lambda _: Torch(model),
        FLOAT32: lambda n: Cocolab(cocolab.compile(model, data[:1, :PROMPT], threads=n)),
    }
    rounded: Heat = {"cocolab int8": lambda n: Cocolab(cocolab.load(path, threads=n))}
    if options.minutes:
        found = int8_file(model, name, options, searches=True)
        rounded["cocolab, `accelerate`"] = lambda n: Cocolab(cocolab.load(found, threads=n))
    if model.config.model_type in FAMILIES:
        check_the_onnx_graph(model, data[0, : PROMPT + 4])
        rounded["ONNX Runtime, `MatMulNBits`"] = partial(OnnxRuntime, model, by_blocks)
        rounded["ONNX Runtime, dynamic int8"] = partial(OnnxRuntime, model, by_filters)
    return [exact, rounded]


def check_the_onnx_graph(model: Any, text: Tensor) -> None:
    """Before its weights are rounded, it must give torch's logits."""
    found, wanted = (
        x.logits(text, PROMPT) for x in (OnnxRuntime(model, in_floats, 1), Torch(model))
    )
    if not (found - wanted).abs().max() <= _TOLERANCE * wanted.abs().max():
        raise SystemExit("The graph for ONNX Runtime does not give torch's logits.")


def perplexity_of(contender: Contender, windows: Tensor) -> float:
    pairs = ((contender.logits(text, PROMPT), text[PROMPT:]) for text in windows)
    return Perplexity.of(token_losses(logits[None], ids[None]) for logits, ids in pairs).value


def timed(contender: Contender, prompt: Tensor, count: int = TOKENS) -> Run:
    time.sleep(_REST_SECONDS)
    run = Retakes(wall_only=True).take(lambda _: contender.generate(prompt, count))
    assert len(run.tokens) == len(run.moments) == count
    return run


def bandwidth(threads: int) -> float:
    """The bytes that these threads can read from main memory in a second, just now."""
    roofs.cache_clear()
    return roofs(Flags().machine, threads).bytes_per_second


def raced(
    contenders: dict[str, Contender], prompt: Tensor, threads: int, rounds: int
) -> tuple[dict[str, list[Run]], float]:
    """Each contender's runs, and the best bandwidth that was measured between them."""
    rates: list[float] = []
    runs = by_turns(
        contenders,
        partial(timed, prompt=prompt),
        range(rounds),
        before_round=lambda: rates.append(bandwidth(threads)),
    )
    return runs, max(rates)


def cache_bytes(config: Any, tokens: float) -> float:
    """Every contender keeps keys and values in float32."""
    return 2 * 4 * config.num_hidden_layers * math.prod(cache_heads(config)) * tokens


def row_of(runs: list[Run], contender: Contender, config: Any, roof: float) -> list[str]:
    first = Timing(tuple(1e3 * run.moments[0] for run in runs))
    rate = Timing(tuple(TOKENS / run.moments[-1] for run in runs))
    later = statistics.median(np.diff(run.moments).mean() for run in runs)
    read = contender.weight_bytes + cache_bytes(config, PROMPT + TOKENS / 2)
    speeds = f"{first.median:.0f}", with_spread(rate.median, rate.spread)
    return [*speeds, f"{contender.weight_bytes / 1e6:.0f}", f"{read / later / roof:.0%}"]


def growth_of(contender: Contender, prompt: Tensor, config: Any, count: int) -> str:
    """What a token takes in a text of this length, and what the process grows by."""
    return_free_memory()
    before = psutil.Process().memory_info().rss
    run = timed(contender, prompt, count)
    return_free_memory()
    grown, cache = psutil.Process().memory_info().rss - before, cache_bytes(config, PROMPT + count)
    return (
        f"{count} tokens, {1e3 * np.diff(run.moments).mean():.2f} ms each, "
        f"{grown / 1e6:.1f} MB more memory for a cache of {cache / 1e6:.1f} MB"
    )


def show(name: str, options: argparse.Namespace) -> None:
    model: Any = cocolab.load_model(name)
    heats, config = heats_of(model, name, options), model.config
    windows, perplexities, notes = windows_of(model, "test", options.windows), {}, []
    prompt, longest = windows[0, :PROMPT], config.max_position_embeddings - PROMPT
    print(f"\n{name}: the cache takes {cache_bytes(config, 1) / 1e3:.0f} kB for a token.\n")
    print(
        "| Runtime | Perplexity | Threads | First token, ms | Tokens a second "
        f"| Weights, MB | Share of bandwidth |\n{'|---' * 7}|"
    )
    for threads, heat in product(options.threads, heats):
        return_free_memory()
        torch.set_num_threads(threads)
        contenders = {label: make(threads) for label, make in heat.items()}
        for label, contender in contenders.items():
            contender.generate(prompt, 2)
            if label not in perplexities:
                perplexities[label] = perplexity_of(contender, windows)
        runs, roof = raced(contenders, prompt, threads, options.rounds)
        notes.append(f"Bandwidth on {threads}, beside {next(iter(heat))}: {roof / 1e9:.1f} GB/s")
        if any(run.tokens != runs[TORCH][0].tokens for run in runs.get(FLOAT32, ())):
            raise SystemExit("In float32, cocolab did not choose torch's tokens.")
        for label, contender in contenders.items():
            cells = " | ".join(row_of(runs[label], contender, config, roof))
            print(f"| {label} | {perplexities[label]:.2f} | {threads} | {cells} |", flush=True)
            if isinstance(contender, Cocolab) and threads == options.threads[0]:
                for count in (TOKENS, min(LONGER * TOKENS, longest)):
                    notes.append(f"{label}: {growth_of(contender, prompt, config, count)}")
        del contenders, contender
    print("", *notes, sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", default=MODELS)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--calibration", type=int, default=16)
    parser.add_argument("--minutes", type=float, default=12, help="for `accelerate`; 0 for none")
    parser.add_argument("--folder", type=Path, default=Path("build/generation"))
    parser.add_argument("--reuse", action="store_true", help="the networks of an earlier run")
    options = parser.parse_args()
    print(cpu_name())
    for name in options.models:
        show(name, options)


if __name__ == "__main__":
    main()
