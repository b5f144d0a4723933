"""Kernels really run, but the tuner's clock moves only as the test says."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from cocolab.compiler.opencl import records, tuner
from cocolab.compiler.opencl.kernels.convolution import Schedule
from cocolab.compiler.opencl.tasks import Task
from cocolab.errors import CocolabWarning
from cocolab.tuning import without_records
from cocolab.tuning.records import path_of
from tests.opencl.support import lowered, on_device, small
from tests.support import assert_matches


@pytest.fixture(autouse=True)
def _a_device_that_likes_groups_of_4_by_2(monkeypatch):
    now, options = [0.0], Task.options.func

    def seconds(timer, launches):
        now[0] += 0.01
        return 1 + abs(timer.schedule.group_tiles - 4) + abs(timer.schedule.group_filters - 2)

    def of_one_program(task):
        fixed = {"rows": (2,), "cols": (4,), "weights": ("global",), "inputs": ("buffer",)}
        return options(task) | fixed

    monkeypatch.setattr(tuner, "perf_counter", lambda: now[0])
    monkeypatch.setattr(tuner.LayerTimer, "seconds", seconds)
    monkeypatch.setattr(Task, "options", property(of_one_program))


def group_of(fast):
    return fast.layers[0].schedule.group_tiles, fast.layers[0].schedule.group_filters


def test_the_best_schedule_is_kept_for_this_device(device, monkeypatch):
    model, graph, x = small()
    fast = on_device(graph, x, tune=5)
    (report,) = fast.tuning
    assert group_of(fast) == (4, 2)
    assert report.kept_ms < report.default_ms
    assert "group_tiles=4 group_filters=2" in report.table()[1][0]
    assert_matches(fast(x), model(x))
    assert group_of(on_device(graph, x)) == (4, 2)
    assert not on_device(graph, x, tune=5).tuning
    with without_records():
        assert group_of(on_device(graph, x)) != (4, 2)
    monkeypatch.setattr(device, "driver", "a later one")
    assert group_of(on_device(graph, x)) != (4, 2)


def test_the_budget_is_kept():
    (report,) = on_device(*small()[1:], tune=0.3).tuning
    assert 1 <= report.trials <= 5


def test_a_quick_schedule_with_a_wrong_answer_is_not_kept(monkeypatch):
    model, graph, x = small()
    launch = Task.launch

    def faulty(task, schedule):
        return launch(replace(task, bias=task.bias + (schedule.group_tiles == 4)), schedule)

    monkeypatch.setattr(Task, "launch", faulty)
    with pytest.warns(CocolabWarning, match="another answer"):
        fast = on_device(graph, x, tune=5)
    assert group_of(fast)[0] != 4
    assert_matches(fast(x), model(x))


@pytest.mark.parametrize(
    ("limit", "change"),
    [
        ("local_bytes", {"weights": "local"}),
        ("constant_bytes", {"weights": "constant"}),
        ("image_size", {"inputs": "image"}),
        ("group_size", {"group_tiles": 32}),
    ],
)
def test_a_schedule_beyond_the_devices_limits_gives_way(device, monkeypatch, limit, change):
    model, _, x = small()
    task, _ = lowered(model, (x,))
    monkeypatch.setattr(device, limit, 16)
    assert records.scheduled(task, replace(task.default, **change))[0] == task.default


def test_a_record_of_version_1_is_read_and_a_damaged_one_ignored(device, monkeypatch):
    model, graph, x = small()
    for name, value in (("name", "A GPU (Its platform)"), ("driver", "1.0")):
        monkeypatch.setattr(device, name, value)
    path = path_of(lowered(model, (x,))[0])
    path.parent.mkdir()
    shutil.copy(Path(__file__).parents[1] / "formats/opencl-tuning-version-1.json", path)
    assert on_device(graph, x).layers[0].schedule == Schedule(2, 4, 1, 4, 2)
    record = json.loads(path.read_text())
    record["schedule"]["cols"] = 16  # wider than the picture
    path.write_text(json.dumps(record))
    with pytest.warns(CocolabWarning, match="not legal"):
        assert_matches(on_device(graph, x)(x), model(x))
