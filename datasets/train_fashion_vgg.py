"""Train the bundled `fashion-vgg`, resuming from its checkpoint if there is one.

    python datasets/train_fashion_vgg.py FOLDER

FOLDER holds Fashion-MNIST's four `.gz` files. The test split is scored once, at the end.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from tqdm import tqdm

from cocolab.zoo.networks import fashion_vgg

EPOCHS, BATCH, PEAK_RATE = 5, 128, 0.15
CHECKPOINT = Path("fashion-vgg.checkpoint")
WEIGHTS = Path(fashion_vgg.__file__).with_name("bundled") / "fashion-vgg.safetensors"


def read(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    def values(name: str, header: int) -> Tensor:
        raw = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(raw, np.uint8, offset=header))

    pictures = values("images-idx3", 16).view(-1, 1, 28, 28) / 255
    return (pictures - fashion_vgg.MEAN) / fashion_vgg.DEVIATION, values("labels-idx1", 8).long()


def train(model: nn.Module, pictures: Tensor, labels: Tensor) -> None:
    steps = len(pictures) // BATCH
    optimiser = torch.optim.SGD(
        model.parameters(), PEAK_RATE, 0.9, weight_decay=5e-4, nesterov=True
    )
    rates = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, PEAK_RATE, EPOCHS * steps, pct_start=0.2, anneal_strategy="linear"
    )
    parts = {"model": model, "optimiser": optimiser, "rates": rates}
    if CHECKPOINT.exists():
        for name, state in torch.load(CHECKPOINT).items():
            parts[name].load_state_dict(state)
    for epoch in range(rates.last_epoch // steps, EPOCHS):
        torch.manual_seed(epoch)
        batches = torch.randperm(len(pictures))[: steps * BATCH].view(steps, BATCH)
        for chosen in tqdm(batches, desc=f"epoch {epoch + 1}", mininterval=10):
            loss = nn.functional.cross_entropy(
                model(pictures[chosen]), labels[chosen], label_smoothing=0.05
            )
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            rates.step()
        torch.save({name: part.state_dict() for name, part in parts.items()}, CHECKPOINT)


def main(folder: Path) -> None:
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    model = fashion_vgg.FashionVGG().to(memory_format=torch.channels_last)
    train(model, *read(folder, "train"))
    save_file({name: value.contiguous() for name, value in model.state_dict().items()}, WEIGHTS)

    pictures, labels = read(folder, "t10k")
    with torch.no_grad():
        guesses = torch.cat([model.eval()(batch).argmax(1) for batch in pictures.split(250)])
    print(f"test accuracy {(guesses == labels).float().mean():.2%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
