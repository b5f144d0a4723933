import re
import sys
from types import SimpleNamespace

import pytest
import torch

import cocolab
from cocolab.compiler.opencl import device as devices
from cocolab.compiler.opencl.kernels.convolution import Convolution
from cocolab.compiler.opencl.launch import Launch, Local
from cocolab.compiler.opencl.precision import Numbers
from cocolab.explore.profile import profile
from tests.opencl.support import actions_of, on_device, small

NETWORK = """
from torch import nn

def make():
    return nn.Sequential(nn.Conv2d(5, 7, 3, padding=1), nn.ReLU(), nn.Softmax(1))
"""


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"precision": "int8", "data": torch.ones(1)}, "no int8"),
        ({"eviction": "learned"}, "Drop eviction"),
    ],
)
def test_flags_of_the_cpu_are_refused(flags, message):
    with pytest.raises(cocolab.Error, match=message):
        on_device(*small()[1:], **flags)


def test_tools_of_the_cpu_refuse():
    _, graph, x = small()
    with pytest.raises(cocolab.Error, match="Use target='host'"):
        profile(on_device(graph, x), x, 1)


@pytest.mark.parametrize(
    ("choice", "wanted"),
    [("", "Adreno 640"), ("0", "Cortex"), ("2", "Mali"), ("mali", "Mali"), ("CPU", "Cortex")],
)
def test_a_gpu_comes_first_unless_another_is_named(device, monkeypatch, choice, wanted):
    kinds, platform = device.cl.device_type, SimpleNamespace(name="Phone")
    listed = [("Cortex", kinds.CPU), ("Adreno 640", kinds.GPU), ("Mali", kinds.GPU)]
    handles = [SimpleNamespace(name=n, type=kind, platform=platform) for n, kind in listed]
    monkeypatch.setattr(devices, "_handles", lambda cl: handles)
    monkeypatch.setattr(devices, "_opened", lambda cl, handle: handle.name)
    monkeypatch.setenv(devices.CHOICE, choice)
    assert devices.chosen_device() == wanted
    monkeypatch.setenv(devices.CHOICE, "Radeon")
    with pytest.raises(cocolab.Error, match=r"0: Cortex \(Phone\); 1: Adreno"):
        devices.chosen_device()


def test_without_pyopencl_the_error_names_the_extra(monkeypatch, tmp_path):
    _, graph, x = small()
    on_device(graph, x).save(tmp_path / "net.coco")
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    with pytest.raises(cocolab.Error, match=r"^target='opencl' needs .*cocolab\[opencl\]"):
        cocolab.load(tmp_path / "net.coco", target="opencl")


def test_without_a_driver_the_error_names_one(device, monkeypatch):
    def none():
        raise device.cl.LogicError("clGetPlatformIDs failed: PLATFORM_NOT_FOUND_KHR")

    monkeypatch.setattr(device.cl, "get_platforms", none)
    with pytest.raises(cocolab.Error, match="pocl-opencl-icd"):
        on_device(*small()[1:])


def test_a_failed_build_shows_the_drivers_words(monkeypatch):
    monkeypatch.setattr(Convolution, "body", lambda _: ["undeclared_name = 1;"])
    with pytest.raises(cocolab.Error, match=r"(?s)cannot build.*undeclared_name"):
        on_device(*small()[1:])


@pytest.mark.parametrize("limit", ["buffer_bytes", "memory_bytes"])
def test_too_little_memory(device, monkeypatch, limit):
    monkeypatch.setattr(device, limit, 2000)
    with pytest.raises(cocolab.Error, match="too little memory"):
        on_device(*small()[1:])


def test_the_drivers_own_lack_of_memory_is_cocolabs_error(device):
    with pytest.raises(cocolab.Error, match="too little memory"), device.reporting():
        device.cl.Buffer(device.context, device.cl.mem_flags.READ_WRITE, 2**60)


def test_a_device_with_small_work_groups(device, monkeypatch):
    model, graph, x = small()
    monkeypatch.setattr(device, "group_size", 6)
    fast = on_device(graph, x)
    schedule = fast.layers[0].schedule
    assert schedule.group_tiles * schedule.group_filters == 4
    torch.testing.assert_close(fast(x), model(x))


def test_instance_norm_keeps_to_a_small_work_group(device, monkeypatch):
    model, x = torch.nn.InstanceNorm2d(5).eval(), small()[2]
    monkeypatch.setattr(device, "group_size", 6)
    fast = on_device(model, x)
    assert [launch.group for launch in actions_of(fast, Launch)] == [(4, 1, 1)]
    torch.testing.assert_close(fast(x), model(x))


def test_the_drivers_own_local_memory_is_counted(device, monkeypatch):
    staged = {"staged": Local(device.local_bytes // 4)}
    launch = Launch("full", [], staged, Numbers(), (1,))
    for own, fits in (0, True), (4, False):
        answers = {"LOCAL_MEM_SIZE": own, "WORK_GROUP_SIZE": 64}
        monkeypatch.setattr(device, "_asked", lambda _, question, a=answers: a[question])
        assert device.takes(launch) == fits


@pytest.fixture
def network(tmp_path):
    (tmp_path / "net.py").write_text(NETWORK)
    return f"{tmp_path}/net.py:make", "--shape", "1,5,9,11", "--patterns", 2, "--rounds", 2


@pytest.mark.filterwarnings("ignore")
def test_bench_says_what_ran_where(cli, network, device, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    code, out, _ = cli("bench", *network, "--target", "opencl", "--rival", "torch", "--threads", 1)
    assert code == 0
    places = re.findall(r"(OpenCL \w+|CPU, 1 thread\(s\)) +float32", out)
    assert places == [f"OpenCL {device.kind}"] * 2 + ["CPU, 1 thread(s)"] * 2
    assert device.name in out
    assert ("No GPU was timed" in out) == (device.kind == "CPU")
    assert "1 of cocolab's 2 layers ran in torch" in out


@pytest.mark.filterwarnings("ignore")
def test_tune_takes_the_target_and_ablation_refuses_it(cli, network, device):
    code, out, _ = cli("tune", *network, "--target", "opencl", "--seconds", 0)
    assert (code, device.name in out) == (0, True)
    code, _, errors = cli("ablation", *network, "--target", "opencl")
    assert (code, "cocolab bench" in errors) == (1, True)


def test_a_sweep_takes_the_target_and_refuses_halves():
    model, _, x = small()
    data = torch.randn(4, *x.shape[1:])
    rows = cocolab.sweep(model, data, {"target": ["opencl"], "patterns": [2]})
    assert list(rows["target"]) == ["opencl"]
    with pytest.raises(cocolab.Error, match=r"cocolab\.evaluate"):
        cocolab.sweep(model, data, {"target": ["opencl"], "precision": ["float16"]})


def test_layers_are_timed_on_the_device():
    _, graph, x = small()
    table = on_device(graph, x).explain(timed=True)
    assert (table.ms[table.steps > 0] > 0).all() and table.steps.any()
