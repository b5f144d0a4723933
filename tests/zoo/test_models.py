import copy
import json
import subprocess
import sys

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import Subset

from cocolab.errors import CocolabWarning, Error, FileError, InputError
from cocolab.measure.quality import evaluate
from cocolab.zoo import describe, load_dataset, load_model
from cocolab.zoo.networks import mobilenet, vgg
from cocolab.zoo.networks.architectures import ARCHITECTURES, BUNDLED


def untrained(name):
    with pytest.warns(CocolabWarning, match=r"untrained \(random weights\)"):
        return load_model(name)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("vgg16", 138_357_544),
        ("vgg16-convs", 14_714_688),
        ("resnet18", 11_689_512),
        ("resnet50", 25_557_032),
        ("mobilenet-v2", 3_504_872),
        ("vgg16-cifar", 14_728_266),
        ("resnet18-cifar", 11_173_962),
        ("resnet50-cifar", 23_520_842),
        ("mobilenet-v2-cifar", 2_236_682),
    ],
)
def test_networks_have_their_published_sizes(name, parameters):
    with torch.device("meta"):
        model = ARCHITECTURES[name].build()
    assert sum(value.numel() for value in model.parameters()) == parameters


@pytest.mark.parametrize("name", ["cifar-vgg", "cifar-resnet"])
def test_the_bundled_cifar_networks_are_trained(name, real_data):
    real_data("cifar10")
    model = load_model(name)
    test = load_dataset("cifar10", transform=describe(model).preprocessing)
    assert evaluate(model, [test[n] for n in range(200)]) > 0.8


def test_the_bundled_weights_stay_small():
    assert sum(file.stat().st_size for file in BUNDLED.glob("*.safetensors")) < 25e6


@pytest.mark.parametrize("name", ["vgg16-convs", "resnet18", "resnet50"])
def test_random_weights_keep_activations_at_a_sane_scale(name):
    model = untrained(name)
    assert not model.training
    assert 0.1 < model(torch.randn(1, 3, 64, 64)).std() < 30


@pytest.mark.parametrize("name", ["mobilenetv2", "mobilenet-v2-cifar"])
def test_random_weights_leave_relu6_neither_dead_nor_saturated(name):
    model, seen = untrained(name), []
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.register_forward_hook(lambda _, __, result: seen.append(result))
    model(torch.randn(1, *describe(model).input_shape))
    assert min(result.std() for result in seen) > 0.05
    assert max((result > 6).float().mean() for result in seen) < 0.2


@pytest.mark.parametrize(
    ("name", "last", "side"),
    [
        ("vgg16-cifar", "features", 1),
        ("resnet18-cifar", "layer4", 4),
        ("resnet50-cifar", "layer4", 4),
        ("mobilenet-v2-cifar", "blocks", 4),
    ],
)
def test_the_small_forms_take_cifar_pictures(name, last, side):
    model, seen = untrained(name), []
    model.get_submodule(last).register_forward_hook(lambda _, __, result: seen.append(result))
    assert describe(model).input_shape == (3, 32, 32)
    scores = model(torch.randn(2, 3, 32, 32))
    assert (scores.shape, seen[0].shape[2:]) == ((2, 10), (side, side))
    assert 0.1 < scores.std() < 30


def test_mobilenet_takes_torchvisions_names():
    names = {
        "features.0.1.running_mean": "bn1.running_mean",
        "features.1.conv.1.weight": "blocks.0.0.conv_pw.weight",
        "features.3.conv.1.0.weight": "blocks.1.1.conv_dw.weight",
        "features.17.conv.3.bias": "blocks.6.0.bn3.bias",
        "features.18.0.weight": "conv_head.weight",
        "classifier.1.bias": "classifier.bias",
    }
    assert list(mobilenet.translate(dict.fromkeys(names))) == list(names.values())
    assert set(names.values()) <= set(untrained("mobilenet-v2").state_dict())


def test_a_hub_mobilenet_gets_its_weights(tmp_path, monkeypatch):
    state = ARCHITECTURES["mobilenet-v2"].build(7).state_dict()
    save_file(state, tmp_path / "model.safetensors")
    stated = {"input_size": [3, 96, 96], "mean": 0.5, "std": 0.5, "interpolation": "bicubic"}
    configuration = {"architecture": "mobilenetv2_100", "pretrained_cfg": stated}
    (tmp_path / "config.json").write_text(json.dumps(configuration))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name: tmp_path / name)
    model = load_model("someone/mobilenet")
    assert (describe(model).classes, describe(model).input_shape) == (7, (3, 96, 96))
    torch.testing.assert_close(model.state_dict(), state)


