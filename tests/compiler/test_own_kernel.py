import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
import torch
from torch import nn

import cocolab
from tests.support import Lambda, assert_matches, kernels_of, small_network, with_patterns

X = torch.randn(1, 3, 6, 8, generator=torch.Generator().manual_seed(0))


@numba.njit
def add_tap(plane, picture, weight, tap):
    for row in range(plane.shape[0]):
        for col in range(plane.shape[1]):
            plane[row, col] += weight * picture[row + tap // 3, col + tap % 3]


@numba.njit
def jitted(out, x, fkw):
    for stored in range(len(out)):
        runs = fkw.stride[stored]
        for p in range(len(fkw.patterns)):
            for k in range(fkw.offset[stored] + runs[p], fkw.offset[stored] + runs[p + 1]):
                for n in range(fkw.weight.shape[1]):
                    plane, tap = out[fkw.reorder[stored]], fkw.patterns[p, n]
                    add_tap(plane, x[fkw.index[k]], fkw.weight[k, n], tap)


def in_python(out, x, fkw):
    jitted(out, x, fkw)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return small_network()


@pytest.fixture(scope="module")
def fast(model):
    return cocolab.compile(model, X, kernel=jitted, storage="fkw", threads=2)


def test_it_matches_torch_for_other_shapes_and_on_several_threads(model, fast):
    assert fast.explain()["kernel"].tolist()[:2] == ["own", "own"]
    inputs = [X, torch.randn(19, 3, 6, 8), torch.randn(1, 3, 7, 5), -X]
    with ThreadPoolExecutor(3) as pool:
        for x, found in zip(inputs, pool.map(fast, inputs), strict=True):
            assert_matches(found, model(x))


def test_it_runs_between_other_kernels_with_a_residual_and_uneven_padding():
    def forward(m, x):
        x = m.strided(x)
        return m.narrowing((m.same(x) + x).relu())

    layers = {
        "strided": nn.Conv2d(3, 8, 3, 2, 1),
        "same": nn.Conv2d(8, 8, 3, padding=1, bias=False),
        "narrowing": nn.Conv2d(8, 4, 3, padding=(0, 2)),
    }
    model, x = with_patterns(Lambda(forward, **layers), count=2), torch.randn(1, 3, 9, 12)
    fast = cocolab.compile(model, x, kernel=jitted, storage="fkw")
    assert fast.explain()["kernel"].tolist() == ["fkw", "own", "own"]
    assert_matches(fast(x), model(x))


def test_a_bad_index_is_caught_in_a_numba_function_that_the_kernel_calls(model):
    helper = add_tap

    @numba.njit
    def too_far(out, x, fkw):
        helper(out[0], x[0], fkw.weight[0, 0], 3 * 10**12)

    with pytest.raises(cocolab.Error, match=r"failed in '0'.*IndexError"):
        cocolab.compile(model, X, kernel=too_far, storage="fkw")


def forgets_the_bias(out, x, fkw):
    out[:] = 0
    jitted(out, x, fkw)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kernel": forgets_the_bias}, r"wrong for '0'.*out\[0, 0, 0\]"),
        ({"kernel": lambda out, x, fkw: out.fill(np.nan)}, "is nan"),
        ({"kernel": lambda out, x, fkw: fkw.weight.fill(0)}, "read-only"),
        ({"kernel": lambda out: None}, "TypeError"),
        ({"kernel": "fkw"}, "must be a function"),
        ({"storage": "csr"}, "would run nothing"),
        ({"target": "opencl"}, "on the CPU"),
        ({"precision": "int8", "data": X}, "float32"),
        ({"tune": 1}, "Drop tune"),
    ],
)
def test_refusals(model, options, words):
    with pytest.raises(cocolab.Error, match=words):
        cocolab.compile(model, X, **{"kernel": in_python, "storage": "fkw"} | options)


def test_a_failure_in_one_call_is_raised_and_spoils_no_other(model):
    failures = []

    def fickle(out, x, fkw):
        if failures:
            raise failures.pop()
        jitted(out, x, fkw)

    fast = cocolab.compile(model, X, kernel=fickle, storage="fkw", threads=2)
    for failure, raised in ((IndexError, cocolab.Error), (KeyboardInterrupt, KeyboardInterrupt)):
        failures.append(failure())
        with pytest.raises(raised):
            fast(X)
        assert_matches(fast(X), model(X))


def test_a_copy_keeps_the_kernel_and_a_file_does_not(model, fast, tmp_path):
    plain = cocolab.compile(model, X, kernel=in_python, storage="fkw")
    for other in (copy.deepcopy(fast), pickle.loads(pickle.dumps(plain))):
        assert "own" in kernels_of(other)
        assert_matches(other(X), model(X))
    fast.save(tmp_path / "net.coco")
    loaded = cocolab.load(tmp_path / "net.coco")
    assert "own" not in kernels_of(loaded)
    assert_matches(loaded(X), model(X))


def test_export_and_sweeps_refuse(model, fast, tmp_path):
    with pytest.raises(cocolab.Error, match="without kernel="):
        fast.export(tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.raises(cocolab.Error, match="kernel"):
        cocolab.sweep(model, [(X[0], 0)], {"kernel": [jitted]})
