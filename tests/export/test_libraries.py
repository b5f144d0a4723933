"""An export builds by make and by CMake, and its Python module needs only numpy."""

import importlib.util
import multiprocessing
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import cocolab
from tests.emulation import needs, needs_emulator
from tests.export.support import CROSS, on_x86_linux, succeed
from tests.support import assert_all_match, assert_matches

pytestmark = [on_x86_linux, needs("cc", "make")]
IDS, SCALE = np.array([[3, 0, 9]]), np.array(2, np.float32)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(10, 64), nn.Linear(64, 300)

    def forward(self, ids, scale):
        return {"tags": self.head(self.table(ids)), "scale": scale}


def summing(weight, **flags):
    layer = nn.Linear(2, 1, bias=False).eval()
    layer.weight.data.fill_(weight)
    return cocolab.compile(layer, torch.ones(1, 2), **flags)


def module_in(folder, name="network"):
    spec = importlib.util.spec_from_file_location(name, folder / f"{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def make(folder, *arguments):
    succeed(folder, "make", "CFLAGS=-O0 -std=c99 -Wall -Wextra -pedantic", *arguments)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    torch.manual_seed(0)
    model, folder = Tagger().eval(), tmp_path_factory.mktemp("with space")
    cocolab.compile(model, (IDS, SCALE), threads=3).export(folder, name="tagger")
    summing(3).export(folder)
    make(folder)
    return model, folder, module_in(folder, "tagger")


def test_make_builds_every_network_of_the_folder(built):
    model, folder, tagger = built
    for name in ("tagger", "network"):
        succeed(folder, f"./{name}_example", "--runs", "0")
    run = tagger.load()
    assert "(ids: int64[1, 3], scale: float32[]) -> tags: float32[1, 3, 300], scale" in repr(run)
    wanted = model(torch.tensor(IDS), torch.tensor(SCALE))
    tags, scale = outputs = run(scale=SCALE, ids=IDS)
    assert_all_match([torch.tensor(tags), torch.tensor(scale)], list(wanted.values()))
    assert outputs["tags"] is tags
    for same in (IDS.repeat(2, 1)[:, ::2], IDS.astype(">i8"), IDS.tolist()):
        assert np.array_equal(run(same, scale=SCALE)[0], tags)


def test_it_needs_only_numpy(built):
    program = (
        "import sys, numpy; before = set(sys.modules); import network;"
        "print(network.load()(numpy.float32([[1, 2]])));"
        "print({n.partition('.')[0] for n in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert succeed(built[1], sys.executable, "-c", program) == "[[9.]]\n{'network'}\n"


@pytest.mark.parametrize(
    ("args", "kwargs", "cause"),
    [
        ((IDS[0], SCALE), {}, r"'ids' must have the shape \[1, 3\], not \[3\]"),
        ((IDS, 2.0), {}, "'scale' must be float32, not float64"),
        ((IDS,), {}, "takes ids: int64.*given 1 by position"),
        ((IDS, SCALE, SCALE), {}, "given 3 by position"),
        ((IDS, SCALE), {"ids": IDS}, r"\['ids'\] by name"),
        ((IDS + 1, SCALE), {}, "not a row of its embedding"),
    ],
)
def test_wrong_inputs_are_refused(built, args, kwargs, cause):
    with pytest.raises(ValueError, match=cause):
        built[2].load()(*args, **kwargs)


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("threads", 2**32 + 1, "threads is not from 0"),
        ("weights", "absent", "absent. The weights file is missing"),
        ("weights", "network.weights", "another export"),
        ("library", "libnetwork.so", "not this network's library"),
        ("library", "tagger.h", "not this network's library"),
    ],
)
def test_wrong_options_are_refused(built, option, value, cause):
    _, folder, tagger = built
    with pytest.raises(tagger.Error, match=cause):
        tagger.load(**{option: value if option == "threads" else folder / value})


