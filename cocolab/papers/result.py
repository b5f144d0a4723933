"""What a result is made of: a function that measures, one that draws, and their options."""

import inspect
import os
import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cocolab.errors import InputError
from cocolab.papers.verdicts import Line
from cocolab.support.options import is_finite_number, suggest

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


@dataclass(frozen=True)
class Findings:
    """What a result's `measure` gives.

    `notes` are sentences for the reader. `data` is for the figure, and must suit JSON.
    """

    lines: list[Line]
    notes: list[str] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Result:
    name: str
    title: str
    measure: Callable[..., Findings]
    draw: Callable[[Findings], "Figure"]

    @property
    def options(self) -> dict[str, type]:
        """The keyword-only parameters of `measure`, each with its type."""
        parameters = inspect.signature(self.measure, eval_str=True).parameters.values()
        return {
            parameter.name: (typing.get_args(parameter.annotation) or [parameter.annotation])[0]
            for parameter in parameters
            if parameter.kind is parameter.KEYWORD_ONLY
        }

    def checked(self, given: dict[str, Any]) -> dict[str, Any]:
        """The options, each as its type. A value may be text, and None means the default.

        It may be text, as on a command line. None means the default.
        """
        known = self.options
        for name in given.keys() - known.keys():
            advice = suggest(name, known) if known else "It takes none."
            raise InputError(f"{self.name} has no option {name!r}. {advice}")
        return {
            name: _converted(name, value, known[name])
            for name, value in sorted(given.items())
            if value is not None
        }


def _converted(name: str, value: Any, kind: type) -> Any:
    if kind is Path and isinstance(value, str | os.PathLike) and value:
        return Path(value).expanduser()
    if kind in (bool, int, float):
        text = str(value).strip().lower()
        try:
            number = {"true": True, "false": False}[text] if kind is bool else kind(text)
            if kind is bool or is_finite_number(number):
                return number
        except (KeyError, ValueError):
            pass
    elif isinstance(value, kind):
        return value
    raise InputError(f"{name} must be {_KINDS.get(kind, 'a path')}, not {value!r}.")
