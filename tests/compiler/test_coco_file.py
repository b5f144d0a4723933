import hashlib
import json
import random
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import cocolab
from cocolab.zoo import ModelCard, describe
from cocolab.zoo.cards import attach
from tests.compiler.onnx_models import awkward, classifier, normal
from tests.support import Lambda, assert_matches, small_network

HEADER = 44
RELEASED = Path(__file__).parent.parent / "formats"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, path = small_network(), tmp_path_factory.mktemp("saved") / "net.coco"
    fast = cocolab.compile(model, torch.zeros(1, 3, 8, 8), reorder=False)
    fast.save(path)
    return model, fast, path


def rewritten(source, target, change):
    """A copy whose contents were changed, under a checksum that is right."""
    raw = source.read_bytes()
    arrays = safetensors.torch.load(raw[HEADER:])
    description = json.loads(arrays["description"].numpy().tobytes())
    change(description, arrays)
    arrays["description"] = torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)
    body = safetensors.torch.save(arrays)
    target.write_bytes(raw[:12] + hashlib.sha256(body).digest() + body)
    return target


def test_a_loaded_network_is_the_same_and_can_be_saved_again(saved, tmp_path):
    _, fast, path = saved
    cocolab.load(path).save(tmp_path / "again.coco")
    loaded, x = cocolab.load(str(tmp_path / "again.coco")), torch.randn(1, 3, 8, 8)
    assert torch.equal(loaded(x), fast(x))
    assert loaded.layers == fast.layers
    assert loaded.explain().equals(fast.explain())


def test_a_loaded_network_takes_other_shapes_and_flags(saved):
    model, _, path = saved
    loaded = cocolab.load(path, storage="csr", threads=3)
    assert {layer.storage for layer in loaded.layers} == {"csr"}
    for x in (torch.randn(19, 3, 8, 8), torch.randn(1, 3, 21, 10)):
        assert_matches(loaded(x), model(x))
    with pytest.raises(cocolab.Error, match=r"\[1, 5, 8, 8\]"):
        loaded(torch.zeros(1, 5, 8, 8))


def test_the_file_holds_the_compressed_form_and_the_card(pruned_vgg, tmp_path):
    fast = cocolab.compile(pruned_vgg, torch.zeros(1, 3, 32, 32), target="neon")
    fast.save(tmp_path / "vgg.coco")
    stored = fast.explain()["bytes"].sum()
    assert stored < (tmp_path / "vgg.coco").stat().st_size < 1.01 * stored < 4 * 14.7e6 / 7
    loaded, x = cocolab.load(tmp_path / "vgg.coco"), torch.randn(1, 3, 32, 32)
    assert describe(loaded) == describe(pruned_vgg)
    assert_matches(loaded(x), pruned_vgg(x))


def test_version_1_still_opens():
    sample = safetensors.torch.load_file(RELEASED / "version-1.safetensors")
    loaded = cocolab.load(RELEASED / "version-1.coco")
    assert_matches(loaded(sample["input"]), sample["output"])
    assert {"fkw", "block", "csr", "dense", "loop"} <= set(loaded.explain()["kernel"])


def test_version_1_with_onnx_calls_and_own_operators_still_opens():
    sample = safetensors.torch.load_file(RELEASED / "version-1-onnx.safetensors")
    loaded = cocolab.load(RELEASED / "version-1-onnx.coco")
    results = loaded(x=sample["x"], turns=sample["turns"])
    for found, name in zip(results, ("y", "places", "z"), strict=True):
        assert_matches(found, sample[name])


def test_every_cut_and_flipped_bit_is_refused(saved, tmp_path):
    raw, rng, path = saved[2].read_bytes(), random.Random(0), tmp_path / "bad.coco"
    for at in [*range(HEADER + 9), *rng.sample(range(len(raw)), 100), len(raw) - 1]:
        flipped = raw[:at] + bytes([raw[at] ^ 1 << rng.randrange(8)]) + raw[at + 1 :]
        for damaged in (raw[:at], flipped):
            path.write_bytes(damaged)
            with pytest.raises(cocolab.Error, match=r"bad\.coco.*(corrupt|not a \.coco)"):
                cocolab.load(path)


