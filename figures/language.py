"""Print distilgpt2's perplexity on the Penn Treebank, and its latency, at each rate of pruning.

    python -m figures.language [--windows 64] [--calibration 64] [--pointwise 1 2 4]

It is calibrated on the validation text, and scored on the test text through the compiled code.
The rivals run the same weights in the same rounds, on one window.
"""

import argparse
import copy
from pathlib import Path

from safetensors.torch import load_model, save_model

import cocolab
from cocolab.batches import batches
from cocolab.explore.bench.benchmark import OURS, bench
from cocolab.explore.bench.rivals import Subject
from cocolab.measure.timing import cpu_name
from cocolab.support.text import perplexity, with_spread
from cocolab.zoo import describe, preprocessing_for

RIVALS = ("torch", "onnxruntime")


def main(options: argparse.Namespace) -> None:
    dense = cocolab.load_model(options.model)
    dense.config.use_cache = False  # every runtime gives the logits alone
    transform = preprocessing_for(dense, "ptb")
    valid, test = (cocolab.load_dataset("ptb", s, transform=transform) for s in ("val", "test"))
    scored = next(batches(test, options.windows, limit=options.windows))
    example = scored.inputs[:1]
    print(
        f"{describe(dense).title}: {len(scored.inputs)} evenly spaced windows of "
        f"{example.shape[1]} tokens, of {len(test)}; calibrated on {options.calibration}. "
        f"Milliseconds for one window, {options.rounds} rounds, {cpu_name()}.\n"
    )
    runtimes = (OURS, *RIVALS)
    print(f"| pointwise | Perplexity | GFLOPs | Threads | {' | '.join(runtimes)} | Speed-up |")
    print("|---" * (5 + len(runtimes)) + "|")
    for rate in options.pointwise:
        model = dense
        path = options.folder / f"{Path(options.model).name}-{rate:g}.safetensors"
        if rate > 1 and options.reuse:
            load_model(model := copy.deepcopy(dense), path)
        elif rate > 1:
            recipe = cocolab.Recipe(pointwise=rate)
            model = cocolab.prune(dense, recipe, data=valid, samples=options.calibration)
            options.folder.mkdir(parents=True, exist_ok=True)
            save_model(model, str(path))
        race = bench(
            Subject(model, example),
            ours={OURS: {}},
            against=RIVALS,
            thread_counts=options.threads,
            rounds=options.rounds,
        )
        if race.left_out:
            raise SystemExit(f"A rival could not be timed: {race.left_out}")
        fast = race.networks[OURS, max(options.threads)]
        score, flops = cocolab.evaluate(fast, scored), fast.explain()["flops"].sum()
        for threads in options.threads:
            times = {each.runtime: each.timing for each in race.results if each.threads == threads}
            cells = [with_spread(times[name].median, times[name].spread) for name in runtimes]
            gain = min(times[name].median for name in RIVALS) / times[OURS].median
            print(
                f"| {rate:g} | {perplexity(score)} | {flops / 1e9:.1f} | {threads} | "
                f"{' | '.join(cells)} | {gain:.2f}x |",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--windows", type=int, default=64)
    parser.add_argument("--calibration", type=int, default=64)
    parser.add_argument("--pointwise", type=float, nargs="+", default=[1, 2, 4])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", type=Path, default=Path("build/pruned"))
    parser.add_argument("--reuse", action="store_true", help="the weights of an earlier run")
    main(parser.parse_args())
