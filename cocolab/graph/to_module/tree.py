"""Finds each layer and tensor a place in a module, as near to its own name as torch allows."""

from collections.abc import Iterable

from torch import Tensor, nn

# Set on a layer whose path had to differ from its name, so that a recipe can still use the name.
SOURCE_NAME = "cocolab_source_name"


class Tree:
    """Adds layers and tensors to a module by their names.

    A dot leads into a submodule. A part of a name that is taken gains an underscore.
    """

    def __init__(self, root: nn.Module, layer_names: Iterable[str]) -> None:
        self._reserved = set(map(_path_for, layer_names))
        self._groups = {"": root}

    def add_layer(self, name: str, layer: nn.Module) -> str:
        group, part, path = self._place(_path_for(name), is_layer=True)
        group.add_module(part, layer)
        if path != name:
            setattr(layer, SOURCE_NAME, name)
        return path

    def add_tensor(self, name: str, tensor: Tensor) -> str:
        group, part, key = self._place(name, is_layer=False)
        if isinstance(tensor, nn.Parameter):
            group.register_parameter(part, tensor)
        else:
            group.register_buffer(part, tensor)
        return key

    def _place(self, name: str, *, is_layer: bool) -> tuple[nn.Module, str, str]:
        """The module to add to, the attribute there, and the whole path."""
        # In a graph, a name that starts with "%" is that of a node.
        *outer, last = (part or "_" for part in name.lstrip("%").split("."))
        prefix = ""

        def is_taken(part: str) -> bool:
            is_mine = is_layer and prefix + part == name
            reserved = prefix + part in self._reserved and not is_mine
            group = self._groups[prefix]
            is_its_own = part in dir(type(group)) or (not prefix and part == "program")
            return reserved or is_its_own or hasattr(group, part)

        for part in outer:
            while f"{prefix}{part}." not in self._groups:
                if is_taken(part):
                    part += "_"
                else:
                    self._groups[f"{prefix}{part}."] = nn.Module()
                    self._groups[prefix].add_module(part, self._groups[f"{prefix}{part}."])
            prefix += f"{part}."
        while is_taken(last):
            last += "_"
        return self._groups[prefix], last, prefix + last


def _path_for(name: str) -> str:
    """Choose a layer's path.

    A layer that is called after its weight `conv.weight` keeps it under that very key.
    """
    return name.removesuffix(".weight")
