"""`fit(timings=...)`, with the times of a made-up device."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import cocolab
from cocolab.compiler.export.timings import Timed
from cocolab.explore.budget import accelerating, fitting, measured_latency
from cocolab.explore.budget.choice import Choice
from cocolab.explore.budget.device_latency import Curve, DeviceLatency
from cocolab.explore.budget.device_timings import read_timings
from cocolab.explore.budget.option_times import OptionTimes
from cocolab.explore.budget.records import Records
from cocolab.explore.budget.space import Family, Space
from tests.support import with_places

pytestmark = pytest.mark.filterwarnings("ignore:The recipe reaches only", "error:Of this recipe")
DENSE = Path(__file__).parents[1] / "formats" / "timings-version-1.csv"
TEXT = DENSE.read_text()
PRICES = {"0": 0, "1": 1 / 3712, "3": 10 / 3712}  # milliseconds for a byte; a layer has 9,280
OVERHEAD, COPYING = 0.25, 2.0
DIRECT = {"fast_math": False}  # the prices are for stored weights, which Winograd's method ignores


def network(channels=16):
    torch.manual_seed(0)
    middle = nn.Conv2d(16, channels, 3, padding=1), nn.ReLU(), nn.Conv2d(channels, 16, 3, padding=1)
    return nn.Sequential(nn.Conv2d(3, 16, 5), *middle).eval()


MODEL = network()
DATA = torch.randn(64, 3, 12, 12)
X = DATA[:1]


def on_the_device(recipe):
    pruned = cocolab.prune(MODEL, recipe, example=X)
    layers = cocolab.compile(pruned, X, target="neon", **DIRECT).explain()
    layers["stored"] = layers["bytes"] - layers["index_bytes"]
    return layers.assign(ms=OVERHEAD + layers["name"].map(PRICES) * layers["stored"])


def latency(recipe):
    return on_the_device(recipe)["ms"].sum() + COPYING


def timed(folder, rate):
    heading, *lines, copying = TEXT.splitlines()
    layers, run = on_the_device(cocolab.Recipe(connectivity=rate)), lines[0].split(",", 6)[6]
    rows = (f"{r.name},{r.kernel},float32,1,{r.stored},{r.ms},{run}" for r in layers.itertuples())
    (path := folder / f"{rate}.csv").write_text("\n".join([heading, *rows, copying]))
    return path


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return [DENSE, *(timed(tmp_path_factory.mktemp("timings"), rate) for rate in (1.1, 8))]


def estimator_for(paths, model=MODEL, example=X, **flags):
    space = Space(model, example, cocolab.Recipe(), "pattern", [Family("pruned", "pattern")])
    return DeviceLatency.of(space, DIRECT | flags, read_timings(paths))


def estimated(estimator, recipe):
    return estimator.race(estimator.network(Choice(recipe)))[0].median


def test_it_meets_the_devices_budget(files, monkeypatch):
    monkeypatch.setattr(fitting, "TIMED_SHARES", (0.02, 0.4))
    monkeypatch.setattr(measured_latency, "race", None)  # nothing may be timed here
    assert (
        0.9 * 7 <= latency(cocolab.fit(MODEL, X, DATA, latency_ms=7, timings=files, **DIRECT)) <= 7
    )


def test_the_pruner_is_told_what_is_dear_on_the_device(files):
    timer = estimator_for(files)
    dense = Choice(timer.space.recipe_with({}))
    options = OptionTimes(timer, dense, ["float32"], [0.3], Records()).menu().options
    cheap, dear = ([28.25 * each.time - OVERHEAD for each in options[name]] for name in "13")
    assert cheap[0] == pytest.approx(2.5) and min(cheap) < 0.85
    assert dear[0] == pytest.approx(25) and min(dear) == pytest.approx(10 * min(cheap))


def test_between_two_timed_rates_the_estimate_is_the_devices_time(files):
    recipe, estimator = cocolab.Recipe(connectivity=3), estimator_for(files)
    assert estimated(estimator, recipe) == pytest.approx(latency(recipe))
    assert estimator.doubt(Choice(recipe)) is None


def test_beyond_the_timed_rates_it_follows_their_line_and_warns(tmp_path):
    estimator = estimator_for([timed(tmp_path, rate) for rate in (2, 4)])
    lighter, heavier = (cocolab.Recipe(connectivity=rate) for rate in (1.3, 8))
    assert estimated(estimator, heavier) == pytest.approx(latency(heavier))
    assert latency(lighter) < estimated(estimator, lighter) < 1.1 * latency(lighter)
    assert "extrapolated" in estimator.doubt(Choice(heavier))


def test_one_file_gives_its_own_latency_and_a_guess_at_others():
    estimator = estimator_for(DENSE)
    assert estimated(estimator, cocolab.Recipe(layers={"*": None})) == pytest.approx(30.25)
    assert COPYING < estimated(estimator, cocolab.Recipe(connectivity=8)) < 30.25 / 2
    with pytest.warns(UserWarning, match="fit again with that file added"):
        cocolab.fit(MODEL, X, DATA, latency_ms=15, timings=DENSE, **DIRECT)


def test_zeros_that_a_kernel_stores_or_transforms_save_no_time(files):
    lightly = cocolab.Recipe(entries=8)
    assert set(on_the_device(lightly)["kernel"]) == {"dense"}
    assert estimated(estimator_for(files), lightly) == pytest.approx(30.25)
    curve = Curve("conv2d", 900)
    curve.add([Timed("", "winograd", "float32", 900, 900, ms=3)])
    assert curve.estimate([Timed("", "winograd", "float32", 400, 400)]) == (3, True)


def test_zeros_in_the_winograd_domain_save_time():
    def row(keep):
        layer = with_places(nn.Conv2d(32, 32, 3).eval(), keep=keep)
        (only,) = cocolab.compile(layer, torch.zeros(1, 32, 34, 34), target="neon").build.rows
        return Timed.of(only)

    curve = Curve("conv2d", 32 * 32 * 9 * 4)
    curve.add([row(0.2)._replace(ms=3)])
    ms, is_covered = curve.estimate([row(0.05)])
    assert 3 / 4 < ms < 3 and not is_covered


def test_layers_that_ran_as_one_share_their_time(tmp_path):
    (path := tmp_path / "pair.csv").write_text(TEXT.replace("2.750000", "0"))
    curves = estimator_for(path).curves
    for name in ("1", "3"):
        assert list(curves[name].times.values()) == [[pytest.approx(25.25 / 2)]]


def test_timings_of_something_else_are_refused(tmp_path):
    (fewer := tmp_path / "fewer.csv").write_text(TEXT.replace(",4,neon", ",1,neon"))
    (renamed := tmp_path / "renamed.csv").write_text(TEXT.replace('"3"', "3.0"))
    for arguments, flags, cause in [
        ((DENSE, network(channels=8)), {}, "another network"),
        ((DENSE, MODEL, DATA[:2]), {}, r"another shape of input than \[2, 3, 12, 12\]"),
        ((DENSE,), {"threads": 2}, "threads=4, but the call gives threads=2"),
        (([DENSE, fewer],), {}, "threads=1, but .*version-1.csv with threads=4"),
        ((renamed,), {}, "no row with weights for the layer '3'"),
    ]:
        with pytest.raises(cocolab.Error, match=cause):
            estimator_for(*arguments, **flags)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TEXT.replace("\n", "\r\n"), "utf-8-sig"),
        (TEXT.replace(",", ";").replace(".", ","), "cp1252"),
        ("Times on my phone\n\n" + TEXT.replace(",", "\t").upper(), "utf-16"),
    ],
)
def test_a_file_may_have_been_through_a_spreadsheet(text, encoding, tmp_path):
    (path := tmp_path / "saved.csv").write_bytes(text.encode(encoding))
    (timings,) = read_timings(str(path))
    assert timings[1:4] == read_timings(DENSE)[0][1:4]
    assert [layer.ms for layer in timings.layers] == [0.25, 2.75, 25.25, 2]


@pytest.mark.parametrize(
    ("pattern", "replacement", "cause"),
    [
        ("(?s).*", "", "no rows under the columns"),
        ('"3".*\n', "", "has 3 rows, but was written with 4"),
        (",1\n$", "", "line 5 .* format is ''"),
        ("25.250000", "-1", "line 4 .* ms is '-1'"),
        ("25.250000", "nan", "ms is 'nan'"),
        ("25.250000", '"1,350"', "ms is '1,350'"),
        (",1\n", ",2\n", "format 2. Upgrade"),
        ("neon", "opencl", "target is 'opencl'"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(pattern, replacement, cause, tmp_path):
    (path := tmp_path / "damaged.csv").write_text(re.sub(pattern, replacement, TEXT))
    with pytest.raises(cocolab.Error, match=cause):
        cocolab.fit(MODEL, X, DATA, latency_ms=5, timings=path)


@pytest.mark.parametrize("timings", [[], 3, "nowhere.csv"])
def test_timings_must_be_files(timings):
    with pytest.raises(cocolab.Error, match="timings"):
        cocolab.fit(MODEL, X, DATA, latency_ms=5, timings=timings)


def test_accelerate_takes_the_devices_times_and_gives_a_network_that_runs_here(files, monkeypatch):
    monkeypatch.setattr(measured_latency, "race", None)
    monkeypatch.setattr(accelerating, "FAMILIES", accelerating.FAMILIES[4:5])
    found = cocolab.accelerate(
        MODEL, X, torch.randn(160, 3, 12, 12), distance=0.5, timings=files, **DIRECT
    )
    assert found.dense_ms == pytest.approx(30.25) and found.speed_up > 1.5
    assert found.latency_ms == pytest.approx(latency(found.choice.recipe), rel=0.05)
    assert torch.allclose(found.compiled(X), found.model(X), atol=1e-5)


def test_a_budget_that_the_devices_int8_breaks_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(accelerating, "FAMILIES", [])
    (path := tmp_path / "int8.csv").write_text(TEXT.replace("float32", "int8"))
    with pytest.raises(cocolab.Error, match="No choice in int8"):
        cocolab.accelerate(MODEL, X, DATA, distance=1e-5, timings=path, **DIRECT)
