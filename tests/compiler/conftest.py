import pytest
import torch


@pytest.fixture
def exports(monkeypatch):
    """Gains an entry whenever torch.export runs."""
    calls, export = [], torch.export.export

    def counted(module, *args, **kwargs):
        calls.append(type(module))
        return export(module, *args, **kwargs)

    monkeypatch.setattr(torch.export, "export", counted)
    return calls
