"""QDQ files run on the int8 kernels with their own scales, and can be pruned."""

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper, parser
from onnxruntime.quantization import QuantType
from torch import nn

import cocolab
from cocolab.kernels.targets import target_named
from tests.compiler.int8.qdq_files import (
    assert_same_but_for_ties,
    by_onnxruntime,
    mixed,
    one_by_one,
    pictures,
    precisions,
    quantised,
)
from tests.export.support import answer, link, on_x86_linux, succeed

X = pictures(seed=1)
UNSIGNED = {"activation_type": QuantType.QUInt8, "per_channel": True}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return quantised(mixed(), pictures(), tmp_path_factory.mktemp("qdq"), **UNSIGNED)


@pytest.fixture(scope="module")
def fast(path):
    return cocolab.compile(path, X[:1], threads=1)


def assert_all_in_int8(fast):
    assert set(precisions(fast)) == {"int8"}
    assert "torch" not in set(fast.explain().kernel)


def test_a_file_runs_in_int8_with_no_data(path, fast):
    assert_all_in_int8(fast)
    assert "quantise residual" in set(fast.explain().fused)
    assert_same_but_for_ties(one_by_one(fast, X), by_onnxruntime(path, X))
    assert_same_but_for_ties(fast(X), by_onnxruntime(path, X))


def test_inputs_beyond_the_range_are_clipped_as_the_file_says(path, fast):
    x = X * 3
    x[:, :, 5, 5] = -9999
    assert_same_but_for_ties(one_by_one(fast, x), by_onnxruntime(path, x))


@pytest.mark.parametrize(
    "options",
    [
        {"activation_type": QuantType.QInt8},
        {"per_channel": True, "extra_options": {"ActivationSymmetric": True}},
        {"extra_options": {"AddQDQPairToWeight": True, "DedicatedQDQPair": True}},
        {"reduce_range": True, "extra_options": {"QDQKeepRemovableActivations": True}},
    ],
    ids=["signed", "symmetric", "pairs on weights", "7 bits"],
)
def test_each_way_of_rounding(options, tmp_path):
    path = quantised(mixed(), pictures(), tmp_path, **options)
    fast = cocolab.compile(path, X[:1], threads=1)
    assert_all_in_int8(fast)
    assert_same_but_for_ties(one_by_one(fast, X), by_onnxruntime(path, X))


@pytest.mark.parametrize(
    "flags", [{"target": "avx2"}, {"precision": "float32"}, {"fuse": False, "simplify": False}]
)
def test_other_flags_give_the_files_answer(path, flags):
    if not target_named(flags.get("target", "host")).runs_here:
        pytest.skip("This processor has no AVX2.")
    fast = cocolab.compile(path, X[:1], threads=1, **flags)
    assert set(precisions(fast)) == {flags.get("precision", "int8")}
    assert_same_but_for_ties(one_by_one(fast, X), by_onnxruntime(path, X))


def test_weights_that_int8_cannot_hold_run_in_float32(tmp_path):
    path = quantised(
        mixed(),
        pictures(),
        tmp_path,
        weight_type=QuantType.QUInt8,
        activation_type=QuantType.QUInt8,
    )
    fast = cocolab.compile(path, X[:1], threads=1)
    assert "float32" in precisions(fast)
    assert_same_but_for_ties(one_by_one(fast, X), by_onnxruntime(path, X))


def test_roundings_inside_an_activation_and_around_a_move(tmp_path):
    class Gated(nn.Sequential):
        def forward(self, x):
            x = self[0](x)
            x = self[1](x * x.sigmoid())
            return self[2](x.transpose(2, 3)[:, 2:])

    torch.manual_seed(0)
    model = Gated(nn.Conv2d(3, 8, 3, 4), nn.Conv2d(8, 8, 1), nn.Conv2d(6, 4, 1)).eval()
    path = quantised(model, pictures(), tmp_path, **UNSIGNED)
    fast = cocolab.compile(path, X[:1], threads=1)
    assert_all_in_int8(fast)
    assert_same_but_for_ties(one_by_one(fast, X), by_onnxruntime(path, X))


def test_a_product_of_tokens(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16)).eval()
    x = torch.randn(16, 12, 16)
    path = quantised(model, x, tmp_path, **UNSIGNED)
    fast = cocolab.compile(path, x[:1], threads=1)
    assert_all_in_int8(fast)
    assert_same_but_for_ties(one_by_one(fast, x), by_onnxruntime(path, x))


