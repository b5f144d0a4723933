"""Finds the code that makes a notebook's answers, so that nothing else in it need be run."""

import ast
import re
import symtable
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

# These run the code that follows them as it is, and would hide the names that it sets.
_WRAPPING_MAGIC = re.compile(r"\A\s*%%(?:time|capture)\b.*|^( *)%time +", re.MULTILINE)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Statement:
    source: str
    sets: frozenset[str]  # the names that it binds, or whose values it may change
    reads: frozenset[str]


def needed_for(names: Iterable[str], cells: Iterable[str]) -> list[str]:
    """In order, the statements that set these names, or anything that those go on to read."""
    statements, wanted = list(_statements(cells)), {*names, "*"}
    while True:
        needed = [statement for statement in statements if statement.sets & wanted]
        more = wanted.union(*(statement.reads for statement in needed))
        if more == wanted:
            return [statement.source for statement in needed]
        wanted = more


def defines(cell: str, name: str) -> bool:
    """Whether the cell defines the name, judged by its text alone, which may not parse."""
    return bool(re.search(rf"^\s*(def {name}\b|{name}\s*=)", cell, re.MULTILINE))


def syntax_error(cell: str) -> str:
    """What is wrong with the cell, or nothing."""
    try:
        _parsed(cell)
    except (SyntaxError, ValueError, RecursionError) as error:
        return f"{type(error).__name__}: {error}"
    return ""


def _parsed(cell: str) -> ast.Module:
    from IPython.core.inputtransformer2 import TransformerManager

    source = TransformerManager().transform_cell(_WRAPPING_MAGIC.sub(r"\1", cell))
    compile(source, "its cell", "exec")  # which finds more than parsing does
    return ast.parse(source)


def _statements(cells: Iterable[str]) -> Iterator[Statement]:
    set_by_calling: dict[str, set[str]] = {}
    for cell in cells:
        for node in [] if syntax_error(cell) else _parsed(cell).body:
            source, inside = ast.unparse(node), list(ast.walk(node))
            table = symtable.symtable(source, "its cell", "exec")
            sets = {s.get_name() for s in table.get_symbols() if s.is_assigned() or s.is_imported()}
            reads = set(_globals_in(table))
            changed = {name for part in inside for name in _changed_by(part)}
            if isinstance(node, _DEFINITIONS):
                declared = (part.names for part in inside if isinstance(part, ast.Global))
                set_by_calling[node.name] = (changed & reads).union(*declared)
            else:
                sets.update(changed, *(set_by_calling.get(n, ()) for n in reads))
            yield Statement(source, frozenset(sets), frozenset(reads))


def _globals_in(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced())
    for child in table.get_children():
        yield from _globals_in(child)


def _changed_by(node: ast.AST) -> list[str]:
    """The names that a node may change: `table` in `table[0] = 1` and in `table.append(1)`, and `*`
    in `from math import *`."""
    match node:
        case ast.alias(name="*"):
            return ["*"]
        case (
            ast.Subscript(value=owner, ctx=ast.Store())
            | ast.Attribute(value=owner, ctx=ast.Store())
            | ast.Expr(value=ast.Call(func=ast.Attribute(value=owner)))
        ):
            while isinstance(owner, ast.Subscript | ast.Attribute):
                owner = owner.value
            return [owner.id] if isinstance(owner, ast.Name) else []
    return []
