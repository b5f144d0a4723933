"""The C interface, the example program, and what they and `export` refuse."""

import csv
import shutil

import pytest
import torch
from torch import nn

import cocolab
from cocolab.explore.budget.device_timings import read_timings
from cocolab.tuning import records
from tests.emulation import needs
from tests.export.support import STRICT, answer, call, link, on_x86_linux, succeed
from tests.support import Lambda, assert_all_match

pytestmark = [on_x86_linux, needs("cc", "g++", "make")]
ODD_NAME = '=a,"b" */ ??/ \\n %s $steps net_x é\n'
X = torch.randn(1, 8, 24, 24, generator=torch.Generator().manual_seed(0))

TWO_NETWORKS = r"""
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>
#include <thread>
#include <vector>

#include "network.h"
#include "other.h"

#define CHECK(claim) if (!(claim)) std::fprintf(stderr, "Line %d", __LINE__), std::exit(1)

int main() {
    std::ifstream file("other.weights", std::ios::binary);
    std::string weights(std::istreambuf_iterator<char>(file), {});
    other_model *other;
    CHECK(other_create_from_memory(&other, weights.data(), 9, 1) == OTHER_NOT_WEIGHTS && !other);
    CHECK(other_create_from_memory(&other, weights.data(), 99, 1) == OTHER_DAMAGED_WEIGHTS);
    CHECK(other_create_from_memory(&other, weights.data(), weights.size(), -1));
    CHECK(!other_create_from_memory(&other, weights.data(), weights.size(), 0));
    weights.assign(weights.size(), 0);
    float pair[OTHER_IN_INPUT_SIZE] = {1, 2}, sum;
    CHECK(other_run(other, pair, nullptr) == OTHER_BAD_ARGUMENT);
    CHECK(!other_run(other, pair, &sum) && sum == 3 * 1 + 3 * 2);
    other_destroy(other);

    // More threads than cores, so that helpers come late; and two callers with their own inputs.
    network_model *alone, *team;
    CHECK(!network_create(&alone, "network.weights", 1));
    CHECK(!network_create(&team, "network.weights", 5));
    auto repeat = [&](float value) {
        std::vector<float> x(NETWORK_IN_INPUT_SIZE), a(NETWORK_OUT_RESULT_SIZE), b(a);
        for (int run = 0; run < 100; run++) {
            x.assign(x.size(), value * run);
            CHECK(!network_run(alone, x.data(), a.data()));
            CHECK(!network_run(team, x.data(), b.data()) && a == b);
        }
    };
    std::thread second(repeat, -1);
    repeat(1);
    second.join();

    for (int asleep = 0; asleep < 4; std::this_thread::sleep_for(std::chrono::milliseconds(10))) {
        asleep = 0;
        for (auto &task : std::filesystem::directory_iterator("/proc/self/task")) {
            std::string number, name, state;
            std::ifstream(task.path() / "stat") >> number >> name >> state;
            asleep += state == "S";
        }
    }
    network_destroy(team);
    network_destroy(alone);
    network_destroy(nullptr);
}
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    torch.manual_seed(0)
    model, folder = nn.Sequential(), tmp_path_factory.mktemp("export")
    model.add_module(ODD_NAME, nn.Conv2d(8, 32, 1))
    model.add_module("pool", nn.MaxPool2d(3))
    fast = cocolab.compile(model.eval(), X, threads=4)
    fast.export(folder)
    link(folder)
    return model, fast, folder


@pytest.fixture
def folder(built, tmp_path):
    return shutil.copytree(built[2], tmp_path / "copy")


@pytest.fixture
def tiny():
    layer = nn.Linear(2, 1, bias=False).eval()
    layer.weight.data.fill_(3)
    return cocolab.compile(layer, torch.ones(1, 2))


def refusal(folder, *options):
    done = call(folder, "./program", *options)
    assert done.returncode == 1
    return done.stderr


def test_two_networks_in_one_cpp_program_whose_helpers_sleep(folder, tiny):
    tiny.export(folder, name="other")
    (folder / "both.cpp").write_text(TWO_NETWORKS)
    succeed(folder, "cc", "-O2", *STRICT, "-c", "network.c", "other.c")
    objects = [path.name for path in folder.glob("*.o")]
    succeed(folder, "g++", "-std=c++17", *STRICT, "both.cpp", *objects, "-o", "both")
    succeed(folder, "./both")


def flipped(contents, place):
    return contents[:place] + bytes([contents[place] ^ 1]) + contents[place:][1:]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda weights: b"", "not weights"),
        (lambda weights: flipped(weights, 0), "not weights"),
        (lambda weights: flipped(weights, 8), "another export"),
        (lambda weights: flipped(weights, 12), "damaged"),
        (lambda weights: flipped(weights, 24), "damaged"),
        (lambda weights: flipped(weights, 32), "damaged"),
        (lambda weights: flipped(weights, -1), "damaged"),
        (lambda weights: weights[:-1], "cut short"),
        (lambda weights: weights + b"\0", "damaged"),
    ],
)
def test_changed_weights_are_refused(folder, change, cause):
    (folder / "changed").write_bytes(change((folder / "network.weights").read_bytes()))
    assert cause in refusal(folder, "--weights", "changed")


def test_the_files_of_two_exports_do_not_mix(built, folder, tiny):
    tiny.export(folder)
    assert "another export" in refusal(folder)
    for stale, cause in [("network_kernels.o", "network_walk_"), ("network.h", "another export")]:
        shutil.copy(built[2] / stale, folder)
        done = call(folder, "cc", "network_example.c", "network.c", "network_kernels.o")
        assert done.returncode and cause in done.stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--weights nowhere", "missing"),
        ("--input network.h", "should hold just the 18432 bytes of 'input'"),
        ("--input nowhere", "Cannot open nowhere"),
        ("--output a --output b", "1 output"),
        ("--threads 2000", "0 to 1024"),
        ("--runs two", "whole number"),
        ("--runs", "Nothing follows"),
        ("--fast 1", "Unknown option"),
    ],
)
def test_the_example_refuses(folder, options, cause):
    assert cause in refusal(folder, *options.split())


@pytest.mark.parametrize("wrong", [9.0, float("nan"), float("inf")])
def test_the_example_notices_a_wrong_answer(folder, wrong):
    with (folder / "network_expected_0.raw").open("r+b") as file:
        file.write(torch.tensor(wrong).numpy().tobytes())
    assert "differs from torch's" in refusal(folder)


@pytest.mark.filterwarnings("ignore:The recipe reaches only")
def test_timings_keep_odd_names_as_text_and_add_up_to_the_latency(built, folder):
    said = succeed(folder, "./program", "--timings", "t.csv", "--threads", "1", "--runs", "3")
    with (folder / "t.csv").open(encoding="utf-8", newline="") as file:
        names = [row["layer"] for row in csv.DictReader(file)]
    assert names == ["'" + ODD_NAME, "pool", "(inputs and outputs)"]
    (timings,) = read_timings(folder / "t.csv")
    assert (timings.threads, timings.layers[0].flops) == (1, cocolab.flops(built[0], X))
    latency = float(said.split("Latency: ")[1].split()[0])
    assert sum(layer.ms for layer in timings.layers) == pytest.approx(latency, abs=1e-3)
    samples = torch.cat([X, 2 * X, -X, X + 1])
    with pytest.raises(cocolab.Error, match="best possible on the device"):
        cocolab.fit(built[0], X, samples, latency_ms=1e-9, timings=folder / "t.csv")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target": "opencl"}, "'opencl' cannot be exported"),
        ({"target": "neom"}, "Did you mean 'neon'"),
        ({"system": "ios"}, "linux, android"),
        ({"system": "android", "target": "avx2"}, "takes target='neon'"),
        ({"name": "../net"}, "must be a letter"),
        ({"name": "numpy"}, "numpy.py needs another name"),
        ({"name": "class"}, "class.py needs another name"),
        ({"threads": 0}, "threads must be"),
    ],
)
def test_wrong_options_write_nothing(tiny, tmp_path, options, cause):
    with pytest.raises(cocolab.Error, match=cause):
        tiny.export(tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()


def test_what_needs_python_is_refused_by_name(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), Lambda(lambda _, x: x.cumprod(1))).eval()
    with pytest.raises(
        cocolab.Error, match=r"through torch: aten.cumprod\S* \(in '1'\): no kernel"
    ):
        cocolab.compile(model, torch.ones(1, 4)).export(tmp_path)
    with pytest.raises(cocolab.Error, match="vectorize=False"):
        cocolab.compile(model[0], torch.ones(1, 4), vectorize=False).export(tmp_path)
    with pytest.raises(cocolab.Error, match="'input' is float64"):
        cocolab.compile(nn.Identity().eval(), torch.ones(1).double()).export(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("file", ["network.c", "network.py", "cocolab.mk"])
def test_the_users_own_files_are_kept(tiny, tmp_path, file):
    (tmp_path / file).write_text("mine")
    for folder, cause in [(tmp_path, "not cocolab's"), (tmp_path / file, "not a folder")]:
        with pytest.raises(cocolab.Error, match=cause):
            tiny.export(folder)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_tuning_records_serve_only_the_networks_own_target(built, tmp_path, monkeypatch):
    looked_up, path_of = [], records.path_of
    monkeypatch.setattr(records, "path_of", lambda task: looked_up.append(task) or path_of(task))
    built[1].export(tmp_path, target="avx2")
    assert not looked_up
    built[1].export(tmp_path)
    assert looked_up


def test_the_command_takes_a_coco_file(built, cli, tmp_path):
    model, fast, _ = built
    fast.save(saved := tmp_path / "net.coco")
    code, said, _ = cli("export", saved, "--out", tmp_path)
    assert code == 0
    succeed(tmp_path, *said.splitlines()[-1].split())
    assert_all_match(answer(tmp_path, ["./network_example"], [X], model(X)), model(X))
    code, _, complaint = cli("export", saved, "--out", tmp_path, "--connectivity", 2)
    assert code == 1 and "pruned and shaped already" in complaint


def test_the_command_prunes_a_model(cli, tmp_path):
    source = tmp_path / "own.py"
    source.write_text("import torch\nmake = lambda: torch.nn.Conv2d(4, 8, 3, bias=False)")
    options = "--shape", "1,4,3,3", "--entries", 2, "--system", "android", "--name", "tiny"
    code, said, _ = cli("export", f"{source}:make", "--out", tmp_path, *options)
    assert code == 0 and "'magnitude'" in said and "Android on 64-bit ARM" in said
    assert f'"float32", {2 * 4 * 8 * 2},' in (tmp_path / "tiny.c").read_text()
