import csv
import io
import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import cocolab
from cocolab.cli.grids import grid_from
from cocolab.explore.study.fingerprint import fingerprint
from cocolab.explore.study.history import History
from cocolab.explore.study.settings import Settings
from cocolab.explore.study.study import Study
from cocolab.explore.study.tradeoff import pareto_front
from cocolab.support.files import results_folder
from tests.support import labelled_task


@pytest.fixture(scope="module")
def task():
    return labelled_task()


@pytest.mark.filterwarnings("ignore:The recipe reaches only")
def test_each_row_is_what_the_library_gives_for_its_setting(task):
    model, (x, labels) = task
    grid = {"reorder": [True, False], "connectivity": np.array([1, 4]), "patterns": [None]}
    rows = cocolab.sweep(model, (x, labels), grid, calibration=x.flip(3))
    assert isinstance(rows, pd.DataFrame)
    assert list(zip(rows["reorder"], rows["connectivity"], strict=True)) == [
        *itertools.product([True, False], [1, 4])
    ]
    for row in rows.itertuples():
        recipe = cocolab.Recipe(patterns=row.patterns, connectivity=row.connectivity)
        pruned = cocolab.prune(model, recipe, data=x.flip(3))
        assert row.accuracy == cocolab.evaluate(pruned, (x, labels))
        assert row.flops == cocolab.flops(pruned, x[:1])
        assert row.bytes == cocolab.compile(pruned, x[:1]).explain()["bytes"].sum()
        assert row.latency_ms > 0
    assert rows["accuracy"][0] == 1 > rows["accuracy"][1]


@pytest.mark.filterwarnings("ignore:The recipe reaches only")
def test_the_scheme_is_a_setting_though_it_changes_the_layers(task):
    model, (x, labels) = task
    grid = {"scheme": ["pattern", "winograd"], "connectivity": [3, 4], "square": ["2x2"]}
    rows = cocolab.sweep(model, (x, labels), grid, scheme="filter")
    assert rows.labels()[-1] == "connectivity=4, scheme=winograd"
    for row in rows.itertuples():
        recipe = cocolab.Recipe(connectivity=row.connectivity, square="2x2")
        pruned = cocolab.prune(model, recipe, scheme=row.scheme, example=x[:1])
        assert row.accuracy == cocolab.evaluate(pruned, (x, labels))
        assert row.flops == cocolab.flops(pruned, x[:1])
    assert isinstance(pruned[2], cocolab.WinogradConv2d)
    with pytest.raises(cocolab.Error, match="stands for a function"):
        cocolab.sweep(model, (x, labels), {"scheme": ["own"]})


def test_a_study_traces_each_choice_of_layers_once_and_adopts_another_studys(task):
    study, other = Study(*task), Study(*task)
    points = [Settings(scheme="winograd").changed({"connectivity": rate}) for rate in (3, 4)]
    counts = list(map(study.flops_before_compiling, points))
    assert counts[0] > counts[1] == cocolab.flops(study.pruned(points[1]), study.example)
    assert study.runs["trace"] == 1
    other.adopt(points[1:], study.pruned(points[1]).state_dict(), [study.score(points[1])])
    assert torch.equal(*(each.pruned(points[1])(study.example) for each in (study, other)))


def test_only_the_stages_that_a_change_touches_run_again(task):
    model, data = task
    study, first = Study(model, data, calibration=data[0].flip(3)), Settings(method="calibrate")
    study.measure(first)

    def stages(**values):
        before = study.runs.copy()
        study.measure(first.changed(values))
        return study.runs - before

    assert stages(fuse=False) == {"compile": 1, "time": 1}
    assert stages(connectivity=2) == {"prune": 1, "compile": 1, "score": 1, "time": 1}
    assert stages() == {"time": 1}


