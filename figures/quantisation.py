"""Print what int8 costs distilgpt2 in perplexity, through its compiled code.

    python -m figures.quantisation

It is calibrated on the Penn Treebank's validation text, and scored on its test text.
`figures.headline` has the classifiers.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import cocolab
from cocolab.batches import batches
from cocolab.compiler.compiled import Compiled
from cocolab.graph.operators import WEIGHTED
from cocolab.tuning.records import without_records
from cocolab.zoo import preprocessing_for
from figures.speed import print_headings, print_row

LANGUAGE_MODEL, WINDOWS = "distilgpt2", {"val": 32, "test": 64}


def dataset(model: nn.Module, name: str, *split: str) -> Any:
    return cocolab.load_dataset(name, *split, transform=preprocessing_for(model, name))


def some_of(data: Any, count: int) -> Tensor:
    return next(batches(data, count, limit=count)).inputs


def left_in_float32(fast: Compiled) -> str:
    rows = fast.explain()
    precisions = rows[rows["op"].isin(WEIGHTED)]["precision"]
    return f"{(precisions != 'int8').sum()} of {len(precisions)}"


def divergence(found: Tensor, wanted: Tensor) -> float:
    found, wanted = found.log_softmax(dim=-1), wanted.log_softmax(dim=-1)
    return float((wanted.exp() * (wanted - found)).sum(dim=-1).mean())


def print_language_model() -> None:
    model = cocolab.load_model(f"distilbert/{LANGUAGE_MODEL}")
    model.config.use_cache = False
    valid, test = (some_of(dataset(model, "ptb", split), n) for split, n in WINDOWS.items())
    fast = cocolab.compile(model, valid[:1], precision="int8", data=valid)
    networks, scores = (fast, cocolab.compile(model, valid[:1])), []
    for window in test:
        found, wanted = (network(window[None])[0][0, :-1] for network in networks)
        losses = (float(nn.functional.cross_entropy(each, window[1:])) for each in (found, wanted))
        scores.append((*losses, divergence(found, wanted)))
    rounded, exact, distance = np.mean(scores, axis=0)
    print_headings("Network", "Perplexity, float32", "int8", "KL", "Layers left in float32")
    perplexities = (f"{math.exp(loss):.1f}" for loss in (exact, rounded))
    print_row(LANGUAGE_MODEL, *perplexities, f"{distance:.4f}", left_in_float32(fast))


if __name__ == "__main__":
    with torch.no_grad(), without_records():
        print_language_model()
