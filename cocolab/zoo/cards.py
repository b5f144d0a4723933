"""What is known about a network beyond its weights."""

from dataclasses import dataclass
from typing import Any, TypeVar

from cocolab.zoo.preprocessing import Preprocessing
from cocolab.zoo.text import USUAL_LENGTH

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
    tokenizer: str | None = None  # The hub id or the folder that has it.
    causal: bool | None = None  # Its outputs are the logits of each next token.

    @property
    def title(self) -> str:
        """The name to show, which owns up to weights that are not known to be trained."""
        if self.trained is None:
            return f"{self.name}, not known to be trained"
        return self.name if self.trained else f"{self.name}, untrained (random weights)"


def describe(model: object) -> ModelCard:
    """The card that `load_model` gave this network, or else what the network itself tells."""
    if isinstance(card := getattr(model, ATTRIBUTE, None), ModelCard):
        return card
    if getattr(model, "main_input_name", None) == "input_ids":
        return _of_text_model(model)
    return ModelCard(type(model).__name__)


def _of_text_model(model: Any) -> ModelCard:
    """One of transformers', whose classes are named after their tasks."""
    kind = type(model)
    causal = kind.__name__.endswith(("ForCausalLM", "LMHeadModel"))
    longest = getattr(getattr(model, "config", None), "max_position_embeddings", None) or 0
    return ModelCard(
        kind.__name__,
        input_shape=(longest if 1 < longest < USUAL_LENGTH else USUAL_LENGTH,),
        tokenizer=getattr(model, "name_or_path", None) or None,
        causal=causal if causal or kind.__module__.startswith("transformers.") else None,
    )


def attach(model: Network, card: ModelCard) -> Network:
    setattr(model, ATTRIBUTE, card)
    return model