def test_an_interrupted_sweep_resumes_and_a_finished_one_starts_afresh(task, monkeypatch):
    measured, measure = [], Study.measure

    def interrupted_once(study, settings):
        measured.append(settings.recipe.connectivity)
        if len(measured) == 3:
            raise KeyboardInterrupt
        return measure(study, settings)

    monkeypatch.setattr(Study, "measure", interrupted_once)
    grid = {"connectivity": [1, 2, 3]}
    with pytest.raises(KeyboardInterrupt):
        cocolab.sweep(*task, grid)
    assert list(cocolab.sweep(*task, grid)["connectivity"]) == [1, 2, 3]
    assert measured == [1, 2, 3, 3]
    assert not list(results_folder().iterdir())


def test_saved_rows_are_found_only_for_the_same_experiment(task):
    model, (x, labels) = task

    def scheme_keeping(share):
        return lambda weight, scores: scores >= scores.quantile(1 - share)

    def name(network=model, data=(x, labels), share=0.5):
        return fingerprint(Study(network, data, scheme=scheme_keeping(share)))

    others = name(share=0.25), name(data=(x, labels.flip(0))), name(labelled_task(seed=1)[0])
    assert name() == name()
    assert len({name(), *others}) == 4


def test_without_labels_outputs_are_scored_against_the_dense_ones(task):
    model, (x, _) = task
    with torch.no_grad():
        dense, pruned = model(x), cocolab.prune(model, cocolab.Recipe())(x)
    plain = cocolab.sweep(model, x, {}).iloc[0]
    assert plain["measure"] == "agreement"
    assert plain["accuracy"] == (dense.argmax(1) == pruned.argmax(1)).double().mean()
    assert plain["distance"] == pytest.approx(
        float((pruned - dense).norm() / dense.norm()), rel=1e-4
    )
    own = cocolab.sweep(model, x, {}, metric=nn.functional.l1_loss)
    assert own["accuracy"][0] == pytest.approx(float((pruned - dense).abs().mean()), rel=1e-4)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"conectivity": [2]}, "Did you mean 'connectivity'"),
        ({"connectivity": [2, 0.5]}, "at least 1"),
        ({"connectivity": []}, "no value"),
        ({"layers": [{}, {"nowhere": None}]}, "nowhere"),
        ({"connectivity": itertools.count(1)}, "combinations"),
        ([1, 2], "dict"),
    ],
)
def test_a_wrong_grid_is_refused_before_anything_is_measured(task, grid, message, monkeypatch):
    monkeypatch.delattr(Study, "measure")
    with pytest.raises(cocolab.Error, match=message):
        cocolab.sweep(*task, grid)


def test_compare_gives_a_table_and_a_figure_in_which_labels_stay_text(task, tmp_path):
    model, data = task
    pruned, odd = cocolab.prune(model, cocolab.Recipe(connectivity=3)), r"=1+1 $\bad{ 50% & a_b"
    rows = cocolab.compare({"dense": model, odd: pruned}, data, threads=1)
    assert list(rows["accuracy"]) == [1, cocolab.evaluate(pruned, data)]
    assert list(rows["flops"]) == [cocolab.flops(net, data[0][:1]) for net in (model, pruned)]
    rows.save(*(tmp_path / f"out.{suffix}" for suffix in ("csv", "tex", "pdf")))
    saved = list(csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text())))
    assert saved[1]["label"] == f"'{odd}"
    assert r"=1+1 \$\textbackslash{}bad\{ 50\% \& a\_b & " in (tmp_path / "out.tex").read_text()
    assert (tmp_path / "out.pdf").read_bytes().startswith(b"%PDF")
    assert odd in [text.get_text() for text in rows.figure().legends[0].get_texts()]


def test_compare_prunes_with_the_users_scheme(task):
    model, data = task
    rows = cocolab.compare({"a": model}, data, scheme=lambda w, scores: scores > scores.median())
    assert list(rows["label"]) == ["a", "a, pruned"]
    head = 2 * model[-1].weight.numel()  # which is spared
    assert rows["flops"][1] - head == (rows["flops"][0] - head) / 2


