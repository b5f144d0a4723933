"""`load_dataset`: from a name or a path to a torch Dataset."""

import warnings
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

from cocolab.errors import CocolabWarning, FileError, FormatError, InputError
from cocolab.options import refuse_unknown, suggest
from cocolab.zoo import arrays, cifar10, downloads, fashion_mnist, folders, fsdd, listings, text
from cocolab.zoo.cards import ModelCard, describe
from cocolab.zoo.classes import Classes
from cocolab.zoo.preprocessing import IMAGENET, Preprocessing
from cocolab.zoo.samples import Samples, Transform
from cocolab.zoo.text import USUAL_LENGTH, TokenWindows

TEXTS = {"ptb": text.load_ptb, "tinyshakespeare": text.load_shakespeare}
NAMED: dict[str, Callable[[str, Transform | None], Samples]] = {
    "fashion-mnist": fashion_mnist.load,
    "fashion-mnist-sample": fashion_mnist.load_sample,
    "cifar10": cifar10.load,
    "fsdd": fsdd.load,
    **TEXTS,
}


def load_dataset(
    source: str | PathLike[str],
    split: str = "test",
    *,
    transform: Transform | None = None,
    classes: Classes | None = None,
) -> Samples:
    """A Dataset of (input, label) pairs, or of bare inputs where the source has no labels.

    source: a name, a folder or tar of pictures, an `.npz`, or a `.txt` file.
    split: "train" or "test"; for folders and ptb also "val". Undivided data is given whole.
    transform: from a Pillow picture to an input, such as a `Preprocessing`. For sound it
        takes the waveform, and for text it is a `TokenWindows`.
    classes: the network's class names in the order of its outputs, or each name's index.
    """
    if not isinstance(source, str | PathLike) or source == "":
        raise InputError(f"A dataset's source is a name or a path, not {source!r:.60}.")
    if transform is not None and not callable(transform):
        raise InputError(f"transform must be a function of one sample, not {transform!r:.60}.")
    if isinstance(source, str) and source in NAMED:
        refuse_unknown([split], ["train", "test", *["val", "valid"] * (source == "ptb")], "split")
        _refuse_classes(source, classes)
        samples = NAMED[source](split, transform)
        # Fashion-MNIST's own preprocessing is what the zoo's network expects, and needs no word.
        guessed = source == "cifar10"
    else:
        refuse_unknown([split], folders.SPLIT_FOLDERS, "split")
        samples = _from_path(_find(source), split, transform, classes)
        guessed = samples.transform is not None
    if transform is None and (guessed or is_text(source)):
        usual = samples.transform or TokenWindows()
        warnings.warn(
            f"No transform was given for {source}, so the usual one is used: {usual}. "
            "Give transform= if the network was trained with another.",
            CocolabWarning,
            stacklevel=2,
        )
    return samples


def preprocessing_for(model: object, source: object, **stated: Any) -> Transform | None:
    """The `transform` with which to load a dataset for a network. None leaves it the usual one.

    `stated` is as for `Preprocessing.from_options`. An ONNX file knows no more than its input's
    size and channels, so those are used wherever the usual ones would not fit. For text,
    `size` is the tokens in a window.
    """
    card = describe(model)
    stated = {name: value for name, value in stated.items() if value is not None}
    if is_text(source):
        return _windows_for(card, stated)
    if source == "fsdd":
        _refuse_stated(stated, "sound")
        return None
    channels, *sides = card.input_shape or (None,)
    takes_pictures = channels in (1, 3) and len(sides) == 2
    misfits = _usual_shape(source) not in (None, card.input_shape)
    if card.preprocessing is None and takes_pictures and (stated or misfits):
        stated = {"size": sides} | ({"channels": "grey"} if channels == 1 else {}) | stated
    if not stated:
        return card.preprocessing
    return Preprocessing.from_options(card.preprocessing, **stated)


def is_text(source: object) -> bool:
    if not isinstance(source, str | PathLike):
        return False
    return source in TEXTS or Path(source).suffix.lower() == ".txt"


def _windows_for(card: ModelCard, stated: dict[str, Any]) -> TokenWindows:
    """Another network's tokenizer would give ids that run, and a score that means nothing."""
    _refuse_stated({name: stated[name] for name in stated if name != "size"}, "text")
    if card.tokenizer is None:
        raise InputError(
            f"The tokenizer of {card.name} is not known. Load the text in Python, as "
            "load_dataset(source, transform=cocolab.zoo.TokenWindows(tokenizer))."
        )
    return TokenWindows(card.tokenizer, stated.get("size", *card.input_shape or (USUAL_LENGTH,)))


def _refuse_stated(stated: dict[str, Any], kind: str) -> None:
    if stated:
        raise InputError(f"{next(iter(stated))} is for pictures. Leave it out for {kind}.")


def _usual_shape(source: object) -> tuple[int, ...] | None:
    """That of a dataset's inputs if no transform is given. None if they need not be pictures."""
    if not isinstance(source, str | PathLike) or Path(source).suffix.lower() == ".npz":
        return None
    if source not in NAMED:
        return IMAGENET.shape
    return (cifar10 if source == "cifar10" else fashion_mnist).PREPROCESSING.shape


def _find(source: str | PathLike[str]) -> Path:
    candidates = [Path(source).expanduser(), *downloads.places(str(source))]
    for path in candidates:
        if path.exists():
            return path
    raise FileError(
        f"No dataset {str(source)!r}: it is not a path, and not under $COCOLAB_DATA or in the "
        f"cache. Give its path, or a built-in name. {suggest(source, NAMED)}"
    )


def _from_path(
    path: Path, split: str, transform: Transform | None, classes: Classes | None
) -> Samples:
    if path.is_dir() or listings.is_tar(path.name):
        return folders.load(path, split, transform or IMAGENET, classes)
    if path.name.lower() == folders.TABLE:
        return folders.load(path.parent, split, transform or IMAGENET, classes)
    if path.suffix.lower() == ".npz":
        _refuse_classes(str(path), classes)
        return arrays.load(path, transform)
    if is_text(path):
        _refuse_classes(str(path), classes)
        return text.load_file(path, transform)
    raise FormatError(
        f"{path} is not a folder, a tar, an .npz or a .txt. For pictures, give their folder."
    )


def _refuse_classes(source: str, classes: Classes | None) -> None:
    if classes is not None:
        raise InputError(f"classes= is for folders and tars. Leave it out for {source}.")
