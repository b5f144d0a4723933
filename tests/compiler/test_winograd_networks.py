"""Networks with Winograd layers go through the compiler's passes, and into every kind of file."""

import onnx
import pytest
import safetensors.torch
import torch
from torch import nn

import cocolab
from cocolab.compiler.flags import Flags
from cocolab.compiler.stages import optimise
from cocolab.graph import capture
from cocolab.graph.winograd import convert_as_in, winograd_squares
from tests.support import Lambda, assert_matches, with_places, with_statistics
from tests.zoo.onnx_models import session, write

SIZES = [(1, 3, 12, 12), (3, 3, 9, 14), (2, 3, 7, 5)]


@pytest.fixture
def dense():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True)]
    layers += [nn.Conv2d(8, 16, 3, padding=(0, 2)), nn.ReLU(), nn.Conv2d(16, 4, 3)]
    return with_statistics(nn.Sequential(*layers))


@pytest.fixture
def model(dense):
    return with_places(dense)


def pictures(shape=SIZES[0]):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def answer_of_file(path, x):
    runtime = session(path)
    return torch.from_numpy(runtime.run(None, {runtime.get_inputs()[0].name: x.numpy()})[0])


def test_scales_shifts_and_pads_go_into_the_layer():
    def forward(self, x):
        y = self.first(nn.functional.pad(x * 3, (1, 1, 2, 0))) * 0.5 - 1
        return nn.functional.max_pool2d(self.second((y + x).relu()).relu(), 2)

    torch.manual_seed(0)
    model = with_places(Lambda(forward, first=nn.Conv2d(3, 3, 3), second=nn.Conv2d(3, 4, 3)))
    simple = cocolab.simplify(model, pictures(), fast_math=True)
    assert [node.op for node in simple.nodes] == (
        ["winograd2d", "add", "clamp", "winograd2d", "clamp", "max_pool2d"]
    )
    assert "winograd2d" in str(simple)
    assert "4x3x4x4 + bias" in simple._repr_svg_()
    assert_matches(simple(pictures()), model(pictures()))


@pytest.mark.parametrize("shape", SIZES)
def test_dead_filters_go_and_their_constants_stay_right_up_to_the_border(model, shape):
    model[3].weight.data[4:] = 0
    model[3].bias.data[4:] = torch.linspace(-1, 2, 12)
    model[5] = with_places(nn.Conv2d(16, 4, 3), 4, keep=0.95).eval()  # so that it has a stand-in
    graph = optimise(capture(model, pictures(shape)), Flags())
    *_, last = (node for node in graph.nodes if node.op == "winograd2d")
    assert graph.constants[last.inputs[1]].shape == (4, 5, 6, 6)
    assert_matches(cocolab.compile(model, pictures(shape))(pictures(shape)), model(pictures(shape)))


def test_its_batch_norm_residual_clamp_and_pool_are_fused():
    def forward(self, x):
        y = (self.norm(self.first(x)) + x).relu()
        return nn.functional.max_pool2d(self.second(y).relu(), 2)

    torch.manual_seed(0)
    convolutions = {name: nn.Conv2d(3, 3, 3, padding=1) for name in ("first", "second")}
    model = with_places(with_statistics(Lambda(forward, norm=nn.BatchNorm2d(3), **convolutions)))
    fast = cocolab.compile(model, pictures())
    assert list(fast.explain()["op"]) == ["winograd2d"] * 2
    assert_matches(fast(pictures()), model(pictures()))


def test_a_large_batch_gives_each_sample_its_own_answer(model):
    x = pictures((37, 3, 7, 5))
    assert_matches(cocolab.compile(model, x[:1])(x), torch.cat([model(each[None]) for each in x]))


def test_halves_are_computed_in_float32(model):
    half, x = model.half(), pictures().half()
    found = cocolab.compile(half, x)(x)
    assert found.dtype == torch.float16
    wanted = half.float()(x.float())
    assert (found - wanted).abs().max() < 1e-3 * wanted.abs().max()


def test_under_int8_it_stays_near_and_its_file_gives_the_same_bits(dense, tmp_path):
    data, x = pictures((32, 3, 12, 12)), pictures()
    model = cocolab.prune(dense, cocolab.Recipe(connectivity=2), scheme="winograd", example=x)
    fast = cocolab.compile(model, x, precision="int8", data=data)
    assert (fast(x) - model(x)).norm() < 0.05 * model(x).norm()
    fast.save(path := tmp_path / "net.coco")
    assert torch.equal(cocolab.load(path)(x), fast(x))


def test_a_nan_spreads_as_far_as_in_the_module(model):
    x = pictures((1, 3, 24, 24))
    fast = cocolab.compile(model, x)
    x[0, 0, 1, 2] = torch.nan
    assert not model(x).isnan().all()
    assert_matches(fast(x), model(x))


def test_a_coco_file_holds_only_the_kept_places(tmp_path):
    torch.manual_seed(0)
    model, x = (
        with_places(nn.Conv2d(32, 32, 3, padding=1), keep=0.1).eval(),
        pictures((1, 32, 9, 9)),
    )
    cocolab.compile(model, x).save(path := tmp_path / "net.coco")
    assert path.stat().st_size < 0.2 * model.weight.nbytes
    assert_matches(cocolab.load(path)(x), model(x))


