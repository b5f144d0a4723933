"""`load_model` on ONNX files, and what users then do with the module."""

import copy
import functools
import pickle

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import prune as torch_prune

import cocolab
from cocolab.pruning.layers import find_layers
from cocolab.zoo import describe, preprocessing_for
from tests.support import assert_matches
from tests.zoo.onnx_models import by_onnxruntime, classifier, sample_by_sample, session, write

assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)
RECIPE = cocolab.Recipe(connectivity=2)


@pytest.fixture
def path(tmp_path):
    return classifier(tmp_path / "net.ONNX")


@pytest.fixture
def loaded(tmp_path):
    def load(text, weights):
        path = write(tmp_path / "net.onnx", text, weights)
        return cocolab.load_model(path), path

    return load


def test_the_layers_are_the_files(path):
    model, x = cocolab.load_model(path), torch.randn(5, 3, 8, 8)
    kinds = {"/stem/0:Conv": nn.Conv2d, "norm": nn.BatchNorm2d, "body": nn.Conv2d}
    for name, kind in (kinds | {"head": nn.Linear}).items():
        assert isinstance(model.get_submodule(name), kind)
    assert model.head.bias.shape == (2,) and len(list(model.parameters())) == 7
    assert_close(model(picture=x), sample_by_sample(path, x))
    assert_close(pickle.loads(pickle.dumps(model))(x), model(x))
    assert (describe(model).input_shape, describe(model).classes) == ((3, 8, 8), 2)
    assert cocolab.flops(model, x) == 5 * 2 * (64 * 216 + 16 * 576 + 16)


def test_it_trains_and_its_checkpoint_loads(path, tmp_path):
    model, x, labels = (
        cocolab.load_model(path).train(),
        torch.randn(8, 3, 8, 8),
        torch.arange(8) % 2,
    )
    optimiser, losses = torch.optim.Adam(model.parameters(), 0.02), []
    for _ in range(20):
        optimiser.zero_grad()
        losses.append(nn.functional.cross_entropy(model(x), labels))
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 2
    assert model.norm.num_batches_tracked == 20  # the batch went through whole
    save_file(model.state_dict(), tmp_path / "trained.safetensors")
    assert_close(
        cocolab.load_model(path, weights=tmp_path / "trained.safetensors")(x), model.eval()(x)
    )


def test_pruned_it_gets_pattern_kernels_at_any_shape_and_exports(tmp_path):
    model = cocolab.load_model(classifier(tmp_path / "net.onnx", batch="n", side="side"))
    pruned, x = cocolab.prune(model, RECIPE, method="magnitude"), torch.randn(3, 3, 11, 11)
    fast = cocolab.compile(pruned, torch.zeros(1, 3, 8, 8), threads=1)
    assert list(fast.explain().query("op == 'conv2d'").kernel) == ["fkw", "fkw"]
    assert_close(fast(x), pruned(x))
    cocolab.simplify(pruned).to_onnx(tmp_path / "out.onnx")
    written = session(tmp_path / "out.onnx")
    declared = [(v.name, v.shape) for v in (*written.get_inputs(), *written.get_outputs())]
    assert declared == [("picture", ["n", 3, "side", "side"]), ("scores", ["n", 2])]
    assert_close(by_onnxruntime(tmp_path / "out.onnx", x), pruned(x))


def test_calibration_beats_magnitude(path):
    model, x = cocolab.load_model(path), torch.randn(64, 3, 8, 8)
    pruned = [cocolab.prune(model, RECIPE, **how) for how in ({"data": x}, {"method": "magnitude"})]
    calibrated, by_magnitude = ((each(x) - model(x)).norm() for each in pruned)
    assert calibrated < by_magnitude / 2


NAMES = ["training", "a", "a.b", "a.weight.c", "a_", "x..y", ".z", "%0", "w[0]", "7", "b", "b"]


def test_a_recipe_can_name_any_layer(loaded):
    lines = [f'["{name}"] v{n + 1} = MatMul(v{n}, w{n})' for n, name in enumerate(NAMES)]
    last = f'y = Gemm(v{len(NAMES)}, "fc.weight")'
    weights = dict.fromkeys([*(f"w{n}" for n in range(len(NAMES))), "fc.weight"], (4, 4))
    model, path = loaded(
        f"(float[n, 4] v0) => (float[n, 4] y) {{ {' '.join(lines)} {last} }}", weights
    )
    x, names = torch.randn(2, 4), [*NAMES, "fc.weight"]
    assert_close(model(x), cocolab.simplify(path)(x))
    for name in names:
        with pytest.warns(UserWarning, match="reaches only"):
            pruned = cocolab.prune(
                model, cocolab.Recipe(layers={name: {"pointwise": 2}}), method="magnitude"
            )
        thinned = [layer for layer in find_layers(pruned) if not layer.weight.all()]
        assert len(thinned) == names.count(name), name
    assert_close(torch.export.export(model, (x,)).module()(x), model(x))