def set_nodes(op, **attrs):
    def change(description, _arrays):
        for node in (node for graph in description["graphs"] for node in graph["nodes"]):
            if node[1] == op:
                node[1] = attrs.get("op", op)
                node[2]["dict"] = [[key, attrs.get(key, value)] for key, value in node[2]["dict"]]

    return change


def spoil_an_index(_description, arrays):
    next(array for name, array in arrays.items() if name.endswith(".index"))[0] = 255


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (spoil_an_index, "out of range"),
        (set_nodes("aten.relu.default", self={"ref": "%nothing"}), "out of order"),
        (set_nodes("aten.conv2d.default", stride=[0, 0]), "stride"),
        (set_nodes("aten.conv2d.default", padding=[-1, -1]), "padding"),
        (set_nodes("aten.conv2d.default", padding=[10**9, 10**9]), "memory"),
        (set_nodes("aten.conv2d.default", groups=2), "channels"),
        (
            lambda d, _: d["graphs"][0]["nodes"][0].__setitem__(1, "aten.from_file.default"),
            "from_f",
        ),
        (lambda d, _: d["tensors"][0].update(shape=[10**6, 10**6]), "GiB"),
        (lambda d, _: d.pop("graphs"), "graphs"),
    ],
)
def test_nonsense_under_a_right_checksum_is_refused(saved, tmp_path, change, message):
    with pytest.raises(cocolab.Error, match=message):
        cocolab.load(rewritten(saved[2], tmp_path / "bad.coco", change))


@pytest.fixture(scope="module")
def saved_graphs(tmp_path_factory):
    """Files of simplified graphs, which hold cocolab's own operators beside ONNX's."""
    folder = tmp_path_factory.mktemp("graphs")
    examples = {classifier: normal(1, 9, 10, 3), awkward: (normal(2, 6), torch.tensor(1))}
    for model, example in examples.items():
        fast = cocolab.compile(cocolab.simplify(model(folder)), example)
        fast.save(folder / model.__name__)
    return folder


def spoiled(target, op=None, inputs=None, without=None, **attrs):
    """Changes the first node of the `target` operator."""

    def change(description, _arrays):
        node = next(node for node in description["graphs"][0]["nodes"] if node[1] == target)
        node[1] = op or target
        pairs = (dict(node[2]["dict"]) | attrs).items()
        node[2]["dict"] = [pair for pair in pairs if pair[0] != without]
        if inputs is not None:
            node[4] = node[4][:1] * inputs

    return change


def pair(*numbers):
    return {"tuple": numbers}


def body(op, reads):
    return {"body": [["i", "go", "s"], [["t", op, {"dict": []}, "", [reads]]], ["go", "t"]]}


