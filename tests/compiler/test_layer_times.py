"""`explain(timed=True)` gives each action's time to the layer that it works for."""

import itertools

import pytest
import torch
from torch import nn

import cocolab
from cocolab.compiler import layer_times
from cocolab.kernels.targets import target_named


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(4, 8, 3), nn.Conv2d(8, 8, 3)

    def forward(self, x):
        early = self.first(x)
        return self.second(early.cumprod(-1)), early


def compiled(batch=1, **flags):
    torch.manual_seed(0)
    return cocolab.compile(Forked().eval(), torch.randn(batch, 4, 12, 12), threads=1, **flags)


@pytest.fixture
def ticking(monkeypatch):
    """A clock by which every action takes a millisecond."""
    ticks = itertools.count()
    monkeypatch.setattr(
        layer_times.Retakes, "take", lambda _, measure: measure(lambda: next(ticks) / 1e3)
    )


def test_copies_count_with_the_layers_that_need_them(ticking):
    table = compiled().explain(timed=True)
    assert list(table.kernel == "torch") == [False, True, False]
    # A run of steps takes just as long as a stop. That leaves: the input's copy; the copy for
    # torch, and torch's own work; the copies of its answer and of the result.
    assert list(table.ms) == pytest.approx([1, 2, 2])


def test_a_batch_that_runs_in_parts_counts_each(ticking):
    torch.manual_seed(0)
    fast = cocolab.compile(nn.Conv2d(4, 8, 3).eval(), torch.randn(3, 4, 12, 12), threads=1)
    assert list(fast.explain(timed=True).ms) == pytest.approx([3 * 2])


def test_a_loaded_network_is_timed_and_otherwise_described_the_same(tmp_path):
    compiled().save(tmp_path / "net.coco")
    loaded = cocolab.load(tmp_path / "net.coco")
    table = loaded.explain(timed=True)
    assert (table.ms > 0).all() and table.drop(columns="ms").equals(loaded.explain())


def test_code_for_another_machine_is_refused():
    foreign = "avx2" if target_named("neon").runs_here else "neon"
    with pytest.raises(cocolab.Error, match="cannot time code for"):
        compiled(target=foreign).explain(timed=True)
