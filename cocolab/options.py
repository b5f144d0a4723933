"""Checks on keyword options, with messages that say what would have been right."""

import difflib
import math
from collections.abc import Collection, Iterable
from numbers import Integral, Real

from cocolab.errors import InputError


def suggest(name: object, known: Collection[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or all of them."""
    close = difflib.get_close_matches(str(name), known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known)}."


def refuse_unknown(given: Iterable[str], known: Collection[str], kind: str) -> None:
    for name in given:
        if name not in known:
            raise InputError(f"Unknown {kind} {name!r}. {suggest(name, known)}")


def whole_number(name: str, value: object, least: int, most: int) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise InputError(f"{name} must be a whole number from {least} to {most}, not {value!r}.")
    return int(value)


def is_finite_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
