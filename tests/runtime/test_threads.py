import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import cocolab
from cocolab.support.cores import quota_in_cores
from tests.support import assert_matches, in_new_process, small_network, with_patterns


def test_the_thread_count_changes_no_bit():
    layers = [nn.Conv2d(70, 70, 3, padding=1), nn.MaxPool2d(2), nn.Conv2d(70, 33, 3, 2, 1)]
    model = with_patterns(nn.Sequential(*layers, nn.Flatten(), nn.Linear(33 * 64, 99)))
    x = torch.randn(2, 70, 31, 30)
    one, *others = (cocolab.compile(model, x, threads=threads) for threads in (1, 2, 3, 7))
    assert_matches(one(x), model(x))
    for fast in others:
        assert fast.build.plan.steps[:, 2].max() > 1
        assert all(torch.equal(fast(x), one(x)) for _ in range(20))


def test_concurrent_calls_with_old_and_new_shapes():
    model = small_network()
    fast = cocolab.compile(model, torch.zeros(1, 3, 24, 24), threads=2)
    inputs = [torch.randn(1 + n % 3, 3, 24 + 2 * (n % 2), 24) for n in range(240)]
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(fast, inputs))
    for x, answer in zip(inputs, answers, strict=True):
        assert_matches(answer, model(x))


def test_concurrent_compiles_of_one_module():
    model, x = small_network(), torch.randn(1, 3, 9, 9)
    with ThreadPoolExecutor(3) as pool:
        for answer in pool.map(lambda _: cocolab.compile(model, x)(x), range(3)):
            assert_matches(answer, model(x))


def test_a_call_runs_no_python_for_each_layer():
    def python_calls(depth):
        model = nn.Sequential(*(nn.Conv2d(4, 4, 3, padding=1) for _ in range(depth)))
        x = torch.randn(1, 4, 8, 8)
        fast, events = cocolab.compile(model, x, threads=1), []
        fast(x)
        sys.setprofile(lambda *event: events.append(event[1]))
        fast(x)
        sys.setprofile(None)
        return len(events)

    assert python_calls(20) == python_calls(1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_helpers_of_its_own():
    program = """
        import os, threading, numpy as np, torch, cocolab
        torch.set_num_threads(1)
        x = np.random.default_rng(0).standard_normal((1, 8, 64, 64), np.float32)
        fast = cocolab.compile(torch.nn.Conv2d(8, 32, 3), x, threads=2)
        wanted = fast(x)
        if os.fork() == 0:
            same = (fast(x) == wanted).all()
            same &= np.allclose(fast(x[..., :9]), wanted[..., :7], atol=1e-5)
            os._exit(0 if same and threading.active_count() == 2 else 1)
        print(os.wait()[1])
    """
    assert in_new_process(program) == "0"


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, float("inf")),
        ({"cpu.max": "max 100000"}, float("inf")),
        ({"cpu.max": "150000 100000"}, 1.5),
        ({"user/cpu.max": "200000 100000", "user/job/cpu.max": "400000 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, float("inf")),
    ],
)
def test_a_containers_quota_is_found(files, cores, tmp_path):
    for name, text in {**files, "membership": "0::/user/job\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert quota_in_cores(tmp_path, tmp_path / "membership") == cores
