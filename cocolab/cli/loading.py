"""From the options of `run` and `sweep` to a network and its data."""

from typing import Any, NamedTuple

from torch import nn
from torch.utils.data import Subset

from cocolab.cli.arguments import numbers
from cocolab.explore.study.splits import Split, calibration_data, split_for_calibration
from cocolab.zoo import load_dataset, preprocessing_for
from cocolab.zoo.data.classes import as_typed
from cocolab.zoo.data.samples import Samples


class Reading(NamedTuple):
    """How the user says that pictures are to be read. None stands for "not given"."""

    classes: str | None
    size: str | None
    resize: str | None
    mean: str | None
    deviation: str | None
    scale: float | None
    channels: str | None
    preprocessing: str | None = None

    def options_for(self, network: nn.Module, data: str) -> dict[str, Any]:
        """The keywords of `load_dataset`."""
        kinds = {"size": int, "resize": int, "mean": float, "deviation": float}
        stated = {name: numbers(name, getattr(self, name), kind) for name, kind in kinds.items()}
        stated |= {"scale": self.scale, "channels": self.channels}
        transform = preprocessing_for(network, data, self.preprocessing, **stated)
        return {"transform": transform, "classes": as_typed(self.classes)}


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
    """Evenly spaced samples, because data is often sorted by class."""
    if count is None or count >= len(data):
        return data
    return Subset(data, [number * len(data) // count for number in range(count)])
