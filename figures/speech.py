"""Print what `digits-gru` keeps on the spoken digits with a tenth of its recurrent weights.

    python -m figures.speech [--epochs 20] [--held-out] [--folder build/pruned]

ADMM trains on takes 5 to 44. Each network is scored once, compiled, on the test takes, 0 to 4.
`--held-out` scores takes 45 to 49 instead, for making choices. A repeated run resumes.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn import functional

import cocolab
from cocolab.measure.quality import accuracy
from datasets.train_digits_gru import BATCH, augment, recordings

RECIPE = cocolab.Recipe(pointwise=10)
TRAINING = {
    "optimiser": partial(torch.optim.Adam, lr=5e-3),
    "loss": partial(functional.cross_entropy, label_smoothing=0.1),
    "batch_size": BATCH,
    "augment": augment,
    "bfloat16": False,
}


def main(epochs: float, held_out: bool, folder: Path) -> None:
    dense, (train, unseen) = cocolab.load_model("digits-gru"), recordings()
    example = train[0][:1]
    folder.mkdir(parents=True, exist_ok=True)
    course = {"epochs": epochs, "checkpoint": folder / f"digits-gru-{epochs:g}.checkpoint"}
    trained = cocolab.prune(dense, RECIPE, data=train, method="admm", **course, **TRAINING)
    save_file(trained.state_dict(), folder / "digits-gru-admm.safetensors")
    networks = {
        "dense": dense,
        "magnitude": cocolab.prune(dense, RECIPE, example=example, method="magnitude"),
        f"admm, {epochs:g} epochs": trained,
    }

    data = unseen if held_out else cocolab.load_dataset("fsdd", split="test")
    print(f"The {'held-out' if held_out else 'test'} takes, through compiled code\n")
    print("| Network | Top-1 | 95% interval | Recurrent weights | MFLOPs |\n|---|---|---|---|---|")
    for name, model in networks.items():
        score = accuracy(cocolab.compile(model, example), data)
        low, high = score.interval
        kept = sum(int(w.count_nonzero()) for w in model.gru.parameters() if w.ndim == 2)
        print(
            f"| {name} | {score.value:.1%} ({score.correct} of {score.samples}) | {100 * low:.1f} "
            f"to {100 * high:.1f} | {kept:,} | {cocolab.flops(model, example) / 1e6:.1f} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=float, default=20)
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--folder", type=Path, default=Path("build/pruned"))
    main(**vars(parser.parse_args()))
