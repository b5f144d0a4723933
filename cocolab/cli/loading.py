"""From the options of `run` and `sweep` to a network and its data."""

from typing import Annotated, Any, NamedTuple, get_type_hints

from torch import nn
from torch.utils.data import Subset
from typer import Option

from cocolab.cli.arguments import numbers
from cocolab.cli.groups import Group
from cocolab.explore.study.splits import Split, calibration_data, split_for_calibration
from cocolab.zoo import load_dataset, preprocessing_for
from cocolab.zoo.data.classes import as_typed
from cocolab.zoo.data.samples import Samples


def _picture(text: str) -> Any:
    return Option(help=text, rich_help_panel="Preprocessing (by default, the network's own)")


class Reading(NamedTuple):
    """How the user says that pictures are to be read. None stands for "not given"."""

    classes: Annotated[
        str | None,
        Option(help="Names between commas, in the order of the outputs; or 'sorted' or 'numbers'."),
    ] = None
    preprocessing: Annotated[
        str | None,
        _picture("'imagenet', 'cifar10' or 'fashion-mnist'; the options below change it."),
    ] = None
    size: Annotated[
        str | None,
        _picture("The centre crop: SIDE or HEIGHT,WIDTH. For text, the tokens in a window."),
    ] = None
    resize: Annotated[str | None, _picture("The shorter side before the crop.")] = None
    mean: Annotated[str | None, _picture("One number, or one for each channel.")] = None
    deviation: Annotated[str | None, _picture("One number, or one for each channel.")] = None
    scale: Annotated[float | None, _picture("The value of white, such as 1 or 255.")] = None
    channels: Annotated[str | None, _picture("'rgb', 'bgr' or 'grey'.")] = None

    def options_for(self, network: nn.Module, data: str) -> dict[str, Any]:
        """Return the keywords of `load_dataset`."""
        kinds = {"size": int, "resize": int, "mean": float, "deviation": float}
        stated = {name: numbers(name, getattr(self, name), kind) for name, kind in kinds.items()}
        stated |= {"scale": self.scale, "channels": self.channels}
        transform = preprocessing_for(network, data, self.preprocessing, **stated)
        return {"transform": transform, "classes": as_typed(self.classes)}


ReadingOptions = Annotated[Reading, Group(get_type_hints(Reading, include_extras=True), Reading)]


def load_split(
    network: nn.Module, data: str, calibration: str | None, reading: Reading, *, calibrates: bool
) -> Split:
    options = reading.options_for(network, data)
    scored = load_dataset(data, **options)
    if not calibrates:
        return Split(None, scored.for_network(network), "")
    return split_for_calibration(scored, data, calibration, network, **options)


def load_calibration(network: nn.Module, data: str, reading: Reading) -> Samples:
    return calibration_data(data, network, **reading.options_for(network, data))


def at_most(count: int | None, data: Any) -> Any:
    """Take evenly spaced samples, because data is often sorted by class."""
    if count is None or count >= len(data):
        return data
    return Subset(data, [number * len(data) // count for number in range(count)])