def test_shared_weights_stay_shared_and_equal_ones_apart(loaded):
    model, _ = loaded(
        """(float[n, 2] x) => (float[n, 2] y) {
            one = Constant<value = float[2, 2] {1, 2, 3, 4}>()
            same = Constant<value = float[2, 2] {1, 2, 3, 4}>()
            again = Identity(one)
            [a] p = MatMul(x, one)  [b] q = MatMul(p, again)  [c] y = MatMul(q, same)
        }""",
        {},
    )
    twin = copy.deepcopy(model)
    assert twin.a.weight is twin.b.weight and twin.a.weight is not twin.c.weight


def test_only_weights_are_parameters(loaded):
    model, path = loaded(
        """(int64[1, 3] tokens) => (float[1, 3, 8] y) {
            e = Gather(table, tokens)
            n = LayerNormalization(e, gain)
            tiny = Constant<value = float {1e-5}>()
            scales = Constant<value = float[3] {1, 1, 2}>()
            s = Add(n, tiny)
            y = Resize(s, "", scales)
        }""",
        {"table": (5, 4), "gain": (4,)},
    )
    assert [name for name, _ in model.named_parameters()] == ["table", "gain"]
    tokens = torch.randint(5, (4, 3))
    assert_close(model(tokens), sample_by_sample(path, tokens))


@pytest.mark.parametrize(
    ("node", "weights", "kind"),
    [
        ("Conv<pads = [2, 0], dilations = [2]>(x, w)", {"w": (4, 2, 3)}, nn.Conv1d),
        ("Conv<group = 2>(x, w, b)", {"w": (4, 1, 2, 2, 2), "b": (4,)}, nn.Conv3d),
        ("ConvTranspose<strides = [2], pads = [1, 0]>(x, w)", {"w": (2, 3, 3)}, nn.ConvTranspose1d),
        (
            "ConvTranspose<strides = [2, 2], output_padding = [1, 0], group = 2>(x, w, b)",
            {"w": (2, 3, 3, 3), "b": (6,)},
            nn.ConvTranspose2d,
        ),
    ],
)
def test_other_convolutions(loaded, node, weights, kind):
    x = torch.randn(2, 2, *[5] * (len(weights["w"]) - 2))
    free = ", ".join("?" * x.ndim)
    model, path = loaded(f"(float{list(x.shape)} x) => (float[{free}] y) {{ y = {node} }}", weights)
    assert isinstance(model.w, kind)
    assert_close(model(x), by_onnxruntime(path, x))


@pytest.mark.parametrize(
    ("node", "gates", "ways"),
    [
        ('LSTM<hidden_size = 4, direction = "bidirectional">', 4, 2),
        ("GRU<hidden_size = 4, linear_before_reset = 1>", 3, 1),
    ],
)
def test_recurrent_layers_prune_and_export(loaded, tmp_path, node, gates, ways):
    state = ', "", training' if ways == 1 else ""  # a constant that cannot keep its name
    shapes = {"w": (ways, 4 * gates, 3), "r": (ways, 4 * gates, 4), "b": (ways, 8 * gates)}
    model, path = loaded(
        f"""(float[t, n, 3] x) => (float[t, {ways}, n, 4] y, float[{ways}, n, 4] h) {{
            [memory] y, h = {node}(x, w, r, b{state}) }}""",
        shapes | ({"training": (1, 2, 4)} if state else {}),
    )
    x = torch.randn(5, 2, 3)
    assert isinstance(model.memory, nn.RNNBase)
    assert_close(model(x), by_onnxruntime(path, x))
    pruned = cocolab.prune(
        model, cocolab.Recipe(pointwise=2, block=1), method="magnitude", example=x
    )
    assert cocolab.flops(pruned, x) == cocolab.flops(model, x) / 2
    cocolab.simplify(pruned).to_onnx(tmp_path / "out.onnx")
    assert_close(by_onnxruntime(tmp_path / "out.onnx", x), pruned(x))