@pytest.mark.parametrize(
    ("model", "change", "message"),
    [
        ("classifier", spoiled("conv2d", residual=True), "residual"),
        ("classifier", spoiled("conv2d", pool=True), "pool"),
        ("classifier", spoiled("linear", clamp=pair(0.0, 1.0)), "clamp"),
        ("classifier", spoiled("mul", "add", clamp=pair(0.0, 1.0)), "clamp"),
        ("classifier", spoiled("mul", "loop"), "'loop' is not"),
        ("classifier", spoiled("mul", inputs=3), "3 inputs"),
        ("classifier", spoiled("conv2d", inputs=4), "4 inputs"),
        ("classifier", spoiled("conv2d", without="groups"), "groups"),
        ("classifier", spoiled("conv2d", stride=pair(1.5, 1)), "stride"),
        ("classifier", spoiled("conv2d", padding=pair(-1, 0, 0, 0)), "padding"),
        ("classifier", spoiled("clamp", clamp=pair(1.0, 0.0)), "clamp"),
        ("classifier", spoiled("transpose", order=pair(0, 3, 3, 2)), "no order"),
        ("classifier", spoiled("reshape", shape=pair(1, 10**6)), "cannot become"),
        ("classifier", spoiled("reshape", shape={"size": [[1, ["eval", "x"]]]}), "unknown kind"),
        ("classifier", spoiled("onnx.PRelu", "onnx.Nothing"), "Nothing"),
        ("classifier", spoiled("onnx.PRelu", slope=None), "slope"),
        ("classifier", spoiled("onnx.PRelu", residual=True), "residual"),
        ("classifier", spoiled("onnx.Gelu", opset=7), "opset 7"),
        ("classifier", spoiled("onnx.Gelu", outputs=10**12), "outputs"),
        ("classifier", spoiled("onnx.Gelu", X=json.loads("[" * 200 + "]" * 200)), "levels deep"),
        ("awkward", spoiled("onnx.Loop", body=body("aten.from_file.default", "s")), "from_file"),
        ("awkward", spoiled("onnx.Loop", body=body("neg", "%elsewhere")), "out of order"),
    ],
)
def test_a_node_that_no_importer_makes_is_refused(saved_graphs, tmp_path, model, change, message):
    with pytest.raises(cocolab.Error, match=message):
        cocolab.load(rewritten(saved_graphs / model, tmp_path / "bad.coco", change))


def test_an_operand_that_does_not_broadcast_never_reaches_a_loop(saved_graphs, tmp_path):
    change = spoiled("onnx.PRelu", slope={"ref": "first"})
    path = rewritten(saved_graphs / "classifier", tmp_path / "bad.coco", change)
    with pytest.raises(cocolab.Error, match=r"PRelu|broadcast"):
        cocolab.load(path)(normal(1, 9, 10, 3))


def test_a_newer_version_says_to_upgrade(saved, tmp_path):
    raw = saved[2].read_bytes()
    (tmp_path / "new.coco").write_bytes(raw[:8] + (4).to_bytes(4, "little") + raw[12:])
    with pytest.raises(cocolab.Error, match=r"version 4.*Upgrade"):
        cocolab.load(tmp_path / "new.coco")


def test_missing_files_and_folders_are_os_errors(saved, tmp_path):
    for action in (cocolab.load, saved[1].save):
        for path in (tmp_path / "nowhere" / "net.coco", tmp_path):
            with pytest.raises(OSError, match=path.name) as caught:
                action(path)
            assert isinstance(caught.value, cocolab.Error)


def test_a_refused_save_leaves_the_old_file(tmp_path):
    path = tmp_path / "net.coco"
    path.write_text("earlier")
    fast = cocolab.compile(Lambda(lambda m, x: torch.special.airy_ai(x)), torch.ones(2))
    with pytest.raises(cocolab.Error, match="airy_ai"):
        fast.save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_the_sign_of_a_zero_that_is_not_a_weight_is_kept(tmp_path):
    model = Lambda(lambda m, x: x / m.zeros, zeros=nn.Buffer(-torch.zeros(9, 9)))
    cocolab.compile(model, torch.ones(9, 9)).save(tmp_path / "net.coco")
    assert (cocolab.load(tmp_path / "net.coco")(torch.ones(9, 9)) == -torch.inf).all()


def test_neither_a_saved_nor_an_exported_network_names_a_local_folder(tmp_path):
    home, model = tmp_path / "home-of-ada", nn.Conv2d(8, 8, 1).eval()
    home.mkdir()
    x = torch.randn(1, 8, 4, 4)
    cocolab.simplify(model, x).to_onnx(home / "net.onnx")
    attach(model, ModelCard("net", tokenizer=str(home)))
    written = []
    for number, source in enumerate([model, home / "net.onnx"]):
        fast = cocolab.compile(source, x)
        fast.save(home / f"{number}.coco")
        written += [home / f"{number}.coco", *fast.export(home / str(number))]
    folders = [home.name.encode(), str(Path(cocolab.__file__).parent).encode()]
    assert [path.name for path in written if any(f in path.read_bytes() for f in folders)] == []
