"""The networks that the zoo defines, and how each gets its weights."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from cocolab.zoo.data import cifar10, fashion_mnist, sound
from cocolab.zoo.networks import checkpoints, mobilenet, resnet, vgg
from cocolab.zoo.networks.checkpoints import State
from cocolab.zoo.networks.digits_gru import DigitsGRU
from cocolab.zoo.networks.fashion_vgg import FashionVGG
from cocolab.zoo.preprocessing import IMAGENET, Preprocessing


@dataclass(frozen=True)
class Architecture:
    build: Callable[..., nn.Module]
    preprocessing: Preprocessing | None  # None for sound, which its dataset prepares.
    head: str | None  # The layer with one output for each class.
    bundled_weights: Path | None = None
    translate: Callable[[State], State] = dict  # From other libraries' names and shapes.
    # Of the bundled weights, as on a card.
    class_names: tuple[str, ...] | None = None
    trained_on: tuple[str, int] | None = None

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.preprocessing.shape if self.preprocessing else (sound.FRAMES, sound.BANDS)

    def untrained(self) -> nn.Module:
        """The same random weights every time, drawn without touching torch's own generator."""
        model = self._blank()
        generator = torch.Generator().manual_seed(0)
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                # He's rule keeps the scale of activations steady from one ReLU to the next.
                nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu", generator=generator)
                if layer.bias is not None:
                    nn.init.uniform_(layer.bias, -0.05, 0.05, generator=generator)
        resnet.damp_branches(model)
        mobilenet.damp_branches(model)
        return model

    def from_checkpoint(self, path: Path) -> nn.Module:
        state = checkpoints.apply_masks(checkpoints.read(path))
        state = self.translate({checkpoints.plain_name(name): state[name] for name in state})
        # A fine-tuned network has its own number of classes.
        head = state.get(f"{self.head}.weight")
        model = self._blank(len(head)) if head is not None and head.ndim == 2 else self._blank()
        checkpoints.load_into(model, state, path)
        return model

    def classes(self, model: nn.Module) -> int | None:
        return len(model.get_parameter(f"{self.head}.weight")) if self.head else None

    def _blank(self, *classes: int) -> nn.Module:
        """The network with its weights unset: built on no device, it draws no random numbers."""
        with torch.device("meta"):
            model = self.build(*classes)
        model.to_empty(device="cpu")
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.reset_parameters()
        return model


BUNDLED = Path(__file__).parents[1] / "bundled"
ARCHITECTURES = {
    "fashion-vgg": Architecture(
        FashionVGG,
        fashion_mnist.PREPROCESSING,
        head="head",
        bundled_weights=BUNDLED / "fashion-vgg.safetensors",
        class_names=fashion_mnist.CLASSES,
        trained_on=("fashion-mnist", 60_000),
    ),
    "fashion-resnet": Architecture(
        resnet.fashion_resnet,
        fashion_mnist.PREPROCESSING,
        head="fc",
        bundled_weights=BUNDLED / "fashion-resnet.safetensors",
        class_names=fashion_mnist.CLASSES,
        trained_on=("fashion-mnist", 58_000),
    ),
    "cifar-vgg": Architecture(
        vgg.cifar_vgg,
        cifar10.PREPROCESSING,
        head="classifier",
        bundled_weights=BUNDLED / "cifar-vgg.safetensors",
        class_names=cifar10.CLASSES,
        trained_on=("cifar10", 48_000),
    ),
    "cifar-resnet": Architecture(
        resnet.ResNet14,
        cifar10.PREPROCESSING,
        head="fc",
        bundled_weights=BUNDLED / "cifar-resnet.safetensors",
        class_names=cifar10.CLASSES,
        trained_on=("cifar10", 48_000),
    ),
    "digits-gru": Architecture(
        DigitsGRU,
        None,
        head="head",
        bundled_weights=BUNDLED / "digits-gru.safetensors",
        trained_on=("fsdd", 2400),
    ),
    "vgg16": Architecture(vgg.VGG16, IMAGENET, head="head.fc", translate=vgg.translate),
    "vgg16-convs": Architecture(
        vgg.VGG16Convolutions, IMAGENET, head=None, translate=vgg.convolutions_of
    ),
    "resnet18": Architecture(resnet.resnet18, IMAGENET, head="fc"),
    "resnet50": Architecture(resnet.resnet50, IMAGENET, head="fc"),
    "mobilenet-v2": Architecture(
        mobilenet.MobileNetV2, IMAGENET, head="classifier", translate=mobilenet.translate
    ),
    "vgg16-cifar": Architecture(vgg.VGG16Cifar, cifar10.PREPROCESSING, head="classifier"),
    "resnet18-cifar": Architecture(resnet.resnet18_cifar, cifar10.PREPROCESSING, head="fc"),
    "resnet50-cifar": Architecture(resnet.resnet50_cifar, cifar10.PREPROCESSING, head="fc"),
    "mobilenet-v2-cifar": Architecture(
        mobilenet.mobilenet_v2_cifar,
        cifar10.PREPROCESSING,
        head="classifier",
        translate=mobilenet.translate,
    ),
}
OTHER_SPELLINGS = {
    "mobilenetv2": "mobilenet-v2",
    "mobilenetv2_100": "mobilenet-v2",
    "mobilenetv2-cifar": "mobilenet-v2-cifar",
}