def test_random_weights_repeat_and_leave_the_global_generator_alone():
    before = torch.get_rng_state()
    first, second = untrained("resnet18"), untrained("resnet18")
    assert torch.equal(torch.get_rng_state(), before)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_a_card_survives_copying():
    card = describe(copy.deepcopy(untrained("resnet18")))
    assert card.title == "resnet18, untrained (random weights)"
    assert (card.trained, card.input_shape, card.classes) == (False, (3, 224, 224), 1000)


def test_any_module_has_a_card_that_claims_nothing():
    card = describe(nn.Linear(2, 2))
    assert card.title == "Linear, not known to be trained"
    assert (card.trained, card.input_shape, card.preprocessing) == (None, None, None)


def test_the_bundled_network_is_trained():
    model = load_model("fashion-vgg")
    card = describe(model)
    assert (card.title, card.input_shape, card.classes) == ("fashion-vgg", (1, 28, 28), 10)
    assert evaluate(model, Subset(load_dataset("fashion-mnist-sample"), range(500))) > 0.9


def test_a_fine_tuned_checkpoint_sets_the_number_of_classes(tmp_path):
    tuned = ARCHITECTURES["fashion-vgg"].build(3).eval()
    torch.save(nn.DataParallel(tuned).state_dict(), tmp_path / "tuned.pt")
    model = load_model("fashion-vgg", weights=tmp_path / "tuned.pt")
    assert (describe(model).classes, describe(model).trained) == (3, True)
    torch.testing.assert_close(model.state_dict(), tuned.state_dict(), check_device=False)


def test_vgg_takes_timms_and_torchvisions_checkpoints():
    state = {"classifier.6.bias": torch.ones(5), "pre_logits.fc1.weight": torch.ones(4, 2, 7, 7)}
    shapes = {name: value.shape for name, value in vgg.translate(state).items()}
    assert shapes == {"head.fc.bias": (5,), "pre_logits.fc1.weight": (4, 98)}


def test_a_factory_may_import_its_neighbours_and_is_read_afresh(tmp_path):
    (tmp_path / "widths_for_test.py").write_text("WIDTH = 3")
    for outputs in (4, 5):
        (tmp_path / "net.py").write_text(
            "from torch import nn\nfrom widths_for_test import WIDTH\n"
            f"def make(): return nn.Linear(WIDTH, {outputs})"
        )
        with pytest.warns(CocolabWarning, match="net.py:make, not known to be trained"):
            model = load_model(f"{tmp_path}/net.py:make")
        assert (model.weight.shape, model.training) == ((outputs, 3), False)
    assert str(tmp_path) not in sys.path


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def maker(): pass", "Did you mean 'maker'"),
        ("def make(): return 3", "not int"),
        ("def make(width): pass", "no arguments"),
        ("def make(:", "SyntaxError"),
        ("raise SystemExit(2)", "SystemExit"),
    ],
)
def test_a_broken_factory_is_explained(tmp_path, code, message):
    (tmp_path / "net.py").write_text(code)
    with pytest.raises(InputError, match=message):
        load_model(f"{tmp_path}/net.py:make")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("resnet-18", "Did you mean 'resnet18'"),
        ("models/net.onnx", "does not exist"),
        ("models/net.py", "net.py:factory"),
        ("models/net.pth", "only weights"),
        ("absent.py:make", "Cannot read"),
        (None, "name or a path"),
    ],
)
def test_other_sources_are_refused(source, message):
    with pytest.raises(Error, match=message):
        load_model(source)


@pytest.mark.parametrize(
    ("configuration", "message"),
    [
        ({"architecture": "convnext_tiny"}, "is a convnext_tiny"),
        ({"architectures": ["Bert"]}, "not a timm network"),
        ({"architecture": "resnet18"}, "not as timm writes it"),
        (None, "Cannot fetch config.json"),
    ],
)
def test_hub_networks_that_the_zoo_lacks_are_refused(tmp_path, monkeypatch, configuration, message):
    def download(repository, name):
        if configuration is None:
            raise ConnectionError
        (tmp_path / name).write_text(json.dumps(configuration))
        return tmp_path / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(Error, match=message):
        load_model("someone/network")


@pytest.mark.filterwarnings("error::cocolab.errors.CocolabWarning")
@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_hub_resnets_recognise_photographs(name, real_data):
    try:
        model = load_model(name)
    except FileError as error:
        if "Cannot fetch" not in str(error):
            raise
        pytest.skip(f"needs the Hugging Face hub: {error}")
    card = describe(model)
    assert (card.title, card.preprocessing.resize, card.preprocessing.size) == (name, 256, 224)
    real_data("imagenet-nips17")
    photographs = load_dataset("imagenet-nips17", transform=card.preprocessing)
    assert evaluate(model, Subset(photographs, range(10))) >= 0.7


def test_importing_the_zoo_loads_no_downloader():
    code = "import sys, cocolab.zoo; print({'pooch', 'huggingface_hub'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
