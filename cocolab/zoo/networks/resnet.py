"""ResNet-18 and ResNet-50 (He et al., 2016), under timm's and torchvision's parameter names."""

from collections.abc import Sequence

from torch import Tensor, nn


class BasicBlock(nn.Module):
    """Two 3x3 convolutions, added to their input."""

    expansion = 1

    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _normalised_convolution(channels, width, 3, stride)
        self.conv2, self.bn2 = _normalised_convolution(width, width, 3)
        self.downsample = _shortcut(channels, width, stride)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn1(self.conv1(x)).relu()
        branch = self.bn2(self.conv2(branch))
        return (branch + self.downsample(x)).relu()


class Bottleneck(nn.Module):
    """A narrow 3x3 convolution between two 1x1 ones, added to their input."""

    expansion = 4

    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _normalised_convolution(channels, width, 1)
        self.conv2, self.bn2 = _normalised_convolution(width, width, 3, stride)
        self.conv3, self.bn3 = _normalised_convolution(width, width * self.expansion, 1)
        self.downsample = _shortcut(channels, width * self.expansion, stride)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn1(self.conv1(x)).relu()
        branch = self.bn2(self.conv2(branch)).relu()
        branch = self.bn3(self.conv3(branch))
        return (branch + self.downsample(x)).relu()


Block = type[BasicBlock] | type[Bottleneck]


class ResNet(nn.Module):
    """A 7x7 stem, four stages of residual blocks, an average and a linear head.

    For `small` pictures, of 32x32, the stem is 3x3 and keeps their size.
    """

    def __init__(
        self, block: Block, depths: Sequence[int], classes: int = 1000, *, small: bool = False
    ) -> None:
        super().__init__()
        size, stride = (3, 1) if small else (7, 2)
        self.conv1, self.bn1 = _normalised_convolution(3, 64, size, stride)
        self.maxpool = nn.Identity() if small else nn.MaxPool2d(3, stride=2, padding=1)
        self.layer1 = _stage(block, 64, 64, depths[0], stride=1)
        self.layer2 = _stage(block, 64 * block.expansion, 128, depths[1], stride=2)
        self.layer3 = _stage(block, 128 * block.expansion, 256, depths[2], stride=2)
        self.layer4 = _stage(block, 256 * block.expansion, 512, depths[3], stride=2)
        self.global_pool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(512 * block.expansion, classes)

    def forward(self, pictures: Tensor) -> Tensor:
        x = self.maxpool(self.bn1(self.conv1(pictures)).relu())
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(self.global_pool(x).flatten(1))


class ResNet14(nn.Module):
    """A ResNet for small pictures: three narrow stages of two blocks each."""

    def __init__(self, classes: int = 10, channels: int = 3, stem_stride: int = 1) -> None:
        super().__init__()
        self.conv1, self.bn1 = _normalised_convolution(channels, 16, 3, stem_stride)
        self.layer1 = _stage(BasicBlock, 16, 16, 2, stride=1)
        self.layer2 = _stage(BasicBlock, 16, 32, 2, stride=2)
        self.layer3 = _stage(BasicBlock, 32, 64, 2, stride=2)
        self.global_pool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(64, classes)

    def forward(self, pictures: Tensor) -> Tensor:
        x = self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(pictures)).relu())))
        return self.fc(self.global_pool(x).flatten(1))


def fashion_resnet(classes: int = 10) -> ResNet14:
    return ResNet14(classes, channels=1, stem_stride=2)


def resnet18(classes: int = 1000) -> ResNet:
    return ResNet(BasicBlock, (2, 2, 2, 2), classes)


def resnet50(classes: int = 1000) -> ResNet:
    return ResNet(Bottleneck, (3, 4, 6, 3), classes)


def resnet18_cifar(classes: int = 10) -> ResNet:
    return ResNet(BasicBlock, (2, 2, 2, 2), classes, small=True)


def resnet50_cifar(classes: int = 10) -> ResNet:
    return ResNet(Bottleneck, (3, 4, 6, 3), classes, small=True)


def damp_branches(model: nn.Module) -> None:
    """Scale random residual branches down, or each block would double its input's variance."""
    for block in model.modules():
        if isinstance(block, BasicBlock | Bottleneck):
            last = block.bn3 if isinstance(block, Bottleneck) else block.bn2
            nn.init.constant_(last.weight, 0.25)


def _stage(block: Block, channels: int, width: int, depth: int, stride: int) -> nn.Sequential:
    first = block(channels, width, stride)
    rest = [block(width * block.expansion, width, 1) for _ in range(depth - 1)]
    return nn.Sequential(first, *rest)


def _normalised_convolution(
    channels: int, filters: int, size: int, stride: int = 1
) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    convolution = nn.Conv2d(channels, filters, size, stride, padding=size // 2, bias=False)
    return convolution, nn.BatchNorm2d(filters)


def _shortcut(channels: int, filters: int, stride: int) -> nn.Module:
    if channels == filters and stride == 1:
        return nn.Identity()
    return nn.Sequential(*_normalised_convolution(channels, filters, 1, stride))
