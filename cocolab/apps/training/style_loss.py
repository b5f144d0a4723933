"""How far a picture is from a photograph's content in a painting's style."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from cocolab.zoo import load_model

FEATURE_NETWORK = "timm/resnet18.a1_in1k"
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CONTENT, OUTLINE, GRAMS, PATCHES = 1.0, 4.0, 1.0, 8.0
_PATCH, _DIRECTIONS, _DRAWN, _SCALES = 5, 48, 2048, 3


class StyleLoss(nn.Module):
    """Gatys's losses on a ResNet's features, and two on pixels, which its strides see poorly."""

    def __init__(self, painting: Tensor) -> None:
        super().__init__()
        resnet = load_model(FEATURE_NETWORK).requires_grad_(False).get_submodule
        stem = nn.Sequential(resnet("conv1"), resnet("bn1"), nn.ReLU())
        self.stages = nn.ModuleList(
            [stem, nn.Sequential(resnet("maxpool"), resnet("layer1")), resnet("layer2")]
        ).to(painting.device)
        self._grams = [_gram(features) for features in self._features(painting)]
        self._pyramid = _pyramid(painting)

    def forward(self, made: Tensor, photograph: Tensor) -> Tensor:
        # A shift keeps the network from learning where the ResNet's strides do not look.
        top, left = torch.randint(4, (2,)).tolist()
        made, photograph = (x.roll((top, left), (2, 3))[..., 4:, 4:] for x in (made, photograph))
        features = self._features(made)
        with torch.no_grad():
            wanted = self._features(photograph)[-1]
        content = _relative_error(features[-1], wanted)
        outline = functional.mse_loss(_outline(made), _outline(photograph)) / 0.25
        grams = sum(map(_relative_error, map(_gram, features), self._grams))
        patches = sum(map(_sliced_distance, _pyramid(made), self._pyramid))
        return CONTENT * content + OUTLINE * outline + GRAMS * grams + PATCHES * patches

    def _features(self, pictures: Tensor) -> list[Tensor]:
        mean, deviation = (pictures.new_tensor(v)[:, None, None] for v in (_MEAN, _DEVIATION))
        found = [(pictures - mean) / deviation]
        for stage in self.stages:
            found.append(stage(found[-1]))
        return found[1:]


def _relative_error(given: Tensor, wanted: Tensor) -> Tensor:
    return (given - wanted).square().mean() / wanted.square().mean()


def _gram(features: Tensor) -> Tensor:
    """Covariances over the whole batch, so that a sky may be calmer than a crowd."""
    rows = features.movedim(1, -1).flatten(0, 2)
    rows = rows - rows.mean(0)
    return rows.T @ rows / len(rows)


def _outline(pictures: Tensor) -> Tensor:
    """Light and dark, a little blurred, and without the picture's own brightness."""
    grey = functional.avg_pool2d(pictures.mean(1, keepdim=True), 4, stride=2)
    return grey - grey.mean((2, 3), keepdim=True)


def _pyramid(pictures: Tensor) -> list[Tensor]:
    return [functional.avg_pool2d(pictures, 2**level) for level in range(_SCALES)]


def _sliced_distance(made: Tensor, painting: Tensor) -> Tensor:
    """The Wasserstein distance between two pictures' small patches, along random directions."""
    directions = functional.normalize(torch.randn(3 * _PATCH**2, _DIRECTIONS), dim=0)
    ours, theirs = (
        (directions.to(x.device).T @ _some_patches(x).T).sort().values for x in (made, painting)
    )
    return (ours - theirs).abs().mean()


def _some_patches(pictures: Tensor) -> Tensor:
    count, _, height, width = pictures.shape
    limits = count, height - _PATCH + 1, width - _PATCH + 1
    sample, top, left = (torch.randint(limit, (_DRAWN, 1, 1)) for limit in limits)
    steps = torch.arange(_PATCH)
    places = (sample * height + top + steps[:, None]) * width + left + steps
    pixels = pictures.movedim(1, -1).flatten(0, 2)
    return pixels.index_select(0, places.flatten().to(pictures.device)).reshape(_DRAWN, -1)
