import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch

from cocolab.runtime.executor import Executor


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture(scope="session")
def backend():
    """As pyproject.toml declares it, which holds even if the installed metadata is older."""
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    value = project["entry-points"]["torch_dynamo_backends"]["cocolab"]
    return EntryPoint("cocolab", value, "torch_dynamo_backends").load()


@pytest.fixture
def plans(monkeypatch):
    """The executor of each plan that has run."""
    ran, run = [], Executor.run
    monkeypatch.setattr(Executor, "run", lambda self, *args: ran.append(self) or run(self, *args))
    return ran
