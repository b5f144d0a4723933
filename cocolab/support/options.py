"""Settings that are declared once, and checks whose messages say what would have been right.

A dataclass's field made by `setting` carries its help and its range. The checks, the command
line's options, the workbench's controls and the keys of stored results are all made from that.
"""

import difflib
import inspect
import math
import reprlib
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from types import SimpleNamespace
from typing import Any

from cocolab.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What is known of one setting. A `bool` needs only its help."""

    help: str  # one line, short enough to go under a control
    detail: str = ""  # what `--help` and the docstring add to that
    choices: tuple[str, ...] = ()
    within: tuple[int, int] | None = None  # the range of a number
    check: Callable[[Any], Any] | None = None  # in place of those two; it returns the tidy value
    slider: tuple[int, int] | None = None  # the ends of its control, if they are not `within`
    is_path: bool = False  # it may name a file, so its text keeps its letter case
    for_3x3: bool = False  # a recipe's field that does nothing to a network with no 3x3 kernels
    has_option: bool = False  # a flag that is spelt --NAME as well as --flag NAME=VALUE
    tunes: tuple[str, ...] = ()  # the tuning tasks that read a flag, and so have it in their keys
    # `settings_of` takes these from the field.
    name: str = ""
    type: Any = None
    default: Any = None  # `dataclasses.MISSING` where a function makes it

    @property
    def full_help(self) -> str:
        listed = f"One of {', '.join(self.choices)}." if self.choices else ""
        return " ".join(filter(None, [self.help, listed, self.detail]))

    def checked(self, value: Any) -> Any:
        """Return the value in its one canonical form, or refuse it."""
        if self.check is not None:
            return self.check(value)
        if self.choices and value not in self.choices:
            hint = suggest(value, self.choices)
            raise InputError(f"{self.name}={value!r} is not available. {hint}")
        if self.type is bool and not isinstance(value, bool):
            raise InputError(f"{self.name} must be True or False, not {value!r}.")
        if self.within is not None:
            return (number if self.type is float else whole_number)(self.name, value, *self.within)
        return value


def setting(default: Any, help: str, **facts: Any) -> Any:
    """Declare a dataclass's field, with the facts of `Setting`. A function makes the default."""
    metadata = {"setting": Setting(help=help, **facts)}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


def settings_of(record: type) -> Mapping[str, Setting]:
    """Return a dataclass's settings by name, in the order of their declarations."""
    return {
        each.name: replace(known, name=each.name, type=each.type, default=each.default)
        for each in fields(record)
        if (known := each.metadata.get("setting"))
    }


def check_settings(record: object) -> None:
    """Check each setting of a new dataclass, frozen or not, and put it in its canonical form."""
    for name, known in settings_of(record.__class__).items():
        object.__setattr__(record, name, known.checked(getattr(record, name)))


def document(target: object, heading: str, record: type) -> None:
    """Add the help of a dataclass's settings to a docstring."""
    lines = [f"    {name}: {known.full_help}" for name, known in settings_of(record).items()]
    target.__doc__ = "\n".join([inspect.getdoc(target) or "", "", f"{heading}:", *lines])


class Selection(SimpleNamespace):
    """Some settings, as attributes, for code that must not depend on the others."""

    key: list[object]  # what tells one selection from another in a stored record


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


def number(name: str, value: Any, least: float, most: float) -> float:
    if not is_finite_number(value) or not least <= value <= most:
        raise InputError(f"{name} must be a number from {least} to {most}, not {shown(value)}.")
    return float(value)


def is_finite_number(value: object) -> bool:
    """Whether a float can hold it."""
    try:
        return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    except OverflowError:
        return False
