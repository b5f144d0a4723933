"""A metric's direction is read or stated, and whatever ranks networks follows it."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import cocolab
from cocolab.measure.metrics import direction_of, higher_is_better, lower_is_better
from tests.search.support import task


def squared_error(outputs, targets):
    return (outputs - targets).square().mean()


class LikeTorchmetrics(nn.Module):
    def __init__(self, higher):
        super().__init__()
        self.higher_is_better = higher


@pytest.mark.parametrize(
    ("metric", "direction"),
    [
        (functional.cross_entropy, -1),
        (functional.binary_cross_entropy_with_logits, -1),
        (functional.kl_div, -1),
        (partial(functional.huber_loss, delta=2.0), -1),
        (nn.MSELoss(), -1),
        (LikeTorchmetrics(higher=False), -1),
        (LikeTorchmetrics(higher=True), 1),
        (lower_is_better(squared_error), -1),
        (higher_is_better(functional.mse_loss), 1),
    ],
)
def test_the_direction_is_read_from_the_metric(metric, direction):
    assert direction_of(metric) == direction


@pytest.mark.parametrize(
    "metric", [squared_error, LikeTorchmetrics(higher=None), functional.cosine_similarity]
)
def test_a_metric_of_unknown_direction_is_refused_wherever_networks_are_ranked(metric):
    model, data, validation = task()
    calls = (
        partial(cocolab.search, model, data, validation),
        partial(cocolab.sweep, model, validation, {}),
        partial(cocolab.compare, {"dense": model}, validation),
        partial(cocolab.fit, model, data[0][:1], data, latency_ms=1),
    )
    for call in calls:
        with pytest.raises(cocolab.Error, match=r"cocolab\.lower_is_better"):
            call(metric=metric)


def test_evaluate_needs_no_direction():
    x, y = torch.zeros(4, 2), torch.full((4, 2), 3.0)
    for metric in (squared_error, lower_is_better(squared_error)):
        assert cocolab.evaluate(nn.Identity().eval(), (x, y), metric=metric) == 9


def test_the_front_of_a_sweep_by_a_loss_holds_the_least_loss():
    model, _, (x, labels) = task()
    grid = {"connectivity": [1, 6], "method": "magnitude", "threads": 1}
    rows = cocolab.sweep(model, (x, labels), grid, metric=functional.cross_entropy)
    gentle = cocolab.prune(model, cocolab.Recipe(connectivity=1), method="magnitude")
    least = functional.cross_entropy(gentle(x), labels).item()
    assert rows.accuracy[0] == pytest.approx(least, rel=1e-3)
    assert rows.accuracy[0] < rows.accuracy[1]
    rows["latency_ms"] = [1.0, 2.0]  # the worse row is the slower too, so it has no place
    (front,) = (line for line in rows.figure().axes[0].lines if "Pareto" in line.get_label())
    assert list(front.get_ydata()) == [rows.accuracy[0]]


def test_the_workbench_knows_a_loss_and_refuses_to_guess():
    model, _, validation = task()
    bench = cocolab.Workbench(model, validation, metric=functional.cross_entropy, background=False)
    assert (bench.error, bench.history.lower_is_better()) == (None, True)
    bench.close()
    bench = cocolab.Workbench(model, validation, metric=squared_error, background=False)
    assert "higher or lower" in str(bench.error)
    bench.close()
