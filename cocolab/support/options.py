"""Checks on keyword options, with messages that say what would have been right."""

import difflib
import math
import reprlib
from collections.abc import Collection, Hashable, Iterable
from numbers import Integral, Real
from types import SimpleNamespace

from cocolab.errors import InputError


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 3, 80, 80

    def repr_int(self, x: int, level: int) -> str:
        """Python refuses to spell a number of thousands of digits."""
        return repr(x) if abs(x) < 10**30 else f"a number of {int(math.log10(abs(x))) + 1} digits"


def shown(value: object) -> str:
    """A value for a message, cut short however long, large or deeply nested it is."""
    return _Brief().repr(value)


def suggest(name: object, known: Collection[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or all of them."""
    close = difflib.get_close_matches(name if isinstance(name, str) else shown(name), known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known)}."


def refuse_unknown(given: Iterable[str], known: Collection[str], kind: str) -> None:
    for name in given:
        if not isinstance(name, Hashable) or name not in known:
            raise InputError(f"Unknown {kind} {shown(name)}. {suggest(name, known)}")


def whole_number(name: str, value: object, least: int, most: int) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise InputError(
            f"{name} must be a whole number from {least} to {most}, not {shown(value)}."
        )
    return int(value)


def is_finite_number(value: object) -> bool:
    """Whether a float can hold it."""
    try:
        return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    except OverflowError:
        return False


class Selection(SimpleNamespace):
    """Some settings, as attributes, for code that must not depend on the others."""

    key: list[object]  # what tells one selection from another in a stored record
