"""A small recurrent network that tells which digit was spoken."""

from torch import Tensor, nn

from cocolab.zoo.data.sound import BANDS

UNITS = 256


class DigitsGRU(nn.Module):
    """Two GRU layers over (batch, frames, bands), and a linear head on their mean over time."""

    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        self.gru = nn.GRU(BANDS, UNITS, num_layers=2, batch_first=True)
        self.head = nn.Linear(UNITS, classes)

    def forward(self, frames: Tensor) -> Tensor:
        states, _ = self.gru(frames)
        return self.head(states.mean(1))
