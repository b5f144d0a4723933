"""Each network at its usual size and in a small form, with random weights and an example."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import cocolab
from figures.networks.shufflenet import shufflenet_v2
from figures.networks.unet import UNet
from figures.networks.yolo import YoloV8

Example = tuple[Tensor, ...]
Maker = Callable[[bool], tuple[nn.Module, Example]]  # given whether the form is to be small

YOLOX_FILE = "onnx-detectors/yolox_nano.onnx"
TOKENS, SMALL_TOKENS = 128, 12
SMALL_ENCODER = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}


class FirstResult(nn.Module):
    """A network of `transformers`, as a function from tensors to its logits or last states."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        masking = {} if attention_mask is None else {"attention_mask": attention_mask}
        return self.network(x, **masking)[0]


def picture(side: int) -> Example:
    return (torch.randn(1, 3, side, side),)


def of_transformers(name: str, **settings: Any) -> nn.Module:
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(**settings))


def on_pictures(
    name: str, sides: tuple[int, int], usual: dict[str, Any], smaller: dict[str, Any], small: bool
) -> tuple[nn.Module, Example]:
    settings = {"num_labels": 1000, **usual, **({"num_labels": 10, **smaller} if small else {})}
    return FirstResult(of_transformers(name, **settings)), picture(sides[small])


def yolox(_: bool) -> tuple[nn.Module, Example]:
    """The public file, which is trained, and small already."""
    network = cocolab.load_model(Path(os.environ["COCOLAB_DATA"], YOLOX_FILE))
    return network, (255 * torch.rand(1, 3, 416, 416),)


def bert(small: bool) -> tuple[nn.Module, Example]:
    """BERT-base, on a sentence whose last quarter is padding."""
    settings = {**SMALL_ENCODER, "vocab_size": 100} if small else {}
    length = SMALL_TOKENS if small else TOKENS
    mask = (torch.arange(length) < length * 3 // 4).long()[None]
    network = of_transformers("BertModel", **settings)
    return FirstResult(network), (torch.randint(1, 100, (1, length)) * mask, mask)


def whisper(small: bool) -> tuple[nn.Module, Example]:
    """The encoder of Whisper tiny, on 30 s of sound."""
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    sizes = {"d_model": 24, "encoder_layers": 2, "encoder_ffn_dim": 48, "max_source_positions": 20}
    settings = WhisperConfig(**(sizes if small else {}))
    frames = 2 * settings.max_source_positions
    return FirstResult(WhisperEncoder(settings)), (torch.randn(1, settings.num_mel_bins, frames),)


def llama(small: bool) -> tuple[nn.Module, Example]:
    """The sizes of SmolLM2-135M, on a prompt."""
    usual = {"hidden_size": 576, "num_hidden_layers": 30, "intermediate_size": 1536}
    usual |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}
    smaller = {**SMALL_ENCODER, "num_key_value_heads": 1, "vocab_size": 100}
    network = of_transformers("LlamaForCausalLM", use_cache=False, **(smaller if small else usual))
    tokens = torch.randint(100, (1, SMALL_TOKENS if small else TOKENS))
    return FirstResult(network), (tokens, torch.ones_like(tokens))


NETWORKS: dict[str, Maker] = {
    "yolox": yolox,
    "yolov8": lambda small: (YoloV8(4, 5), picture(96)) if small else (YoloV8(), picture(640)),
    "shufflenet": lambda small: (
        (shufflenet_v2(20, (3, 2), 32), picture(64)) if small else (shufflenet_v2(), picture(224))
    ),
    "unet": lambda small: (UNet(16, 2), picture(24)) if small else (UNet(), picture(256)),
    "vit": partial(
        on_pictures, "ViTForImageClassification", (224, 64), {}, {**SMALL_ENCODER, "image_size": 64}
    ),
    "dinov2": partial(
        on_pictures,
        "Dinov2Model",
        (224, 56),
        {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518},
        {**SMALL_ENCODER, "image_size": 70},
    ),
    "swin": partial(
        on_pictures,
        "SwinForImageClassification",
        (224, 64),
        {},
        {
            "image_size": 64,
            "embed_dim": 16,
            "depths": [2, 2],
            "num_heads": [2, 4],
            "window_size": 4,
        },
    ),
    "mobilevit": partial(
        on_pictures,
        "MobileViTForImageClassification",
        (256, 128),
        {},
        {"hidden_sizes": [16, 16, 16], "neck_hidden_sizes": [8, 8, 8, 16, 16, 16, 32]},
    ),
    "segformer": partial(
        on_pictures,
        "SegformerForSemanticSegmentation",
        (512, 64),
        {"num_labels": 150},
        {"hidden_sizes": [8, 16, 20, 32], "depths": [1, 1, 1, 1], "decoder_hidden_size": 16},
    ),
    "convnext": partial(
        on_pictures,
        "ConvNextForImageClassification",
        (224, 64),
        {"layer_scale_init_value": 0.5},
        {"hidden_sizes": [16, 32], "depths": [1, 2], "num_stages": 2},
    ),
    "efficientnet": partial(
        on_pictures,
        "EfficientNetForImageClassification",
        (224, 64),
        {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280},
        {"width_coefficient": 0.25, "depth_coefficient": 0.3, "hidden_dim": 320},
    ),
    "bert": bert,
    "whisper": whisper,
    "llama": llama,
}


def network_of(name: str, *, small: bool = False) -> tuple[nn.Module, Example]:
    torch.manual_seed(0)
    network, example = NETWORKS[name](small)
    return with_statistics(network, example), example


def with_statistics(network: nn.Module, example: Example) -> nn.Module:
    """Fit each BatchNorm to the example. A random network's answer would otherwise fade to zero."""
    norms = [layer for layer in network.eval().modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        nn.init.ones_(norm.weight)
        norm.train().momentum = 1.0
    if norms:
        with torch.no_grad():
            network(*example)
    return network.eval()