@pytest.mark.parametrize(
    ("nodes", "lifts"),
    [
        ("s = Constant<value = int64[2] {4, -1}>() r = Reshape(x, s) t = Softmax(r)", True),
        ("p = Transpose<perm = [0, 2, 1]>(x) q = MatMul(x, p) t = MatMul(q, x)", True),
        (
            "s = Constant<value = int64[2] {4, -1}>() r = Reshape(x, s) t = Softmax<axis = 0>(r)",
            False,
        ),
        ("m = ReduceMean(x) t = Sub(x, m)", False),
        ("s = Constant<value = int64[2] {4, 3}>() r = Reshape(x, s) t = Mul(r, w)", False),
        ("t = Transpose<perm = [1, 0, 2]>(x)", False),
    ],
)
def test_a_batch_of_a_file_fixed_at_one_is_its_samples(loaded, nodes, lifts):
    model, path = loaded(
        f"""(float[1, 4, 3] x) => (float[1, 12] y) {{ {nodes}
            flat = Constant<value = int64[2] {{1, 12}}>() y = Reshape(t, flat) }}""",
        {"w": (4, 3)} if "w)" in nodes else {},
    )
    x = torch.randn(3, 4, 3)
    wanted = sample_by_sample(path, x)
    assert describe(model).one_at_a_time != lifts
    assert_close(model(x), wanted)
    assert_close(cocolab.simplify(model, x)(x), wanted)
    assert cocolab.evaluate(model, (x, wanted.argmax(1))) == 1
    assert str(cocolab.simplify(model).inputs[0]) == "float32[1, 4, 3]"


def test_other_shapes_are_refused(path):
    with pytest.raises(cocolab.Error, match="picture"):
        cocolab.load_model(path)(torch.zeros(1, 3, 9, 9))


def add_hook(model):
    model.norm.register_forward_hook(lambda _, __, result: result * 2)


def add_mask(model):
    torch_prune.l1_unstructured(model.body, "weight", 0.5)


def change_head(model):
    model.head = nn.Linear(8, 5).eval()


def change_epsilon(model):
    model.norm.eps = 1.0


@pytest.mark.parametrize("change", [add_hook, add_mask, change_head, change_epsilon])
def test_a_changed_module_is_traced_as_it_now_is(path, change):
    model, x = cocolab.load_model(path), torch.randn(2, 3, 8, 8)
    change(model)
    assert_close(cocolab.simplify(model, x)(x), model(x))
    if change is not add_mask:
        with pytest.raises(cocolab.Error, match="hooks or other layers"):
            cocolab.simplify(model)


def test_pictures_are_read_at_the_files_size(path):
    model = cocolab.load_model(path)
    assert preprocessing_for(model, "photos/", "imagenet").shape == (3, 8, 8)
    assert preprocessing_for(model, "photos/", mean=0, deviation=1).shape == (3, 8, 8)
    assert preprocessing_for(model, "inputs.npz") is None


@pytest.mark.parametrize("name", ["super_resolution", "mosaic_nc8_256x256"])
def test_published_files(real_data, name):
    path = real_data("onnx-apps") / f"{name}.onnx"
    model = cocolab.load_model(path)
    x = torch.rand(2, *describe(model).input_shape)
    with torch.no_grad():
        assert_matches(model(x), sample_by_sample(path, x))


def test_a_batch_norm_of_computed_statistics_has_the_gradient_of_a_layer_norm(tmp_path):
    text = """(float[1, 4, 6, 1] x) => (float[1, 4, 6, 1] y) {
        axes = Constant<value = int64[3] {0, 2, 3}>()
        kept = ReduceMean(x, axes)
        off = Sub(x, kept)
        squares = Mul(off, off)
        mean = ReduceMean<keepdims = 0>(x, axes)
        variance = ReduceMean<keepdims = 0>(squares, axes)
        y = BatchNormalization(x, scale, shift, mean, variance)
    }"""
    path = write(tmp_path / "net.onnx", text, {"scale": (4,), "shift": (4,)})
    model, x = cocolab.load_model(path), torch.randn(1, 4, 6, 1, requires_grad=True)
    scale, shift = (model.get_parameter(name)[:, None, None] for name in ("scale", "shift"))
    wanted, direction = torch.layer_norm(x, (6, 1)) * scale + shift, torch.randn_like(x)
    torch.testing.assert_close(model(x), by_onnxruntime(path, x.detach()))
    torch.testing.assert_close(*(torch.autograd.grad(y, x, direction) for y in (model(x), wanted)))
