"""Networks and data: cocolab's own, the hub's and the user's."""

from cocolab.zoo.cards import ModelCard, describe
from cocolab.zoo.data.text import TokenWindows
from cocolab.zoo.datasets import load_dataset, preprocessing_for
from cocolab.zoo.models import load_model
from cocolab.zoo.preprocessing import Preprocessing

__all__ = [
    "ModelCard",
    "Preprocessing",
    "TokenWindows",
    "describe",
    "load_dataset",
    "load_model",
    "preprocessing_for",
]
