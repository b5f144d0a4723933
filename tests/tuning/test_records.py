import json
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from cocolab.compiler.flags import Flags
from cocolab.errors import CocolabWarning
from cocolab.kernels.convolution.layer import Schedule
from cocolab.tuning import task as task_module
from cocolab.tuning.estimator import FEATURES
from cocolab.tuning.history import read_history
from cocolab.tuning.records import Record, look_up, path_of, store
from tests.tuning.support import WIDE, WIDE_TILE, pointwise, schedule_of, square, tasks_of, tuned

pytestmark = pytest.mark.filterwarnings("error::cocolab.errors.CocolabWarning")
ROOT = Path(__file__).parents[2]
IN_A_NEW_PROCESS = """
import pathlib, sys
from cocolab.tuning import records
from tests.tuning.support import schedule_of, square, tuned
records.cache_folder = pathlib.Path(sys.argv[1]).joinpath
network = tuned()
print(schedule_of(network), network.tuning, square(0).layers[0].tile)
"""


@pytest.fixture
def task():
    return tasks_of(*pointwise())[0]


def unrolled(task, unroll):
    return Record(replace(task.default, packed=True, unroll=unroll), 1.0)


def test_another_machines_record_is_not_used(monkeypatch):
    def on(cpu, target):
        monkeypatch.setattr(task_module, "processor", lambda: cpu)
        task = tasks_of(*pointwise(), target=target)[0]
        assert cpu in task.key
        return task

    a, b, c = on("CPU A", "avx512"), on("CPU B", "neon"), on("CPU C", "neon")
    store(b, unrolled(b, 1))
    store(a, unrolled(a, 4))
    assert look_up(b) == unrolled(b, 1)
    assert look_up(c) is None


def test_a_new_process_uses_the_records_and_makes_no_trials(paces, tmp_path):
    paces[WIDE] = [0.5]
    square(4)
    found = schedule_of(tuned())
    assert found.packed
    command = [sys.executable, "-c", IN_A_NEW_PROCESS, tmp_path]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    assert printed.strip() == f"{found} [] {WIDE_TILE}"


def test_the_key_holds_all_that_speed_depends_on(task, monkeypatch):
    keys = [
        replace(task, **change).key
        for change in (
            {},
            {"threads": 2},
            {"flags": Flags(reorder=False).for_tuning("layer")},
            {"flags": Flags(reuse_loads=False).for_tuning("layer")},
            {"methods": ()},
            {"layer": replace(task.layer, kept=2)},
            {"layer": replace(task.layer, storage="csr")},
            {"layer": replace(task.layer, input=(1, 2, 4, 1))},
        )
    ]
    assert replace(task, layer=replace(task.layer, name="other")).key == keys[0]
    monkeypatch.setattr(task_module, "generator_version", lambda: "next")
    assert len({*keys, replace(task).key}) == len(keys) + 1


def with_genes(**genes):
    return lambda text: json.dumps((d := json.loads(text)) | {"schedule": d["schedule"] | genes})


DAMAGES = {
    "cut short": lambda text: text[:50],
    "a list": lambda text: "[]",
    "a later format": lambda text: text.replace('"version": 1', '"version": 2'),
    "another layer's": lambda text: text.replace('"threads": 1', '"threads": 2'),
    "a tile beyond the picture": with_genes(rows=9),
    "no channels": with_genes(channels=0),
    "a huge number": with_genes(channels=10**400),
    "a fraction": with_genes(cols=1.0),
    "a method for other layers": with_genes(method="winograd"),
    "an unknown gene": with_genes(colour=1),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_record_is_ignored_with_a_warning(task, damage):
    store(task, unrolled(task, 4))
    assert schedule_of(tuned(0)).packed
    path_of(task).write_text(DAMAGES[damage](path_of(task).read_text()))
    with pytest.warns(CocolabWarning, match="damaged"):
        assert schedule_of(tuned(0)) == task.default


def test_damaged_history_is_ignored_with_a_warning(machine, tmp_path):
    tuned(1)
    lessons = read_history()
    (tmp_path / "tuning/history/0.json").write_text("{")
    with pytest.warns(CocolabWarning, match="damaged"):
        assert read_history() == lessons != []


def test_history_from_before_a_method_existed_is_still_read(machine, tmp_path):
    (folder := tmp_path / "tuning/history").mkdir(parents=True)
    contents = {"version": 1, "features": ["winograd", "rows"], "lessons": [["k", [1, 0.5], -0.1]]}
    (folder / "0.json").write_text(json.dumps(contents))
    ((kind, features, log_ratio),) = read_history()
    known = {name: value for name, value in zip(FEATURES, features, strict=True) if value}
    assert (kind, known, log_ratio) == ("k", {"rows": 0.5, "winograd": 1}, -0.1)


def test_writers_at_once_never_show_a_reader_half_a_record(task):
    def write_and_read(unroll):
        store(task, unrolled(task, unroll))
        return look_up(task)

    with ThreadPoolExecutor(4) as pool:
        seen = set(pool.map(write_and_read, [1, 4] * 100))
    assert seen == {unrolled(task, 1), unrolled(task, 4)}


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_two_processes_that_write_at_once_lose_no_record_and_see_none_damaged(task):
    forks = multiprocessing.get_context("fork")  # so that neither imports torch anew
    together, wanted = forks.Barrier(2), {unroll: unrolled(task, unroll) for unroll in (1, 4)}
    own = {unroll: replace(task, threads=1 + unroll) for unroll in wanted}

    def write_and_read(unroll):
        """A failed assertion or a warning ends the process with a code of 1."""
        together.wait(timeout=30)
        store(own[unroll], Record(own[unroll].default, unroll))
        for _ in range(10):
            together.wait(timeout=30)
            for _ in range(20):
                store(task, wanted[unroll])
                assert look_up(task) in wanted.values()

    def work(unroll):
        try:
            write_and_read(unroll)
        except BaseException:
            together.abort()  # or the other would wait
            raise

    writers = [forks.Process(target=work, args=[unroll], daemon=True) for unroll in wanted]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join(60)
    assert [writer.exitcode for writer in writers] == [0, 0]
    assert look_up(task) in wanted.values()
    assert [look_up(each).budget for each in own.values()] == [1, 4]
    assert set(path_of(task).parent.iterdir()) == set(map(path_of, [task, *own.values()]))


def test_a_cache_that_cannot_be_written_still_gives_a_tuned_network(machine, tmp_path):
    (tmp_path / "tuning").write_text("a file, where the folder should be")
    with pytest.warns(CocolabWarning, match="Cannot write"):
        assert schedule_of(tuned()).packed


def test_a_record_of_version_1_is_read(monkeypatch):
    monkeypatch.setattr(task_module, "processor", lambda: "Some CPU")
    monkeypatch.setattr(task_module, "generator_version", lambda: "some generator")
    task = replace(tasks_of(*pointwise(), target="neon")[0], methods=("taps", "winograd"))
    path_of(task).parent.mkdir()
    path_of(task).write_bytes((ROOT / "tests/formats/tuning-version-1.json").read_bytes())
    assert look_up(task) == Record(Schedule(1, 1, 1, 1, 1, unroll=4), 60)
