"""Files from the Hugging Face hub, and networks there in timm's layout."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from cocolab.errors import FileError, FormatError, InputError
from cocolab.zoo.data.classes import wordnet_ids
from cocolab.zoo.preprocessing import Preprocessing

# The classic protocol, 224 out of 256, for timm's published weights. Their configurations give
# each the crop that scores best (0.95 for the a1 ResNets); one for all keeps figures comparable.
CLASSIC_CROP = 0.875
# The arguments of timm's networks that the zoo's have too, and those that only training reads.
BUILT_WITH = {"global_pool": "avg", "in_chans": 3, "output_stride": 32}
HARMLESS = {"num_classes", "drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last"}
_NEEDS_TIMM = "Install cocolab with its `timm` extra."
_BUILD_IT = (
    "Build it in a file of your own and load that as file.py:factory, or pass the nn.Module itself."
)


class NotInZoo(InputError):
    """The repository holds a network that only timm itself can build."""


class Configuration(NamedTuple):
    architecture: str
    preprocessing: Preprocessing
    class_names: tuple[str, ...] | None


def fetch(repository: str, name: str) -> Path:
    """A file of the repository, from the hub's own cache if it was fetched before.

    A folder stands for a repository.
    """
    if Path(repository).is_dir():
        if not Path(repository, name).is_file():
            raise FileError(f"The folder {repository} has no {name}.")
        return Path(repository, name)
    import huggingface_hub  # Slow to import, and seldom needed.

    try:
        return Path(huggingface_hub.hf_hub_download(repository, name))
    except Exception as error:  # Its errors come from whichever HTTP library it is built on.
        raise FileError(
            f"Cannot fetch {name} of {repository} from the Hugging Face hub "
            f"({type(error).__name__}). Check the spelling and the connection."
        ) from error


def read_json(repository: str, name: str) -> dict[str, Any]:
    path = fetch(repository, name)
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError, RecursionError) as error:
        raise FormatError(f"The {name} of {repository} is damaged ({error!r:.80}).") from error


def name_of(repository: str) -> str:
    """What to call a repository's network.

    Cards go into files, so a folder's path is no part of it.
    """
    return Path(repository).name if Path(repository).is_dir() else repository


def read_configuration(repository: str, known: Collection[str]) -> Configuration:
    """What a repository in timm's layout says of its network."""
    configuration = read_json(repository, "config.json")
    try:
        architecture = str(configuration.get("architecture", ""))
        if architecture in known:
            stated = configuration["pretrained_cfg"]
            is_published = repository.startswith("timm/")
            found = Configuration(
                architecture,
                preprocessing_of(stated, CLASSIC_CROP if is_published else None),
                _class_names(configuration, is_published),
            )
            arguments = {"global_pool": configuration.get("global_pool", "avg")}
            arguments |= configuration.get("model_args") or {}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise FormatError(
            f"The config.json of {repository} is not as timm writes it ({error!r}). {_BUILD_IT}"
        ) from error
    if not architecture:
        raise InputError(f"{repository} is not a timm network, nor transformers'. {_BUILD_IT}")
    if architecture not in known:
        raise NotInZoo(f"{repository} is a {architecture:.60}, which the zoo lacks. {_NEEDS_TIMM}")
    for name, value in arguments.items():
        if name not in HARMLESS and (name, value) not in BUILT_WITH.items():
            raise NotInZoo(
                f"{repository} is a {architecture} with {name}={value!r:.40}, and the zoo's is "
                f"not. {_NEEDS_TIMM}"
            )
    return found


def preprocessing_of(stated: dict[str, Any], crop: float | None = None) -> Preprocessing:
    """What timm's `pretrained_cfg` states, with another crop if one is given."""
    channels, height, width = stated["input_size"]
    plain = Preprocessing(
        size=height if height == width else (height, width),
        mean=stated["mean"],
        deviation=stated["std"],
        interpolation=stated["interpolation"],
        channels="grey" if channels == 1 else "rgb",
    )
    crop = crop or stated.get("crop_pct") or CLASSIC_CROP  # which is timm's default too
    mode = stated.get("crop_mode", "center")
    if mode not in ("center", "squash"):
        raise ValueError(f"crop_mode is {mode}")
    if mode == "center":
        return Preprocessing.from_options(plain, crop=crop)
    return Preprocessing.from_options(plain, resize=(int(height / crop), int(width / crop)))


def _class_names(configuration: dict[str, Any], is_published: bool) -> tuple[str, ...] | None:
    if isinstance(names := configuration.get("label_names"), list):
        return tuple(map(str, names))
    is_imagenet = is_published and configuration.get("num_classes") == len(wordnet_ids())
    return wordnet_ids() if is_imagenet else None