def test_threads_and_a_forked_child_share_a_network(built):
    model, _, tagger = built
    run, batches = tagger.load(threads=3), np.random.default_rng(0).integers(10, size=(200, 1, 3))
    with ThreadPoolExecutor(4) as pool:
        found = np.stack(list(pool.map(lambda ids: run(ids, SCALE)[0], batches)))
    assert_matches(torch.tensor(found), model(torch.tensor(batches), SCALE)["tags"])

    def in_child():
        os._exit(not np.array_equal(run(batches[0], SCALE)[0], found[0]))

    (child := multiprocessing.get_context("fork").Process(target=in_child, daemon=True)).start()
    child.join(60)
    assert child.exitcode == 0


def test_a_model_is_freed_when_it_is_closed_or_dropped(built, tmp_path):
    _, folder, tagger = built
    weights = shutil.copy(folder / "tagger.weights", tmp_path)

    def holders():
        return [file.path for file in psutil.Process().open_files()].count(weights)

    with tagger.load(weights=weights) as run:
        other = tagger.load(weights=weights)
        assert holders() == 2
    del other
    assert holders() == 0
    with pytest.raises(tagger.Error, match="closed"):
        run(IDS, SCALE)


def test_weights_that_are_written_over_while_in_use_give_no_answer(built, tmp_path):
    _, folder, tagger = built
    contents, weights = (folder / "tagger.weights").read_bytes(), tmp_path / "weights"
    weights.write_bytes(contents)
    os.utime(weights, (0, 0))
    run = tagger.load(weights=weights)
    before = run(IDS, SCALE)[0]
    for changed in (contents[:100], contents[:5000] + bytes(4000) + contents[9000:]):
        weights.write_bytes(changed)
        with pytest.raises(tagger.Error, match="written over while in use"):
            run(IDS, SCALE)
    weights.write_bytes(contents)
    assert np.array_equal(run(IDS, SCALE)[0], before)


def test_one_process_follows_a_network_that_is_exported_again(tmp_path):
    summing(3).export(tmp_path)
    network, x = module_in(tmp_path), np.float32([[1, 2]])
    with pytest.raises(network.Error, match=r"libnetwork\.so has not been built.*make"):
        network.load()
    make(tmp_path, "libnetwork.so")
    first = network.load()
    summing(5).export(tmp_path)
    with pytest.raises(network.Error, match="another export") as stale:
        network.load()
    succeed(tmp_path, "sh", "-c", str(stale.value).partition("Build it with: ")[2])
    assert (first(x), network.load()(x)) == (9, 15)


def test_the_users_own_makefile_and_cmake_file_stay(tmp_path):
    own = [tmp_path / name for name in ("Makefile", "CMakeLists.txt", "a_kernels.o", "b.weights")]
    for path in own:
        path.write_text("mine")
    assert not set(own) & set(summing(3).export(tmp_path))
    make(tmp_path, "-f", "cocolab.mk")
    make(tmp_path, "-f", "cocolab.mk", "clean")
    assert {path.read_text() for path in own} == {"mine"}
    assert not list(tmp_path.glob("*.so"))


@needs("cmake")
def test_cmake_builds_where_python_looks(built, tmp_path):
    unbuilt = shutil.ignore_patterns("*.so", "*_example")
    folder = shutil.copytree(built[1], tmp_path / "with space", ignore=unbuilt)
    succeed(folder, "cmake", "-B", "build")
    succeed(folder, "cmake", "--build", "build", "--target", "network", "tagger_example")
    succeed(folder, "build/tagger_example", "--runs", "0")
    assert module_in(folder).load()(np.float32([[1, 2]])) == 9


@needs_emulator
def test_a_cross_build_for_arm(tmp_path):
    summing(3, target="neon").export(tmp_path)
    make(tmp_path, f"CC={CROSS}", "LDFLAGS=-static")
    succeed(tmp_path, "qemu-aarch64", "./network_example", "--runs", "0")
    network = module_in(tmp_path)
    with pytest.raises(network.Error, match="for this machine"):
        network.load()
