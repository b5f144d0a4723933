"""torch.export fills global caches that have no bound, about 0.3 MB for each small network."""

import contextlib
import linecache
from collections.abc import Iterator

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
