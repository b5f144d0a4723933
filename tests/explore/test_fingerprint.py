"""A stored result is reused only if everything that it depends on is the same."""

import importlib
import os
import re
import subprocess
import sys
import textwrap
from collections import deque
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn

import cocolab
from cocolab.explore.study.fingerprint import fingerprint, history_name
from cocolab.explore.study.study import Study
from cocolab.measure.metrics import higher_is_better, lower_is_better
from cocolab.support.digests import digest_of

HELPERS = """
    import functools, torch

    def inner(): return {0}
    def score(): return inner()

    @functools.cache
    def cached(): return {0}

    @torch.no_grad()
    def decorated(): return {0}

    class Base:
        @property
        def weight(self): return {0}

    class Scorer(Base):
        def __call__(self): return self.weight
"""


@pytest.fixture
def write_helpers(tmp_path, monkeypatch):
    """Writes the user's module, as if a new process were about to import it."""

    def write(text):
        (tmp_path / "own_helpers.py").write_text(textwrap.dedent(text))
        sys.modules.pop("own_helpers", None)
        importlib.invalidate_caches()

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield write
    sys.modules.pop("own_helpers", None)


@pytest.mark.parametrize(
    "source",
    [
        "import own_helpers\ndef metric(): return own_helpers.score()",
        "import own_helpers\ndef metric(name='score'): return getattr(own_helpers, name)()",
        "def metric():\n    from own_helpers import score\n    return score()",
        "from own_helpers import score\ndef metric(): return [score() for _ in 'ab']",
        "from own_helpers import cached as metric",
        "from own_helpers import decorated as metric",
        "from own_helpers import Scorer\nmetric = Scorer()",
        "from own_helpers import Scorer\ndef metric(): return Scorer()()",
    ],
)
def test_a_function_is_followed_into_the_users_modules_and_classes(write_helpers, source):
    def digest(constant):
        write_helpers(HELPERS.format(constant))
        exec(source, scope := {"__name__": "__main__"})
        return digest_of([scope["metric"]])

    assert digest(1) == digest(1) != digest(2)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: re.compile("a" * n),
        lambda n: deque([Fraction(n, 3)]),
        lambda n: [[[[[[[[[n]]]]]]]]],
        lambda n: np.array(["a", n], dtype=object),
        lambda n: np.zeros(6).reshape(n, -1),
        lambda n: (torch.float16, torch.bfloat16)[n - 1],
        lambda n: nn.CrossEntropyLoss(weight=torch.tensor([1.0, n])),
        lambda n: ([1, 2], [3]) if n == 1 else ([1], [2, 3]),
    ],
)
def test_objects_are_told_apart_by_their_contents(make):
    assert digest_of([make(1)]) == digest_of([make(1)]) != digest_of([make(2)])


def test_a_library_counts_by_its_version_but_an_upgrade_of_torch_hides_no_history(monkeypatch):
    def digests():
        return digest_of([lambda x: np.median(x)]), digest_of([lambda x: torch.median(x)])

    before = digests()
    for library in (np, torch):
        monkeypatch.setattr(library, "__version__", "99.0")
    assert [old == new for old, new in zip(before, digests(), strict=True)] == [False, True]


def test_another_process_finds_the_same_digest(write_helpers, tmp_path):
    write_helpers(HELPERS.format("len({'a', 'b', 'c'} & {str(n) for n in range(3)})"))
    script = (
        "import own_helpers; from cocolab.support.digests import digest_of; "
        "print(digest_of([own_helpers]))"
    )
    path = os.pathsep.join([str(tmp_path), *sys.path])
    environment = os.environ | {"PYTHONPATH": path, "PYTHONHASHSEED": "1"}
    there = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert there.strip() == digest_of([importlib.import_module("own_helpers")])


@pytest.fixture
def task():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3)).eval()
    return model, torch.randn(8, 4, 6, 6)


def test_a_stopped_sweep_sees_one_mended_calibration_sample(task, monkeypatch):
    grid, mended = {"connectivity": [2, 3], "threads": 1}, torch.randn(1000, 4, 6, 6)
    damaged = mended.clone()
    damaged[7] = 1e4
    real = Study.measure

    def stop_at_the_second(study, point):
        if point.recipe.connectivity == 3:
            raise KeyboardInterrupt
        return real(study, point)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Study, "measure", stop_at_the_second)
        cocolab.sweep(*task, grid, calibration=damaged)
    model, x = task
    pruned = cocolab.prune(model, cocolab.Recipe(connectivity=2), data=mended)
    distance = ((pruned(x) - model(x)).norm() / model(x).norm()).item()
    rows = cocolab.sweep(*task, grid, calibration=mended)
    assert rows.distance[0] == pytest.approx(distance, rel=1e-3)


def test_training_depends_on_samples_that_calibration_never_draws(task):
    data = torch.randn(2100, 4, 6, 6)
    mended = data.clone()
    mended[-1] = 0
    studies = [Study(*task, calibration=each) for each in (data, mended)]
    assert len({fingerprint(study) for study in studies}) == 1
    assert len({fingerprint(study, trains=True) for study in studies}) == 2


def test_stating_a_direction_hides_no_history(task):
    loss = nn.functional.l1_loss
    studies = [
        Study(*task, metric=m) for m in (loss, lower_is_better(loss), higher_is_better(loss))
    ]
    assert len(set(map(history_name, studies))) == 1
    assert len(set(map(fingerprint, studies))) == 3