def test_the_pareto_front_is_the_points_that_nothing_beats():
    latency, goodness = np.random.default_rng(0).random((2, 60))
    unbeaten = [
        n for n in range(60) if not ((latency < latency[n]) & (goodness > goodness[n])).any()
    ]
    assert pareto_front(latency, goodness) == sorted(unbeaten, key=latency.__getitem__)


def test_a_damaged_row_is_left_alone_and_the_others_are_read(task, tmp_path):
    history, row = History(tmp_path), Study(*task).measure(Settings())
    history.add(row)
    History(tmp_path).add(row)
    (tmp_path / "row-0.json").write_text('{"version": 1, "row"')
    with pytest.warns(UserWarning, match="row-0.json is damaged"):
        assert History(tmp_path).rows == [row, row]
    assert (tmp_path / "row-0.json").exists()


def test_results_of_version_1_still_open(request):
    (row,) = History(request.config.rootpath / "tests/formats/results-version-1").rows
    assert Settings.of_row(row).recipe == cocolab.Recipe(connectivity=2, layers={"0": None})
    assert (row["samples"], row["scheme"]) == (40, "pattern")


def test_a_row_that_names_no_scheme_has_that_of_its_study(request):
    (row,) = History(request.config.rootpath / "tests/formats/results-version-1", scheme="own").rows
    assert Settings.of_row(row).scheme == "own"


@pytest.mark.parametrize("change", [{"method": "newer"}, {"flops": "many"}])
def test_a_saved_row_that_cannot_be_shown_is_left_out(task, tmp_path, change):
    History(tmp_path).add(Study(*task).measure(Settings()) | change)
    with pytest.warns(UserWarning, match="damaged"):
        assert History(tmp_path).rows == []


@pytest.mark.parametrize("values", [(np.int64(1), np.int64(2)), ({1}, {2}), (range(1), range(2))])
def test_a_function_is_told_apart_by_the_globals_that_its_inner_code_reads(task, values):
    schemes = (eval("lambda w, s: (lambda: kept)()", {"kept": value}) for value in values)
    assert len({fingerprint(Study(*task, scheme=scheme)) for scheme in schemes}) == 2


def test_filtered_or_joined_rows_are_shown_truthfully_or_refused(task):
    model, (x, _) = task
    rows, fewer = cocolab.sweep(*task, {}), cocolab.sweep(*task, {}, samples=8)
    assert "8 or 40 samples" in pd.concat([rows, fewer]).latex()
    mixed = pd.concat([rows, cocolab.sweep(model, x, {})])
    for table in (rows[:0], rows[["accuracy", "flops"]], mixed):
        for show in (table.latex, table.figure):
            with pytest.raises(cocolab.Error):
                show()


def test_compare_drops_no_network_and_calibrates_each_on_a_stream(task):
    model, data = task
    options = {"recipe": cocolab.Recipe(), "calibration": iter(data[0].flip(3))}
    with pytest.raises(cocolab.Error, match="a, pruned"):
        cocolab.compare({"a": model, "a, pruned": model}, data, **options)
    rows = cocolab.compare({"a": model, "b": model}, data, **options)
    assert rows["distance"][1] == rows["distance"][3]


def test_a_grid_loses_no_values_and_gives_no_traceback(tmp_path):
    with pytest.raises(cocolab.Error, match="more than once"):
        grid_from(None, ["entries=1", "entries=2"])
    (tmp_path / "grid.yaml").write_text("entries: 2024-13-45")
    with pytest.raises(cocolab.Error, match="neither JSON nor YAML"):
        grid_from(tmp_path / "grid.yaml", None)


def test_in_int8_the_first_network_is_at_a_distance_from_itself_in_float32():
    model, x = nn.Conv2d(8, 8, 1).eval(), torch.randn(16, 8, 6, 6)
    table = cocolab.compare({"only": model}, x, precision="int8", calibration=-x, threads=1)
    assert 1e-3 < table.distance[0] < 0.05
