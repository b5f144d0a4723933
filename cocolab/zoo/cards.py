"""What is known about a network beyond its weights."""

from dataclasses import dataclass
from typing import TypeVar

from cocolab.zoo.preprocessing import Preprocessing

# A plain attribute follows a module through `copy.deepcopy`, and stays out of its `state_dict`.
ATTRIBUTE = "cocolab_card"

Network = TypeVar("Network")


@dataclass(frozen=True)
class ModelCard:
    """A network's name, and what it expects. `None` stands for "not known"."""

    name: str
    trained: bool | None = None
    input_shape: tuple[int, ...] | None = None  # Of one sample, without the batch axis.
    preprocessing: Preprocessing | None = None
    classes: int | None = None
    one_at_a_time: bool = False  # It takes a batch only by running each sample on its own.

    @property
    def title(self) -> str:
        """The name to show, which owns up to weights that are not known to be trained."""
        if self.trained is None:
            return f"{self.name}, not known to be trained"
        return self.name if self.trained else f"{self.name}, untrained (random weights)"


def describe(model: object) -> ModelCard:
    """The card that `load_model` gave this network, or else one that claims nothing."""
    card = getattr(model, ATTRIBUTE, None)
    return card if isinstance(card, ModelCard) else ModelCard(type(model).__name__)


def attach(model: Network, card: ModelCard) -> Network:
    setattr(model, ATTRIBUTE, card)
    return model
