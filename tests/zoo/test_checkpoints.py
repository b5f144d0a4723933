import argparse
import datetime
import logging
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn
from torch.nn.utils import prune

from cocolab.errors import FileError, FormatError
from cocolab.zoo import describe, load_model
from cocolab.zoo.networks import checkpoints, resnet

pytestmark = pytest.mark.filterwarnings("error::cocolab.errors.CocolabWarning")

STATE = {"weight": torch.tensor([[1.0, -4, 2, 3]]), "bias": torch.zeros(1)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.pt"


@pytest.fixture
def load(tmp_path, path):
    (tmp_path / "net.py").write_text("import torch\ndef make(): return torch.nn.Linear(4, 1)")
    return lambda: load_model(f"{tmp_path}/net.py:make", weights=path)


def prefixed(prefix):
    return {prefix + name: value for name, value in STATE.items()}


@pytest.mark.parametrize(
    "content",
    [
        STATE,
        prefixed("module."),
        STATE | {"criterion.weight": torch.ones(2), "step": torch.tensor(7)},
        prefixed("_orig_mod.module."),
        {"state_dict": prefixed("model."), "epoch": 3},
        {"net": STATE, "best": np.float64(0.9), "args": argparse.Namespace(rate=0.1)},
        {"params": STATE},
        {"ema": {"module": STATE, "updates": 9}, "model": None, "step": torch.tensor(7)},
        {"params_ema": {name: -value for name, value in STATE.items()}, "params": STATE},
        {"generator": STATE, "scores": {"best": torch.ones(3)}, "rng": torch.get_rng_state()},
        {"G": STATE, "adam": {"state": {0: {"exp_avg": torch.ones(1, 4)}}, "param_groups": []}},
        {"model": STATE, "anchors": np.ones((3, 2)), "folder": Path("runs")},
        STATE | {"names": np.array(["cat", None]), "day": datetime.date(2020, 1, 1)},
        {name: value.half() for name, value in STATE.items()},
        STATE | {"weight": STATE["weight"].to_sparse()},
    ],
)
def test_torch_checkpoints_as_people_have_them(load, path, content):
    torch.save(content, path)
    model = load()
    torch.testing.assert_close(dict(model.state_dict()), STATE)
    assert describe(model).title == "net.py:make"


def test_safetensors_is_known_by_its_content(load, path):
    save_file(STATE, path)
    assert load()(torch.ones(4)) == 2


def test_masks_of_torch_prune_are_applied(load, path):
    layer = nn.Linear(4, 1)
    layer.load_state_dict(STATE)
    torch.save(prune.l1_unstructured(layer, "weight", 2).state_dict(), path)
    assert load()(torch.ones(4)) == -1


def test_a_tied_weight_need_be_saved_only_once(path):
    saved, loaded = (nn.Sequential(*[nn.Linear(2, 2, bias=False)] * 2) for _ in range(2))
    save_model(saved, str(path))
    checkpoints.load_into(loaded, checkpoints.read(path), path)
    assert torch.equal(loaded[1].weight, saved[1].weight)


def test_a_deeper_networks_checkpoint_is_refused(path):
    with torch.device("meta"):
        deeper = resnet.ResNet(resnet.BasicBlock, (3, 4, 6, 3), 1000).state_dict()
    torch.save({n: torch.zeros((), dtype=t.dtype).expand(t.shape) for n, t in deeper.items()}, path)
    with pytest.raises(FormatError, match=r"holds layer1\.2\..* this network lacks"):
        load_model("resnet18", weights=path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"weight": STATE["weight"]}, "lacks bias"),
        (STATE | {"bias": torch.ones(2)}, r"bias has shape \(2,\)"),
        (STATE | {"extra.weight": torch.ones(1)}, "holds extra.weight"),
        ({"student": STATE, "teacher": STATE}, "under student, teacher"),
        ([1, 2], "no named tensors"),
        (nn.Linear(4, 1), "state_dict"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(load, path, content, message):
    torch.save(content, path)
    with pytest.raises(FormatError, match=message):
        load()


def test_code_in_a_checkpoint_is_not_run(load, path, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    torch.save({"state_dict": STATE, "trap": Trap()}, path)
    with pytest.raises(FormatError, match="could run code"):
        load()
    assert not (tmp_path / "sprung").exists()


def test_an_object_beside_the_weights_is_never_made(load, path, tmp_path):
    class Trap:
        def __reduce__(self):
            return logging.FileHandler, (str(tmp_path / "sprung"),)

    torch.save({"state_dict": STATE, "trap": Trap()}, path)
    assert load()(torch.ones(4)) == 2
    assert not (tmp_path / "sprung").exists()


def test_a_file_in_the_old_format_may_hold_arrays_and_paths_too(load, path):
    content = {"params": STATE, "mean": np.ones(3), "best": np.float32(1), "folder": Path("runs")}
    torch.save(content, path, _use_new_zipfile_serialization=False)
    assert load()(torch.ones(4)) == 2


@pytest.mark.parametrize("save", [torch.save, save_file])
def test_a_missing_or_cut_off_file_is_refused(load, path, save):
    with pytest.raises(FileError, match="Cannot read"):
        load()
    save(STATE, path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(FormatError, match="cut off"):
        load()
