"""VGG-16 (Simonyan and Zisserman, 2015), under timm's parameter names."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn

from cocolab.zoo.networks.checkpoints import renamed

# Filters and convolutions in each stage. Every stage ends by halving the picture.
WIDTHS, DEPTHS = (64, 128, 256, 512, 512), (2, 2, 3, 3, 3)
NARROW_WIDTHS = (32, 64, 96, 128, 192)  # what two cores can train in an hour
HIDDEN = 4096
TORCHVISION_NAMES = {
    "classifier.0": "pre_logits.fc1",
    "classifier.3": "pre_logits.fc2",
    "classifier.6": "head.fc",
}


class VGG16Convolutions(nn.Module):
    """The 13 convolutions with their ReLUs and 5 pools: the part that papers on pruning time."""

    def __init__(self) -> None:
        super().__init__()
        self.features = _features()

    def forward(self, pictures: Tensor) -> Tensor:
        return self.features(pictures)


class VGG16(nn.Module):
    """The whole classifier, for pictures of 224x224. Dropout, which only trains, is left out."""

    def __init__(self, classes: int = 1000) -> None:
        super().__init__()
        self.features = _features()
        # timm writes the two hidden layers as convolutions over the whole 7x7 map. They are
        # matrix products, and are written so here; a checkpoint's weights are flattened to fit.
        self.pre_logits = nn.Sequential(
            OrderedDict(
                fc1=nn.Linear(512 * 7 * 7, HIDDEN),
                act1=nn.ReLU(inplace=True),
                fc2=nn.Linear(HIDDEN, HIDDEN),
                act2=nn.ReLU(inplace=True),
            )
        )
        self.head = nn.Sequential(OrderedDict(fc=nn.Linear(HIDDEN, classes)))

    def forward(self, pictures: Tensor) -> Tensor:
        return self.head(self.pre_logits(self.features(pictures).flatten(1)))


class VGG16Cifar(nn.Module):
    """VGG-16 for 32x32 pictures, which the pools leave as one pixel.

    BatchNorm lets it be trained.
    """

    def __init__(self, classes: int = 10, widths: Sequence[int] = WIDTHS) -> None:
        super().__init__()
        self.features = _features(widths, normalised=True)
        self.classifier = nn.Linear(widths[-1], classes)

    def forward(self, pictures: Tensor) -> Tensor:
        return self.classifier(self.features(pictures).flatten(1))


def cifar_vgg(classes: int = 10) -> VGG16Cifar:
    return VGG16Cifar(classes, NARROW_WIDTHS)


def translate(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A checkpoint of timm's or torchvision's VGG-16, in the names and shapes used here."""
    return {
        name: value.flatten(1) if name.startswith("pre_logits") and value.ndim == 4 else value
        for name, value in renamed(state, TORCHVISION_NAMES).items()
    }


def convolutions_of(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A checkpoint of VGG-16, without its linear layers."""
    linear = ("classifier.", "pre_logits.", "head.")
    return {name: value for name, value in state.items() if not name.startswith(linear)}


def _features(widths: Sequence[int] = WIDTHS, *, normalised: bool = False) -> nn.Sequential:
    layers: list[nn.Module] = []
    channels = 3
    for filters, convolutions in zip(widths, DEPTHS, strict=True):
        for _ in range(convolutions):
            layers.append(nn.Conv2d(channels, filters, 3, padding=1))
            if normalised:
                layers.append(nn.BatchNorm2d(filters))
            layers.append(nn.ReLU(inplace=True))
            channels = filters
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers)
