"""Keeps these tests away from the user's data and cache, and from the official addresses."""

import functools
import os
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import pytest

from cocolab.zoo.data import cifar10, fashion_mnist

DATA = os.environ.get("COCOLAB_DATA")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=folder)
    with HTTPServer(("127.0.0.1", 0), handler) as http:
        threading.Thread(target=http.serve_forever, daemon=True).start()
        yield SimpleNamespace(folder=folder, address=f"http://127.0.0.1:{http.server_port}")
        http.shutdown()


@pytest.fixture(autouse=True)
def official_site(server, tmp_path_factory, monkeypatch):
    """An empty folder that stands in for the datasets' official addresses."""
    home = tmp_path_factory.mktemp("home")
    site = server.folder / home.name
    site.mkdir()
    address = f"{server.address}/{site.name}"
    monkeypatch.setattr(fashion_mnist, "ADDRESS", address)
    monkeypatch.setattr(cifar10, "ADDRESS", f"{address}/cifar-10-binary.tar.gz")
    monkeypatch.setenv("no_proxy", ",".join(filter(None, [os.getenv("no_proxy"), "127.0.0.1"])))
    monkeypatch.setenv("COCOLAB_CACHE", str(home))
    monkeypatch.delenv("COCOLAB_DATA", raising=False)
    return site


@pytest.fixture
def real_data(official_site, monkeypatch):
    """Call it with the name of a dataset that the test needs under $COCOLAB_DATA."""

    def require(name):
        if not DATA or not Path(DATA, name).is_dir():
            pytest.skip(f"needs {name} under $COCOLAB_DATA")
        monkeypatch.setenv("COCOLAB_DATA", DATA)
        return Path(DATA, name)

    return require
