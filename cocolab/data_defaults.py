"""Gives data that states no preprocessing or order of classes those of its network."""

import copy
from typing import Any

from torch.utils.data import ConcatDataset, DataLoader, Subset


def for_network(data: Any, model: object, *, labelled: bool = True) -> Any:
    """The data with the network's preprocessing and order of classes, where it states none.

    Only what `load_dataset` gives leaves these open, so other data comes back as it is. A caller
    who reads no label says `labelled=False`, and labels of unknown order are then left out.
    """
    if isinstance(data, ConcatDataset):
        parts = [for_network(part, model, labelled=labelled) for part in data.datasets]
        is_same = all(new is old for new, old in zip(parts, data.datasets, strict=True))
        return data if is_same else ConcatDataset(parts)
    if isinstance(data, Subset | DataLoader):
        inner = for_network(data.dataset, model, labelled=labelled)
        if inner is not data.dataset:
            data = copy.copy(data)
            vars(data)["dataset"] = inner  # a DataLoader forbids the plain assignment
        return data
    settle = getattr(data, "for_network", None)
    return data if settle is None else settle(model, labelled=labelled)
