"""MobileNet-V2 (Sandler et al., 2018), under the parameter names of timm's `mobilenetv2_100`."""

from torch import Tensor, nn
from torch.nn.functional import relu6

from cocolab.zoo.networks.checkpoints import renamed

# Filters, blocks and the first block's stride, in each stage.
STAGES = ((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))
STEM, EXPANSION, HEAD = 32, 6, 1280


class Separable(nn.Module):
    """The first block: a depthwise 3x3 convolution, and a 1x1 one with no activation."""

    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        self.conv_dw, self.bn1 = _depthwise(channels, stride=1)
        self.conv_pw, self.bn2 = _pointwise(channels, filters)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn2(self.conv_pw(relu6(self.bn1(self.conv_dw(x)))))


class InvertedResidual(nn.Module):
    """Widen, filter each channel alone, and narrow again. The input is added where it fits."""

    def __init__(self, channels: int, filters: int, stride: int) -> None:
        super().__init__()
        self.conv_pw, self.bn1 = _pointwise(channels, channels * EXPANSION)
        self.conv_dw, self.bn2 = _depthwise(channels * EXPANSION, stride)
        self.conv_pwl, self.bn3 = _pointwise(channels * EXPANSION, filters)
        self.adds_input = channels == filters and stride == 1

    def forward(self, x: Tensor) -> Tensor:
        branch = relu6(self.bn1(self.conv_pw(x)))
        branch = relu6(self.bn2(self.conv_dw(branch)))
        branch = self.bn3(self.conv_pwl(branch))
        return branch + x if self.adds_input else branch


class MobileNetV2(nn.Module):
    """The whole classifier. For `small` pictures, of 32x32, the first two strides are 1."""

    def __init__(self, classes: int = 1000, *, small: bool = False) -> None:
        super().__init__()
        self.conv_stem = nn.Conv2d(3, STEM, 3, stride=1 if small else 2, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(STEM)
        channels = STAGES[0][0]
        self.blocks = nn.Sequential(nn.Sequential(Separable(STEM, channels)))
        for number, (filters, depth, stride) in enumerate(STAGES[1:]):
            first = InvertedResidual(channels, filters, 1 if small and number == 0 else stride)
            rest = [InvertedResidual(filters, filters, 1) for _ in range(depth - 1)]
            self.blocks.append(nn.Sequential(first, *rest))
            channels = filters
        self.conv_head, self.bn2 = _pointwise(channels, HEAD)
        self.global_pool = nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Linear(HEAD, classes)

    def forward(self, pictures: Tensor) -> Tensor:
        x = self.blocks(relu6(self.bn1(self.conv_stem(pictures))))
        x = relu6(self.bn2(self.conv_head(x)))
        return self.classifier(self.global_pool(x).flatten(1))


def mobilenet_v2_cifar(classes: int = 10) -> MobileNetV2:
    return MobileNetV2(classes, small=True)


def damp_branches(model: nn.Module) -> None:
    """Scale random residual branches down, or ReLU6 would soon give little but 0 and 6."""
    for block in model.modules():
        if isinstance(block, InvertedResidual) and block.adds_input:
            nn.init.constant_(block.bn3.weight, 0.25)


def translate(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A checkpoint of timm's or torchvision's MobileNet-V2, in the names used here."""
    return renamed(state, _torchvision_names())


def _torchvision_names() -> dict[str, str]:
    """Maps torchvision's names, which number all the layers in one sequence, to ours."""
    separable = {"0.0": "conv_dw", "0.1": "bn1", "1": "conv_pw", "2": "bn2"}
    inverted = {"0.0": "conv_pw", "0.1": "bn1", "1.0": "conv_dw", "1.1": "bn2"}
    inverted |= {"2": "conv_pwl", "3": "bn3"}
    names = {"features.0.0": "conv_stem", "features.0.1": "bn1", "classifier.1": "classifier"}
    names |= {"features.18.0": "conv_head", "features.18.1": "bn2"}
    blocks = [f"{stage}.{n}" for stage, (_, depth, _) in enumerate(STAGES) for n in range(depth)]
    for number, block in enumerate(blocks, start=1):
        for theirs, ours in (separable if number == 1 else inverted).items():
            names[f"features.{number}.conv.{theirs}"] = f"blocks.{block}.{ours}"
    return names


def _pointwise(channels: int, filters: int) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    return nn.Conv2d(channels, filters, 1, bias=False), nn.BatchNorm2d(filters)


def _depthwise(channels: int, stride: int) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    convolution = nn.Conv2d(channels, channels, 3, stride, padding=1, groups=channels, bias=False)
    return convolution, nn.BatchNorm2d(channels)