def test_stored_places_keep_their_meaning(request):
    """Other points of interpolation would be as good, but would spoil every saved network."""
    stem = request.config.rootpath / "tests/formats/version-1-winograd"
    state = safetensors.torch.load_file(stem.with_suffix(".safetensors"))
    x, wanted = state.pop("input"), state.pop("output")
    model = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 4, 3))
    convert_as_in(model, state)
    model.load_state_dict(state)
    assert_matches(model(x), wanted)
    assert_matches(cocolab.load(stem.with_suffix(".coco"))(x), wanted)


def test_a_graph_becomes_a_module_with_the_same_keys_and_answers(model):
    module = capture(model, pictures()).to_module()
    assert winograd_squares(module) == {"0": 4, "3": 2, "5": 4}
    module.load_state_dict(model.state_dict())
    assert torch.equal(module(pictures()), model(pictures()))


@pytest.mark.parametrize("shape", SIZES)
def test_onnx_runtime_gives_its_answers(model, shape, tmp_path):
    cocolab.simplify(model, pictures(shape)).to_onnx(path := tmp_path / "net.onnx")
    onnx.checker.check_model(path, full_check=True)
    x = pictures((5, *shape[1:]))
    assert_matches(answer_of_file(path, x), model(x))
    assert_matches(cocolab.load_model(path)(x), model(x))


def test_onnx_takes_it_beside_operators_that_torch_must_translate(dense, tmp_path):
    model = with_places(nn.Sequential(dense[0], nn.Softplus()).eval())
    cocolab.simplify(model, pictures(SIZES[1])).to_onnx(path := tmp_path / "net.onnx")
    x = pictures((5, *SIZES[1][1:]))
    assert_matches(answer_of_file(path, x), model(x))


FREE_SIZES = """(float[batch, 3, rows, columns] x) => (float[batch, 2, rows, columns] y) {
    [first] a = Conv <pads = [1, 1, 1, 1]> (x, w, b)
    r = Relu(a)
    [second] y = Conv <pads = [1, 1, 1, 1]> (r, v)
}"""


@pytest.mark.parametrize("opset", [11, 18])
def test_a_network_from_onnx_keeps_its_free_sizes(tmp_path, opset):
    weights = {"w": (4, 3, 3, 3), "b": (4,), "v": (2, 4, 3, 3)}
    source = write(tmp_path / "dense.onnx", FREE_SIZES, weights, opset)
    model = with_places(cocolab.load_model(source))
    assert len(winograd_squares(model)) == 2
    cocolab.simplify(model).to_onnx(path := tmp_path / "net.onnx")
    safetensors.torch.save_file(model.state_dict(), saved := tmp_path / "net.safetensors")
    fast = cocolab.compile(cocolab.load_model(source, weights=saved), pictures())
    for x in map(pictures, SIZES):
        assert_matches(answer_of_file(path, x), model(x))
        assert_matches(fast(x), model(x))


def test_a_checkpoint_turns_the_layers_of_the_original_network(tmp_path):
    model, x = with_places(cocolab.load_model("fashion-vgg")), pictures((2, 1, 28, 28))
    state = {f"module.{key}": value for key, value in model.state_dict().items()}
    torch.save(state, path := tmp_path / "net.pt")
    loaded = cocolab.load_model("fashion-vgg", weights=path)
    assert winograd_squares(loaded) == winograd_squares(model) != {}
    assert torch.equal(loaded(x), model(x))


@pytest.mark.parametrize("strict", [True, False])
def test_a_plain_network_refuses_its_state_dict(dense, model, strict):
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        dense.load_state_dict(model.state_dict(), strict=strict)


def test_its_places_are_not_taken_for_a_larger_window(tmp_path):
    (code := tmp_path / "net.py").write_text(
        "import torch\nbuild = lambda: torch.nn.Conv2d(2, 2, 4)"
    )
    torch.save(cocolab.WinogradConv2d(2, 2, square=2).state_dict(), path := tmp_path / "net.pt")
    with pytest.raises(cocolab.Error, match="as a Winograd layer"):
        cocolab.load_model(f"{code}:build", weights=path)


@pytest.mark.filterwarnings("ignore:The recipe reaches only")
def test_a_network_from_onnx_is_calibrated_as_its_module_is(dense, tmp_path):
    cocolab.simplify(dense, pictures()).to_onnx(source := tmp_path / "dense.onnx")
    recipe, data = cocolab.Recipe(connectivity=3), pictures((48, 3, 12, 12))
    ours, theirs = (
        cocolab.prune(each, recipe, data=data, scheme="winograd")
        for each in (dense, cocolab.load_model(source))
    )
    assert list(winograd_squares(theirs).values()) == [2, 2]
    assert cocolab.flops(theirs, pictures()) == cocolab.flops(ours, pictures())
    errors = [(each(data) - dense(data)).norm().item() for each in (ours, theirs)]
    assert errors[1] == pytest.approx(errors[0], rel=0.2)
    cocolab.simplify(theirs).to_onnx(path := tmp_path / "pruned.onnx")
    assert_matches(answer_of_file(path, data), theirs(data))
