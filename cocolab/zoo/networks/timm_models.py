"""Any network that timm defines: by its name there, or from a repository in timm's layout."""

from contextlib import suppress
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from cocolab.errors import InputError
from cocolab.support.options import suggest
from cocolab.zoo.cards import ModelCard, attach
from cocolab.zoo.data.classes import wordnet_ids
from cocolab.zoo.networks import checkpoints, hub, image_processors
from cocolab.zoo.networks.libraries import UNTRAINED, from_checkpoint, library
from cocolab.zoo.preprocessing import Preprocessing

PREFIX = "timm/"


def by_name(source: str, weights: Path | None) -> nn.Module:
    """The network `timm/ARCHITECTURE.TAG`. With no tag, it has timm's default weights."""
    name = source.removeprefix(PREFIX).removesuffix(f".{UNTRAINED}")
    with library("timm", source) as timm:
        architecture, _, tag = name.partition(".")
        if not timm.is_model(architecture):
            nearest = get_close_matches(architecture, timm.list_models(), cutoff=0)  # of a thousand
            raise InputError(f"timm has no {name!r}. {suggest(architecture, nearest)}")
        every = timm.list_pretrained()
        published = [each for each in every if each.partition(".")[0] == architecture]
        if tag and name not in published:
            advice = suggest(name, published) if published else "Leave the tag out."
            raise InputError(f"timm has no weights called {name!r}. {advice}")
        is_trained = bool(published) and not source.endswith(f".{UNTRAINED}")
        model = _built(partial(timm.create_model, name), weights, pretrained=is_trained)
        names = None
        if is_trained and not weights and model.num_classes == len(wordnet_ids()):
            names = wordnet_ids()
        return _with_card(timm, model, PREFIX + name, is_trained or bool(weights), names)


def from_repository(repository: str, weights: Path | None) -> nn.Module:
    """The network of a hub repository or a folder, built as its `config.json` says."""
    with library("timm", repository) as timm:
        configuration = hub.read_json(repository, "config.json")
        if not weights:
            hub.fetch(repository, "model.safetensors")  # or timm would look for a pickle
        # timm saves the kind of pool, but does not read it back.
        pool = (configuration.get("model_args") or {}).get("global_pool")
        pool = configuration.get("global_pool") if pool is None else pool
        source = f"{'local-dir' if Path(repository).is_dir() else 'hf-hub'}:{repository}"
        build = partial(timm.create_model, source, global_pool=pool)
        model, names = _built(build, weights, pretrained=True), configuration.get("label_names")
        names = tuple(map(str, names)) if isinstance(names, list) else None
        return _with_card(timm, model, hub.name_of(repository), True, names)


def _built(build: Any, weights: Path | None, *, pretrained: bool) -> Any:
    if weights is None:
        return build(pretrained=pretrained)
    return from_checkpoint(build, checkpoints.read(weights), weights)[0]


def _with_card(
    timm: Any, model: Any, name: str, trained: bool, class_names: tuple[str, ...] | None
) -> nn.Module:
    stated = timm.data.resolve_model_data_config(model)
    card = ModelCard(
        name,
        trained=trained,
        input_shape=tuple(stated["input_size"]),
        preprocessing=_preprocessing(stated, timm.data.create_transform(**stated)),
        classes=model.num_classes or None,
        class_names=class_names,
    )
    return attach(model, card)


def _preprocessing(stated: dict[str, Any], transform: Any) -> Preprocessing | None:
    """timm's own transform for scoring, if a `Preprocessing` can follow it."""
    with suppress(ValueError):
        preprocessing = hub.preprocessing_of(stated)
        if image_processors.does_the_same(preprocessing, transform):
            return preprocessing
    return None
