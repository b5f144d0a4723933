import pytest

import cocolab

PATIENCE = 120


@pytest.fixture
def opened(tmp_path):
    benches = []

    def open_one(*given, **options):
        options = {"background": False, "folder": tmp_path} | options
        benches.append(cocolab.Workbench(*given, **options))
        assert benches[-1].wait(PATIENCE)
        return benches[-1]

    yield open_one
    for bench in benches:
        bench.close()
        assert bench.wait(PATIENCE)
