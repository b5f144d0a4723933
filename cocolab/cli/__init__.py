"""The `cocolab` command."""

import sys
import warnings
from typing import Any

from cocolab.cli.commands import app
from cocolab.cli.tables import complain
from cocolab.errors import CocolabWarning, Error

__all__ = ["main"]


def main(arguments: list[str] | None = None) -> None:
    """Errors and warnings that are meant for the user are printed without a traceback."""
    usual = warnings.showwarning

    def show(message: Any, category: type[Warning], *place: Any, **stream: Any) -> None:
        if issubclass(category, CocolabWarning):
            complain("Warning", str(message))
        else:
            usual(message, category, *place, **stream)

    with warnings.catch_warnings():
        warnings.showwarning = show
        try:
            app(arguments, prog_name="cocolab")
        except Error as error:
            complain("Error", str(error))
            sys.exit(1)
