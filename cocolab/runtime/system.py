"""What differs from one operating system to the next."""

import contextlib
import ctypes
import gc
import os
import platform
import sys
from collections.abc import Callable, Iterator
from functools import cache

import torch

_IMPORTED_BY = os.getpid()


@cache
def give_way_address() -> int:
    """The C function with which a waiting thread offers its core to another."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def avoid_lost_threads() -> None:
    """Keep torch to one thread in a forked child.

    A forked child inherits torch's OpenMP pool without its threads, and would wait for ever.
    """
    if os.getpid() != _IMPORTED_BY and torch.get_num_threads() > 1:
        torch.set_num_threads(1)


@cache
def _openmp_setter() -> Callable[[int], object]:
    """`omp_set_num_threads` of the library that torch is linked to, where it can be found."""
    from cocolab.support.torch_private import EXTENSION_FILE  # too heavy for every fork

    try:
        return ctypes.CDLL(EXTENSION_FILE).omp_set_num_threads
    except (OSError, AttributeError):
        return lambda _: None


@contextlib.contextmanager
def torch_on_this_thread() -> Iterator[None]:
    """Wake none of torch's threads, which would go on spinning on the cores that kernels need.

    Unlike `torch.set_num_threads`, it changes nothing for the program's other threads.
    """
    usual = torch.get_num_threads()
    _openmp_setter()(1)
    try:
        yield
    finally:
        _openmp_setter()(usual)


def return_free_memory() -> None:
    """Give freed memory back to the system. glibc would keep gigabytes of it between two stages."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def after_fork(action: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)
