"""For an answer that must run in the notebook's own process, as one that is called back does."""

from collections.abc import Callable
from typing import Any

from cocolab.course import worker
from cocolab.course.exercise import complaint
from cocolab.course.time_limit import TimeIsUp, patience
from cocolab.errors import Error


def patiently(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, with a failure or an endless loop of Python as a cocolab error."""
    try:
        with patience(worker.SECONDS):
            return function(*arguments)
    except TimeIsUp:
        raise Error(worker.ENDLESS) from None
    except Error:
        raise
    except Exception as error:
        raise Error(complaint(error)) from error
