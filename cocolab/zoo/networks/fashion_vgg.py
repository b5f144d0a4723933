"""The embedded default: a six-layer VGG for 28x28 grey pictures."""

from torch import Tensor, nn

# Of Fashion-MNIST's training pixels, on a scale of 0 to 1.
MEAN, DEVIATION = 0.2860, 0.3530


class FashionVGG(nn.Module):
    """Three stages of two convolutions each, then an average and a linear head."""

    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *_stage(1, 32), nn.MaxPool2d(2), *_stage(32, 64), nn.MaxPool2d(2), *_stage(64, 128)
        )
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.head = nn.Linear(128, classes)

    def forward(self, pictures: Tensor) -> Tensor:
        return self.head(self.pool(self.features(pictures)).flatten(1))


def _stage(channels: int, filters: int) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for inputs in (channels, filters):
        convolution = nn.Conv2d(inputs, filters, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(filters), nn.ReLU(inplace=True)]
    return layers
