"""Networks and tokenizers that the `transformers` library defines, from the hub or a folder."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cocolab.errors import Error, FileError, FormatError, InputError
from cocolab.zoo.networks import hub, image_processors
from cocolab.zoo.preprocessing import Preprocessing

WEIGHTS, SHARDS = "model.safetensors", "model.safetensors.index.json"
# Some settings in config.json would have transformers read a pickle, or fetch code.
REFUSED_SETTINGS = ("transformers_weights", "quantization_config")


def load(source: str) -> nn.Module:
    """The network, as the class that saved it and in float32.

    No pickle or code of its own is run.
    """
    with _library(source) as transformers:
        _require_plain_settings(source, hub.read_json(source, "config.json"))
        _require_safetensors(source)
        configuration = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        kind: Any = transformers.AutoModel
        if configuration.architectures:
            kind = getattr(transformers, configuration.architectures[0], None)
            if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
                raise InputError(
                    f"{source} is a {configuration.architectures[0]!s:.60}, which transformers "
                    "does not define. Load the network yourself and pass the module."
                )
        model, found = kind.from_pretrained(
            source,
            use_safetensors=True,
            trust_remote_code=False,
            dtype=torch.float32,
            output_loading_info=True,
        )
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()  # it is mapped from the file, and would change with it
    if missing := sorted(found["missing_keys"]):  # transformers has filled them with noise
        raise FormatError(f"{source} lacks {len(missing)} weight(s), such as {missing[0]}.")
    # A head for another task may be left over, but not more of the layers that the network has.
    kinds = {_unnumbered(name) for name in model.state_dict()}
    if extra := sorted(name for name in found["unexpected_keys"] if _unnumbered(name) in kinds):
        raise FormatError(
            f"{source} holds {extra[0]}, which the network of its config.json lacks. "
            "Save the network again with save_pretrained."
        )
    return model


def _unnumbered(name: str) -> str:
    return re.sub(r"\d+", "", name)


def preprocessing(source: str) -> Preprocessing | None:
    """The preprocessing in `preprocessor_config.json`, if a `Preprocessing` can follow it."""
    with suppress(FileError), _library(source) as transformers:
        processor = transformers.AutoImageProcessor.from_pretrained(
            source, backend="pil", trust_remote_code=False
        )
        return image_processors.equivalent(processor)
    return None


def class_names(model: Any) -> tuple[str, ...] | None:
    """The class names of a classifier's configuration, unless they are placeholders."""
    names = tuple(str(name) for _, name in sorted((model.config.id2label or {}).items()))
    is_classifier = "Classification" in type(model).__name__
    return names if is_classifier and names and names[0] != "LABEL_0" else None


def load_tokenizer(source: str) -> Any:
    with _library(f"the tokenizer of {source}") as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    # Where its files are missing, transformers makes one that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise FileError(f"{source} has no tokenizer. Save one there with save_pretrained.")
    return tokenizer


def token_ids(source: str, text: str) -> list[int]:
    """The text's ids by that network's tokenizer, with no marks of start and end added."""
    return load_tokenizer(source)(text, add_special_tokens=False, verbose=False)["input_ids"]


@contextmanager
def _library(wanted: str) -> Iterator[Any]:
    try:
        import transformers
    except ImportError as error:
        raise InputError(
            f"Loading {wanted} needs transformers. Install cocolab with its `transformers` extra."
        ) from error
    bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()  # from a thread, they would land in any cell
    try:
        yield transformers
    except Error:
        raise
    except Exception as error:  # It passes on the errors of many other libraries.
        cause = str(error).strip().partition("\n")[0]
        raise FileError(
            f"transformers cannot load {wanted}, and cocolab runs no code that comes with a "
            f"network. It said: {cause}"
        ) from error
    finally:
        if bars:
            transformers.logging.enable_progress_bar()


def _require_plain_settings(source: str, settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        names_hub_code = "implementation" in name and "/" in json.dumps(value)
        if value and (name in REFUSED_SETTINGS or names_hub_code):
            raise InputError(
                f"The config.json of {source} sets {name}, which could run code. If you trust it, "
                "load the network yourself and pass the module."
            )
        if isinstance(value, dict):
            _require_plain_settings(source, value)


def _require_safetensors(source: str) -> None:
    """Refuses a repository with only a pickle, which transformers would ask the hub to convert."""
    with suppress(FileError):
        hub.fetch(source, WEIGHTS)
        return
    with suppress(FileError):
        shards = hub.read_json(source, SHARDS)["weight_map"].values()
        if all(Path(shard).suffix == ".safetensors" for shard in shards):
            return
    raise FileError(
        f"Cannot fetch {WEIGHTS} of {source}, and pickled weights are not read. Check the "
        "connection, or save the network with save_pretrained."
    )
