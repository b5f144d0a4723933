"""The `cocolab` command."""

import io
import sys
import warnings
from typing import Any

from cocolab.cli.console import complain
from cocolab.errors import CocolabWarning, Error

__all__ = ["main"]


def main(arguments: list[str] | None = None) -> None:
    """Errors and warnings that are meant for the user are printed without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # redirected on Windows, it has no arrows
        sys.stdout.reconfigure(errors="backslashreplace")
    usual = warnings.showwarning

    def show(message: Any, category: type[Warning], *place: Any, **stream: Any) -> None:
        if issubclass(category, CocolabWarning):
            complain("Warning", str(message))
        else:
            usual(message, category, *place, **stream)

    with warnings.catch_warnings():
        warnings.showwarning = show
        try:
            _dispatch(arguments)
        except Error as error:
            complain("Error", str(error))
            sys.exit(1)


def _dispatch(arguments: list[str] | None) -> None:
    """A build runs `mlgo` once for each file, so it must not wait for the others' torch."""
    words = sys.argv[1:] if arguments is None else arguments
    if words[:1] == ["mlgo"]:
        from cocolab.cli import mlgo

        mlgo.app(words[1:], prog_name="cocolab mlgo")
    else:
        from cocolab.cli import commands

        commands.app(arguments, prog_name="cocolab")