@pytest.mark.parametrize(
    ("scale", "zero_point", "between"),
    [
        (0.03, 3, "Identity(q)"),
        (0.03, 64, "Clip(q, low, high)"),  # torch's 7 bits
        ([0.01, 0.02, 0.03, 0.04], [100] * 4, "Cast<to=2>(q)"),
        ([0.01, 0.02, 0.03, 0.04], [0, 90, 128, 255], "Identity(q)"),
    ],
    ids=["plain", "clipped", "by channel", "zero points by channel"],
)
def test_training_leaves_pairs_on_float_weights_that_reach_minus_128(
    scale, zero_point, between, tmp_path
):
    model = parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 13]>
        qat (float[N, 4, 16, 16] x) => (float[N, 4, 16, 16] y) {{
            q = QuantizeLinear(x, scale, zero_point)
            codes = {between}
            rounded = DequantizeLinear(codes, scale, zero_point)
            w_codes = QuantizeLinear<axis=0>(w, w_scale, w_zero)
            filters = DequantizeLinear<axis=0>(w_codes, w_scale, w_zero)
            y = Conv<pads=[1, 1, 1, 1], group={4 if np.ndim(scale) else 1}>(rounded, filters)
        }}"""
    )
    weight = np.random.default_rng(0).normal(size=(4, 1 if np.ndim(scale) else 4, 3, 3))
    constants = {
        "scale": np.float32(scale),
        "zero_point": np.uint8(zero_point),
        "w": weight.astype(np.float32),
        "w_scale": np.float32([0.003, 0.008, 0.02, 0.05]),
        "w_zero": np.zeros(4, np.int8),
    } | ({"low": np.uint8(0), "high": np.uint8(127)} if "Clip" in between else {})
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()
    )
    onnx.save(model, path := tmp_path / "qat.onnx")
    x = 2 * torch.randn(8, 4, 16, 16, generator=torch.Generator().manual_seed(0))
    fast = cocolab.compile(path, x[:1], threads=1)
    assert precisions(fast) == ["int8" if np.ptp(zero_point) == 0 else "float32"]
    assert "torch" not in set(fast.explain().kernel)
    assert_same_but_for_ties(one_by_one(fast, x), by_onnxruntime(path, x))


def test_it_is_saved_and_loaded(fast, tmp_path):
    fast.save(tmp_path / "net.coco")
    again = cocolab.load(tmp_path / "net.coco", threads=1)
    assert_all_in_int8(again)
    assert torch.equal(one_by_one(again, X), one_by_one(fast, X))


@on_x86_linux
def test_it_is_exported_to_c(path, fast, tmp_path):
    fast.export(tmp_path)
    program = link(tmp_path)
    succeed(tmp_path, *program, "--runs", "0")  # its own check
    assert torch.equal(answer(tmp_path, program, [X[:1]], fast(X[:1]))[0], fast(X[:1]))


def test_as_a_module_it_gives_the_files_answer_and_has_gradients(path):
    model = cocolab.load_model(path)
    assert_same_but_for_ties(model(X).detach(), by_onnxruntime(path, X))
    model(X).square().sum().backward()
    assert all(weight.grad.any() for weight in model.parameters())


def test_pruned_by_magnitude_it_stays_in_int8(path, tmp_path):
    pruned = cocolab.prune(cocolab.load_model(path), cocolab.Recipe(), method="magnitude")
    assert any(not mask.all() for mask in cocolab.masks(pruned).values())
    cocolab.compile(pruned, X[:1], threads=1).save(tmp_path / "net.coco")
    fast = cocolab.load(tmp_path / "net.coco", threads=1)
    assert_all_in_int8(fast)
    assert_same_but_for_ties(one_by_one(fast, X), pruned(X).detach())


def test_refitted_weights_are_rounded_only_on_request(path, fast):
    pruned = cocolab.prune(cocolab.load_model(path), cocolab.Recipe(), data=pictures())
    wanted = pruned(X).detach()
    exact = cocolab.compile(pruned, X[:1], threads=1)
    assert "float32" in precisions(exact)
    assert_same_but_for_ties(one_by_one(exact, X), wanted)
    for data in (None, pictures()):
        rounded = cocolab.compile(pruned, X[:1], threads=1, precision="int8", data=data)
        assert_all_in_int8(rounded)
        assert [x.levels for x in rounded.layers] == [x.levels for x in fast.layers]
        assert (one_by_one(rounded, X) - wanted).abs().max() < 0.03 * wanted.abs().max()
