"""Print the speed of pruned recurrent and transformer networks beside torch and ONNX Runtime.

    python -m figures.sequences [NETWORK]... [--rounds 7]

The weights are random, and pruned by magnitude. The rivals run the same weights, at batch 1.
"""

import argparse
import time

import torch
from torch import Tensor, nn

import cocolab
from cocolab.explore.bench.benchmark import OURS, bench
from cocolab.explore.bench.rivals import Subject
from cocolab.explore.bench.rivals.subject import FirstOutput
from cocolab.measure.timing import cpu_name

UNITS, FRAMES, TOKENS = 1024, 100, 128
RIVALS, THREADS = ("torch", "onnxruntime"), (1, 2)


def recurrent(kind: type[nn.RNNBase], frames: int) -> tuple[nn.Module, Tensor, float]:
    return kind(UNITS, UNITS, 2, batch_first=True), torch.randn(1, frames, UNITS), 10


def bert(rate: float) -> tuple[nn.Module, Tensor, float]:
    import transformers

    network = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)
    return network, torch.randint(network.config.vocab_size, (1, TOKENS)), rate


NETWORKS = {
    "gru": lambda: recurrent(nn.GRU, FRAMES),
    "gru-streaming": lambda: recurrent(nn.GRU, 1),
    "lstm": lambda: recurrent(nn.LSTM, FRAMES),
    "bert": lambda: bert(4),
    "bert-dense": lambda: bert(1),
}


def subject_of(name: str) -> Subject:
    torch.manual_seed(0)
    network, example, rate = NETWORKS[name]()
    network = FirstOutput(network).eval()
    if rate > 1:
        # The last layer is no head here, so it is named, to be pruned like the others.
        last = [key for key, layer in network.named_modules() if isinstance(layer, nn.Linear)][-1:]
        recipe = cocolab.Recipe(pointwise=rate, layers={key: {"pointwise": rate} for key in last})
        network = cocolab.prune(network, recipe, example=example, method="magnitude")
    return Subject(network, example)


def show(name: str, rounds: int) -> None:
    subject = subject_of(name)
    race = bench(subject, ours={OURS: {}}, against=RIVALS, thread_counts=THREADS, rounds=rounds)
    assert not race.left_out, race.left_out
    for threads in THREADS:
        times = {r.runtime: r.timing.median for r in race.results if r.threads == threads}
        cells = [f"{times[runtime]:.3g}" for runtime in (OURS, *RIVALS)]
        ratio = min(times[rival] for rival in RIVALS) / times[OURS]
        print(f"| {name} | {threads} | {' | '.join(cells)} | {ratio:.2f}x |")
    fast, example, seconds = race.networks[OURS, 1], subject.example, []
    for copies in (2, 3):
        longer, start = example.repeat_interleave(copies, 1), time.perf_counter()
        fast(longer)
        middle = time.perf_counter()
        fast(longer)
        seconds.append(f"{2 * middle - start - time.perf_counter():.2f} s")
    print(
        f"{name}: {cocolab.sparsity(subject.model):.1%} zeros, "
        f"{(fast.explain().kernel == 'torch').sum()} operators in torch, "
        f"compiling two new lengths took {' and '.join(seconds)}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("networks", nargs="*", metavar="NETWORK", help=", ".join(NETWORKS))
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    print(cpu_name())
    print("| Network | Threads | cocolab, ms | torch | ONNX Runtime | Beside the faster |")
    for each in given.networks or NETWORKS:
        show(each, given.rounds)
