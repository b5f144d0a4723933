"""Train the bundled `digits-gru` on takes 5 to 44 of the spoken digits.

    python datasets/train_digits_gru.py > datasets/logs/digits-gru.txt

Takes 45 to 49 are held out for making choices. The test takes are not read.
"""

import time

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

import cocolab
from cocolab.zoo.networks.architectures import BUNDLED
from cocolab.zoo.networks.digits_gru import DigitsGRU

EPOCHS, BATCH, PEAK_RATE = 16, 48, 3e-3
HELD_OUT = 300

Pair = tuple[Tensor, Tensor]


def recordings() -> tuple[Pair, Pair]:
    """The (frames, digits) to learn from, and those held out."""
    data = cocolab.load_dataset("fsdd", split="train")
    frames, digits = torch.utils.data.default_collate(list(data))
    return (frames[:-HELD_OUT], digits[:-HELD_OUT]), (frames[-HELD_OUT:], digits[-HELD_OUT:])


def augment(frames: Tensor) -> Tensor:
    """Blank a run of frames and a run of bands in each recording (SpecAugment), and add noise."""

    def outside_a_run(length: int) -> Tensor:
        middles = torch.rand(len(frames), 1) * length
        return (torch.arange(length) - middles).abs() > torch.rand(len(frames), 1) * length / 10

    kept = outside_a_run(frames.shape[1])[:, :, None] & outside_a_run(frames.shape[2])[:, None]
    return (frames + 0.2 * torch.randn_like(frames)) * kept


def main() -> None:
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    (frames, digits), held_out = recordings()
    model = DigitsGRU()
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    rates = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, PEAK_RATE, EPOCHS * len(frames) // BATCH, pct_start=0.15
    )
    for epoch in range(1, EPOCHS + 1):
        model.train()
        losses = []
        for chosen in torch.randperm(len(frames)).split(BATCH):
            outputs = model(augment(frames[chosen]))
            loss = nn.functional.cross_entropy(outputs, digits[chosen], label_smoothing=0.1)
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimiser.step()
            rates.step()
            losses.append(loss.item())
        print(
            f"epoch {epoch:2}  loss {sum(losses) / len(losses):.3f}  "
            f"held-out accuracy {cocolab.evaluate(model.eval(), held_out):.2%}  "
            f"{time.process_time():.0f} core-seconds",
            flush=True,
        )
    save_file(model.state_dict(), BUNDLED / "digits-gru.safetensors")


if __name__ == "__main__":
    main()
