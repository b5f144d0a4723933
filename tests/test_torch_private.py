"""torch's private names are spelt in one file."""

import ast
from collections.abc import Iterator
from pathlib import Path

import cocolab

SOURCE = Path(cocolab.__file__).parent
HOME = SOURCE / "support" / "torch_private.py"


def private_names(source: str) -> Iterator[tuple[str, str]]:
    """Each name with one leading underscore, and the root of the import or chain that it is in."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import():
                chains = [each.name for each in node.names]
            case ast.ImportFrom():
                chains = [f"{node.module}.{each.name}" for each in node.names]
            case ast.Attribute(attr=name) if name.startswith("_"):
                chains = [f"{ast.unparse(node).partition('.')[0]}.{node.attr}"]
            case ast.Constant(value=str(text)) if text.isidentifier():
                chains = [f".{text}"]
            case _:
                chains = []
        for root, *names in (chain.split(".") for chain in chains):
            yield from ((root, n) for n in names if n.startswith("_") and not n.startswith("__"))


def test_no_other_file_spells_a_private_name_of_torch():
    known = {name for _, name in private_names(HOME.read_text())}
    assert {"_pytree", "_schema", "_version", "_forward_hooks", "_NormBase"} <= known
    found = [
        f"{path.relative_to(SOURCE)}: {name}"
        for path in set(SOURCE.rglob("*.py")) - {HOME}
        for root, name in private_names(path.read_text())
        if root in ("torch", "nn", "fx", "functional") or (name in known and root != "self")
    ]
    assert not found
