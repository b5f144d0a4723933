"""precision="int8" on whole networks: calibration, other shapes, the file and the tuner."""

import copy
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import cocolab
from cocolab.explore.study.settings import Settings
from cocolab.explore.study.study import Study
from cocolab.storage.integers import round_filters
from cocolab.tuning import records
from tests.compiler.test_coco_file import RELEASED, rewritten
from tests.support import Lambda, with_patterns, with_statistics


def error(found, wanted):
    return ((found - wanted).norm() / wanted.norm()).item()


def in_int8(model, data, **flags):
    return cocolab.compile(model, data[:1], precision="int8", data=data, **flags)


def precisions(fast):
    table = fast.explain()
    return list(table[table["op"].isin(["conv2d", "linear"])]["precision"])


def pruned_network(width=32):
    """A stem, a depthwise layer, and one layer in each of three formats."""
    blocks = nn.Conv2d(width, 2 * width, 1)
    blocks.weight.data *= 2 * (torch.rand(width // 2, width, 1, 1) < 0.3).repeat_interleave(4, 0)
    layers = [
        *(nn.Conv2d(3, width, 3, padding=1), nn.ReLU()),
        *(with_patterns(nn.Conv2d(width, width, 3, 2, 1)), nn.BatchNorm2d(width), nn.ReLU()),
        *(nn.Conv2d(width, width, 3, padding=1, groups=width), nn.ReLU(), blocks, nn.ReLU()),
        *(nn.Conv2d(2 * width, 6 * width, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        nn.Linear(6 * width, 6 * width),
    ]
    return with_statistics(nn.Sequential(*layers))


@pytest.fixture
def rounding_everything(monkeypatch):
    monkeypatch.setattr("cocolab.compiler.calibration.comparison.TOLERANCE", np.inf)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    model, path = pruned_network(), tmp_path_factory.mktemp("int8") / "net.coco"
    fast = in_int8(model, torch.randn(8, 3, 12, 12), threads=1)
    fast.save(path)
    return model, fast, path


def test_it_is_close_to_torch_and_explains_each_layers_precision(saved):
    model, fast, _ = saved
    x = torch.randn(1, 3, 12, 12)
    assert 1e-4 < error(fast(x), model(x)) < 0.02
    assert precisions(fast) == ["int8"] * 6
    assert [layer.storage for layer in fast.layers] == ["dense", "fkw", "dense", "block", "dense"]
    assert "zero_point: 0" in str(fast.layers[1])


def test_a_loaded_file_or_a_copy_gives_the_same_answers_with_no_data(saved, tmp_path):
    model, fast, path = saved
    cocolab.load(path).save(tmp_path / "again.coco")
    loaded = cocolab.load(tmp_path / "again.coco", threads=3)
    for x in (torch.randn(2, 3, 12, 11), torch.randn(1, 3, 12, 12)):
        assert torch.equal(loaded(x), fast(x))
        assert 1e-4 < error(loaded(x), model(x)) < 0.02
    assert torch.equal(copy.deepcopy(loaded)(x), fast(x))


def test_the_file_is_much_smaller(saved, tmp_path):
    path = saved[2]
    cocolab.load(path, precision="float32").save(tmp_path / "float.coco")
    assert 2.5 * path.stat().st_size < (tmp_path / "float.coco").stat().st_size


def test_version_2_still_opens():
    sample = safetensors.torch.load_file(RELEASED / "version-2.safetensors")
    loaded = cocolab.load(RELEASED / "version-2.coco")
    assert precisions(loaded).count("int8") == 3
    assert error(loaded(sample["input"]), sample["output"]) < 1e-3
    assert sum(not each.is_too_coarse for each in loaded._variants.ranges.layers) == 3


def _scales(arrays):
    return next(name for name in arrays if name.endswith("scales"))


@pytest.mark.parametrize(
    "change",
    [
        lambda description, _: description.pop("ranges"),
        lambda description, _: description["ranges"][1].__setitem__(1, 0.5),
        lambda description, _: description["ranges"][1].__setitem__(2, float("inf")),
        lambda description, _: description["ranges"][1].__setitem__(4, 3),
        lambda description, _: description["input_ranges"][0][1][1].pop(),
        lambda _, arrays: arrays.update(shifts=arrays["shifts"][1:].clone()),
        lambda _, arrays: arrays[_scales(arrays)].fill_(torch.nan),
        lambda _, arrays: arrays.update({_scales(arrays)[:-6] + "gains": torch.ones(7, 7, 1, 1)}),
        lambda _, arrays: arrays.update({_scales(arrays): arrays[_scales(arrays)][1:].clone()}),
    ],
)
def test_nonsense_in_a_file_is_refused(change, saved, tmp_path):
    with pytest.raises(cocolab.Error, match="does not hold a network"):
        cocolab.load(rewritten(saved[2], tmp_path / "bad.coco", change))


def test_what_is_missing_or_unsuitable_is_named(saved):
    layer, x = nn.Conv2d(8, 8, 1), torch.ones(1, 8, 3, 3)
    for flags, complaint in [
        ({"precision": "int8"}, "needs data="),
        ({"data": x}, "Add precision='int8'"),
        ({"precision": "int8", "data": x[:0]}, "empty"),
        ({"precision": "int8", "data": x / 0}, "NaN or infinity"),
        ({"precision": "int8", "data": x[:, :5]}, r"\[1, 5, 3, 3\]"),
    ]:
        with pytest.raises(cocolab.Error, match=complaint):
            cocolab.compile(layer, x, **flags)
    with pytest.raises(cocolab.Error, match=r"inputs_0.*inputs_1.*must be a dict"):
        cocolab.compile(Lambda(lambda _, a, b: a + b), (x, x), precision="int8", data=x)
    with pytest.raises(cocolab.Error, match="saved with precision='float32'"):
        cocolab.load(RELEASED / "version-1.coco", precision="int8")
    with pytest.raises(cocolab.Error, match="saved with simplify=True"):
        cocolab.load(saved[2], simplify=False)


def test_a_module_that_is_called_twice_has_a_range_for_each_call():
    model = Lambda(lambda m, a, b: (m.layer(a), m.layer(b)), layer=nn.Conv2d(8, 8, 1, bias=False))
    given = torch.randn(1, 8, 6, 6), 1000 * torch.randn(1, 8, 6, 6)
    data = {"inputs_0": given[0], "inputs_1": given[1]}
    fast = cocolab.compile(model, given, precision="int8", data=data)
    assert precisions(fast) == ["int8", "int8"]
    assert max(map(error, fast(*given), model(*given))) < 0.02


def test_a_factor_that_depends_on_the_shape_does_not_meet_a_stale_range():
    model = Lambda(lambda m, x: m.layer(x / x.shape[3]), layer=nn.Conv2d(8, 8, 1, bias=False))
    fast, x = in_int8(model, torch.rand(4, 8, 4, 16)), torch.rand(1, 8, 4, 16)
    assert error(fast(x), model(x)) < 0.02
    x = torch.rand(1, 8, 4, 32)
    assert error(fast(x), model(x)) < 0.02


@pytest.mark.usefixtures("rounding_everything")
def test_the_bias_makes_up_for_the_mean_of_the_weights_errors():
    layer = nn.Conv2d(64, 4, 1)
    layer.weight.data[:] = 0.4  # which all round to zero beside the first
    layer.weight.data[:, 0] = 127
    data = 1 + torch.randn(8, 64, 6, 6) / 100
    data[:, 0] = 0
    assert error(in_int8(layer, data)(data[:1]), layer(data[:1])) < 0.01


@pytest.mark.parametrize("options", [{"padding": 1}, {"padding": 2, "dilation": 2, "stride": 2}])
@pytest.mark.usefixtures("rounding_everything")
def test_the_bias_makes_up_for_nothing_where_taps_read_padding(options):
    layer = nn.Conv2d(64, 4, 3, groups=2, **options)
    layer.weight.data[:] = 0.4
    layer.weight.data[:, 0] = 127
    data = 1 + torch.randn(8, 64, 2, 2) / 100
    data[:, ::32] = 0
    assert error(in_int8(layer, data)(data[:1]), layer(data[:1])) < 0.01


def test_a_call_that_the_data_gave_only_zeros_is_not_rounded_to_zero():
    model = Lambda(lambda m, a, b: (m.layer(a), m.layer(b)), layer=nn.Conv2d(8, 8, 1))
    given = torch.randn(1, 8, 6, 6), torch.randn(1, 8, 6, 6)
    data = {"inputs_0": 0 * given[0], "inputs_1": given[1].clone().requires_grad_()}
    fast = cocolab.compile(model, given, precision="int8", data=data)
    assert precisions(fast) == ["float32", "int8"]
    assert max(map(error, fast(*given), model(*given))) < 0.02


def test_a_study_scores_the_layers_that_its_flags_round():
    model, x = nn.Conv2d(8, 8, 3, padding=1).eval(), torch.randn(1, 8, 6, 6)
    scored, flags = torch.randn_like(x), {"precision": "int8", "threads": 1}
    study = Study(model, scored, calibration=x)
    settings = [Settings().changed(flags | {"vectorize": on}) for on in (True, False)]
    pruned = study.pruned(settings[0])
    wanted = [
        error(in_int8(pruned, x, vectorize=on)(scored), model(scored)) for on in (True, False)
    ]
    assert wanted[0] != pytest.approx(wanted[1], rel=1e-4)
    assert [study.score(each).distance for each in settings] == pytest.approx(wanted, rel=1e-5)


def test_rounded_weights_round_to_themselves_under_any_factor():
    rng = np.random.default_rng(0)
    weight = (rng.normal(size=(200, 30)) * 10 ** rng.uniform(-9, 9, (200, 1))).astype(np.float32)
    weight[0] = 0
    codes, scales = round_filters(weight, (1,))
    assert (np.abs(codes * scales - weight) <= 0.5001 * scales).all()
    assert np.array_equal(round_filters(codes * scales, (1,))[1], scales)
    factors = rng.uniform(0.1, 9, (200, 1)).astype(np.float32)
    assert np.array_equal(round_filters(codes * scales * -factors, (1,))[0], -codes)


def test_tokens_run_in_int8_at_any_length_and_recurrent_weights_are_stored_so(tmp_path):
    parts = {"words": nn.Embedding(50, 32), "mix": nn.Linear(32, 32), "gru": nn.GRU(32, 32)}
    model = Lambda(lambda m, x: m.gru(m.mix(m.words(x)))[0], **parts)
    fast = in_int8(model, torch.randint(50, (8, 24)))
    fast.save(tmp_path / "text.coco")
    loaded, x = cocolab.load(tmp_path / "text.coco"), torch.randint(50, (1, 37))
    assert torch.equal(loaded(x), fast(x))
    assert error(loaded(x), model(x)) < 0.03
    rows = loaded._variants.variant((cocolab.graph.TensorType.of(x),)).build.rows
    assert ("mix", "int8") in [(row.name, row.precision) for row in rows]
    arrays = safetensors.torch.load((tmp_path / "text.coco").read_bytes()[44:]).values()
    assert sum(a.numel() for a in arrays if a.dtype == torch.int8) == (50 + 32 + 6 * 32) * 32


def test_tuning_keeps_the_answer_and_the_precisions_records_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("COCOLAB_CACHE", str(tmp_path))
    model, x = with_patterns(nn.Conv2d(8, 8, 3, padding=1)), torch.randn(1, 8, 16, 16)
    wanted = in_int8(model, x, threads=1)(x)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tuned = in_int8(model, x, threads=1, tune=1)
    assert not [each for each in caught if "another answer" in str(each.message)]
    assert torch.equal(tuned(x), wanted)

    found, look_up = [], records.parsed
    monkeypatch.setattr(records, "parsed", lambda *given: found.append(look_up(*given)))
    cocolab.compile(model, x, threads=1)
    assert found == [None, None]
    in_int8(model, x, threads=1)
    assert any(found)
