"""Any network that torchvision defines, by its name there."""

import inspect
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from cocolab.errors import InputError
from cocolab.support.options import suggest
from cocolab.zoo.cards import ModelCard, attach
from cocolab.zoo.networks import checkpoints, image_processors
from cocolab.zoo.networks.libraries import UNTRAINED, from_checkpoint, library
from cocolab.zoo.preprocessing import Preprocessing

PREFIX = "torchvision/"
# With their published weights, and so with any that started from those, they rescale their input.
FROM_TENSORFLOW = ("googlenet", "inception_v3")


def by_name(source: str, weights: Path | None) -> nn.Module:
    """The network `torchvision/ARCHITECTURE.WEIGHTS`, by default with its `DEFAULT` weights."""
    architecture, _, tag = source.removeprefix(PREFIX).partition(".")
    with library("torchvision", source) as torchvision:
        models, is_untrained = torchvision.models, tag == UNTRAINED
        published = _published(models, architecture, "" if is_untrained else tag)
        names = tuple(published.meta.get("categories", ())) or None
        build, classes = models.get_model_builder(architecture), None
        if weights is None and not is_untrained:
            model = build(weights=published, progress=False)
        else:
            build = partial(build, **_options(build, None if is_untrained else published))
            model, classes = _with_own_weights(build, weights)
        preprocessing = _preprocessing(published.transforms())
        card = ModelCard(
            source.removesuffix(f".{UNTRAINED}"),
            trained=weights is not None or not is_untrained,
            input_shape=preprocessing.shape if preprocessing else None,
            preprocessing=preprocessing,
            classes=classes or (len(names) if names else None),
            class_names=None if weights or is_untrained else names,
        )
        return attach(model, card)


def _published(models: Any, architecture: str, tag: str) -> Any:
    if architecture not in (known := models.list_models()):
        raise InputError(f"torchvision has no {architecture!r}. {suggest(architecture, known)}")
    choices = models.get_model_weights(architecture).__members__
    if (tag := tag.upper() or "DEFAULT") not in choices:
        raise InputError(
            f"torchvision's {architecture} has no weights called {tag!r}. {suggest(tag, choices)}"
        )
    return choices[tag]


def _options(build: Any, published: Any) -> dict[str, Any]:
    """The keywords that build a network as for those weights, if any, and download nothing."""
    options: dict[str, Any] = {}
    if "weights_backbone" in inspect.signature(build).parameters:
        options["weights_backbone"] = None
    if build.__name__ in FROM_TENSORFLOW:
        options = {"aux_logits": False, "init_weights": False, "transform_input": bool(published)}
    if published and build.__name__.startswith("vit_"):
        options["image_size"] = published.meta["min_size"][0]
    return options


def _with_own_weights(build: Any, weights: Path | None) -> tuple[nn.Module, int | None]:
    if weights is None:
        return build(), None
    state = checkpoints.read(weights)
    # Auxiliary heads serve only in training, and a checkpoint may or may not have them.
    kept = (name for name in state if not checkpoints.plain_name(name).lower().startswith("aux"))
    return from_checkpoint(build, {name: state[name] for name in kept}, weights)


def _preprocessing(transform: Any) -> Preprocessing | None:
    """The weights' own transform. Only a classifier's gives pictures of one size."""
    if type(transform).__name__ != "ImageClassification":
        return None
    preprocessing = Preprocessing(
        size=transform.crop_size[0],
        resize=transform.resize_size[0],
        interpolation=transform.interpolation.value,
        mean=transform.mean,
        deviation=transform.std,
    )
    return preprocessing if image_processors.does_the_same(preprocessing, transform) else None
