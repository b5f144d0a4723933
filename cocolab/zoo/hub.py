"""Files from the Hugging Face hub, and networks there in timm's layout."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from cocolab.errors import FileError, FormatError, InputError
from cocolab.zoo.preprocessing import Preprocessing

# The classic protocol, 224 out of 256. timm's configurations give each set of weights the crop
# that suits it best (0.95 for the a1 ResNets); one crop for all keeps figures comparable.
CROP = 0.875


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


def read_configuration(repository: str, known: Collection[str]) -> tuple[str, Preprocessing]:
    """The architecture of a repository's network, and its preprocessing."""
    configuration = read_json(repository, "config.json")
    try:
        architecture = configuration.get("architecture", "")
        if architecture in known:
            stated = configuration["pretrained_cfg"]
            _, height, width = stated["input_size"]
            return architecture, Preprocessing.from_options(
                Preprocessing(
                    size=height if height == width else (height, width),
                    mean=stated["mean"],
                    deviation=stated["std"],
                    interpolation=stated["interpolation"],
                ),
                crop=CROP,
            )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise FormatError(
            f"The config.json of {repository} is not as timm writes it ({error!r}). "
            "Build the network in a file of your own, and load that as file.py:factory."
        ) from error
    raise InputError(
        f"{repository} is {f'a {architecture}' if architecture else 'not a timm network'}, and the "
        f"zoo defines only timm's {', '.join(known)}. Build it in a file of your own and load "
        "that as file.py:factory, or pass the nn.Module itself."
    )
