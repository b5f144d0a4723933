import pytest


@pytest.fixture
def forget(tmp_path_factory, monkeypatch):
    """Call it to start again with no blocks and no trials on disk."""

    def new_folders():
        for variable in ("COCOLAB_CACHE", "COCOLAB_RESULTS"):
            monkeypatch.setenv(variable, str(tmp_path_factory.mktemp("search")))

    new_folders()
    return new_folders
