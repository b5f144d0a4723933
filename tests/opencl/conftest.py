import os

import pytest

from cocolab.compiler.opencl.device import DeviceError, chosen_device

# Or PoCL would compile each kernel again for every size of work-group.
os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
os.environ.setdefault("POCL_MAX_PTHREAD_COUNT", "2")


@pytest.fixture(autouse=True)
def device():
    try:
        return chosen_device()
    except DeviceError as lack:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(lack))


@pytest.fixture(autouse=True)
def _no_records_of_other_tests(tmp_path, monkeypatch):
    monkeypatch.setattr("cocolab.tuning.records.cache_folder", lambda topic: tmp_path / topic)
