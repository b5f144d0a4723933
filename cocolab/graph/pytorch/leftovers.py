"""What torch.export leaves in memory for good, about 0.3 MB for each small network."""

import contextlib
import linecache
from collections.abc import Iterator
from typing import Any

from torch._subclasses import FakeTensorMode
from torch.fx import graph_module


@contextlib.contextmanager
def leaving_nothing_behind() -> Iterator[None]:
    sources = getattr(getattr(graph_module, "_loader", None), "eval_cache", {})
    earlier = set(sources)
    try:
        yield
    finally:
        FakeTensorMode.cache_clear()
        for name in sources.keys() - earlier:  # the Python that fx wrote for each graph
            del sources[name]
            linecache.cache.pop(name, None)


def release(program: Any) -> None:
    """Free the symbolic sizes of a program that will not be used again.

    They form a cycle through C++, which Python's garbage collector cannot see.
    """
    for node in program.graph.find_nodes(op="placeholder"):
        mode = getattr(node.meta.get("val"), "fake_mode", None)
        if mode is not None and mode.shape_env is not None:
            vars(mode.shape_env).clear()
