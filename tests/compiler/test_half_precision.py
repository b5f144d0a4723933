"""Networks in float16 and bfloat16 get float32's kernels, and keep their own types."""

import copy

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import cocolab
from cocolab.measure.agreement import check_answer, relative_error
from tests.support import Lambda, kernels_of, with_patterns, with_statistics

HALVES = [torch.float16, torch.bfloat16]


def network(dtype):
    torch.manual_seed(0)
    layers = [nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 16, 1)]
    model = with_patterns(with_statistics(nn.Sequential(*layers)))
    return model.to(dtype), torch.randn(8, 16, 8, 8).to(dtype)


def in_double(model, x):
    return copy.deepcopy(model).double()(x.double())


@pytest.mark.parametrize("dtype", HALVES)
def test_a_module_gets_kernels_and_keeps_its_types(dtype, tmp_path):
    model, x = network(dtype)
    fast = cocolab.compile(model, x[:1])
    assert "fkw" in kernels_of(fast) and "torch" not in kernels_of(fast)
    assert set(fast.explain()["precision"]) == {"float32"}
    assert fast(x).dtype == dtype
    assert relative_error(fast(x), in_double(model, x)) < torch.finfo(dtype).eps
    check_answer("it", fast(x), model(x))
    with pytest.raises(cocolab.Error, match="type"):
        fast(x.float())
    fast.save(tmp_path / "net.coco")
    assert torch.equal(cocolab.load(tmp_path / "net.coco")(x), fast(x))


@pytest.mark.parametrize("dtype", HALVES)
def test_int8(dtype, tmp_path):
    model, x = network(dtype)
    fast = cocolab.compile(model, x[:1], precision="int8", data=x)
    assert "int8" in set(fast.explain()["precision"]) and "torch" not in kernels_of(fast)
    assert fast(x[:1]).dtype == dtype
    assert relative_error(fast(x[:1]), in_double(model, x[:1])) < 0.05
    assert fast(torch.nan * x[:1]).isnan().all()
    fast.save(tmp_path / "net.coco")
    assert torch.equal(cocolab.load(tmp_path / "net.coco")(x[:1]), fast(x[:1]))


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_an_onnx_file_that_casts_to_float16_inside(precision, tmp_path):
    file = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        net (float[n, 16, 8, 8] x) => (float16[n, 32, 8, 8] y, float[n, 32, 8, 8] z) {
            half = Cast<to = 10>(x)
            sums = Conv(half, w)
            y = Relu(sums)
            z = Cast<to = 1>(sums)
        }""")
    torch.manual_seed(0)
    weight, x = torch.randn(32, 16, 1, 1).half(), torch.randn(4, 16, 8, 8).numpy()
    file.graph.initializer.append(onnx.numpy_helper.from_array(weight.numpy(), "w"))
    onnx.save(file, path := tmp_path / "net.onnx")
    flags = {"precision": "int8", "data": x} if precision == "int8" else {}
    fast = cocolab.compile(path, x, **flags)
    rows = fast.explain().set_index("op")
    assert (rows.kernel["conv2d"], rows.precision["conv2d"]) == ("dense", precision)
    wanted = onnxruntime.InferenceSession(path).run(None, {"x": x})
    assert [each.dtype for each in fast(x)] == [each.dtype for each in wanted]
    assert relative_error(fast(x), wanted) < (0.05 if flags else 2e-3)


def test_a_language_model_takes_ids_and_casts_as_it_likes():
    def forward(m, ids):
        x = m.embed(ids)
        x = (x.float() * x.float().pow(2).mean(-1, keepdim=True).rsqrt()).to(x.dtype)
        return {"scores": m.head(x), "kept": x[x > 0], "wide": x[x > 0].float(), "ids": ids + 1}

    torch.manual_seed(0)
    model = Lambda(forward, embed=nn.Embedding(20, 16), head=nn.Linear(16, 20)).bfloat16()
    fast = cocolab.compile(model, ids := torch.randint(20, (1, 6)))
    assert "torch" not in set(fast.explain().query("name == 'head'").kernel)
    torch.testing.assert_close(fast(ids), model(ids), rtol=0.02, atol=0.02)


@pytest.mark.parametrize(
    ("dtype", "flags"), [(torch.float16, {"fast_math": False}), (torch.float64, {})]
)
def test_what_stays_in_torch_is_explained_in_its_own_type(dtype, flags):
    model, x = nn.Linear(8, 4).eval().to(dtype), torch.randn(1, 8).to(dtype)
    fast = cocolab.compile(model, x, **flags)
    rows = fast.explain()
    assert (set(rows.kernel), set(rows.precision)) == ({"torch"}, {str(dtype)[len("torch.") :]})
    assert torch.equal(fast(x), model(x))


def test_a_float32_network_that_rounds_to_halves_still_does():
    model = Lambda(lambda m, x: m.layer(x.bfloat16().float()), layer=nn.Linear(8, 4))
    x = torch.randn(1, 8, generator=torch.Generator().manual_seed(0))
    assert relative_error(cocolab.compile(model, x)(x), model(x)) < 1e-5


def test_a_transformer_in_bfloat16_gets_kernels():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    settings = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, vocab_size=50, use_cache=False
    )
    model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).eval()
    ids, wide = torch.randint(50, (1, 8)), copy.deepcopy(model).float()
    fast = cocolab.compile(model, ids)
    rows = fast.explain()
    assert rows.flops[rows.kernel == "torch"].sum() == 0 < rows.flops.sum()
    assert (found := fast(ids).logits).dtype == torch.bfloat16
    assert relative_error(found, wide(ids).logits) < 0.01
