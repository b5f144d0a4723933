"""Train the bundled `fashion-resnet`, which takes a few minutes.

    python datasets/train_fashion_resnet.py > datasets/logs/fashion-resnet.txt

The last 2,000 training pictures are held out, for making choices. The test split is not read.
"""

import time

import torch
from safetensors.torch import save_file
from torch.nn import functional

import cocolab
from cocolab.batches import batches
from cocolab.pruning.muon import Muon
from cocolab.zoo.networks import resnet
from cocolab.zoo.networks.architectures import BUNDLED

EPOCHS, BATCH, RATE, HELD_OUT = 3, 128, 0.05, 2000


def main() -> None:
    pictures, labels = next(batches(cocolab.load_dataset("fashion-mnist", "train"), 60_000))
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    model = resnet.fashion_resnet().to(memory_format=torch.channels_last)
    optimiser, steps = Muon(model.parameters(), RATE), (len(pictures) - HELD_OUT) // BATCH
    falling = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, EPOCHS * steps)
    for epoch in range(EPOCHS):
        started = time.process_time()
        model.train()
        for chosen in torch.randperm(len(pictures) - HELD_OUT)[: steps * BATCH].view(steps, BATCH):
            optimiser.zero_grad()
            functional.cross_entropy(model(pictures[chosen]), labels[chosen]).backward()
            optimiser.step()
            falling.step()
        held_out = cocolab.evaluate(model.eval(), (pictures[-HELD_OUT:], labels[-HELD_OUT:]))
        seconds = time.process_time() - started
        print(f"epoch {epoch + 1}: held-out accuracy {held_out:.2%}, {seconds:.0f} core-seconds")
    state = {key: value.contiguous() for key, value in model.state_dict().items()}
    save_file(state, BUNDLED / "fashion-resnet.safetensors")


if __name__ == "__main__":
    main()
