"""The sums behind the results. The notebooks run the results themselves."""

import numpy as np
import pytest
import scipy.sparse
import torch
from scipy import stats

import cocolab
from cocolab.papers import chains, classifiers, compression, formats, learned, reorder
from cocolab.papers.classifiers import Hits
from cocolab.papers.runs import Run
from cocolab.storage import Fkw


def three_filters():
    """Of 3, 1 and 2 kernels, in two patterns."""
    weight, taps = np.zeros((3, 4, 9), np.float32), {1: [1, 3, 4, 5], 2: [1, 3, 4, 7]}
    for (row, channel), pattern in np.ndenumerate([[1, 2, 0, 1], [0, 0, 2, 0], [1, 0, 0, 2]]):
        weight[row, channel, taps.get(pattern, [])] = 1
    return weight.reshape(3, 4, 3, 3)


def test_a_change_of_accuracy_has_the_margin_of_a_paired_test():
    rng = np.random.default_rng(0)
    dense = rng.random(4000) < 0.9
    pruned = dense ^ (rng.random(4000) < 0.05)
    one, other = (Hits("".join(map(str, right.astype(int)))) for right in (pruned, dense))
    low, high = stats.ttest_rel(100.0 * pruned, 100.0 * dense).confidence_interval()
    assert one.over(other) == pytest.approx(((low + high) / 2, (high - low) / 2), rel=0.01)
    assert one.over(one)[1] > 0


@pytest.mark.parametrize("top", [1, 3])
def test_marks_are_torchs(top):
    network, inputs = torch.nn.Linear(8, 6).eval(), torch.randn(32, 8)
    labels = torch.randint(6, (32,))
    outputs = network(inputs)
    better = (outputs > outputs[range(32), labels, None]).sum(dim=1)
    wanted = "".join(str(int(count < top)) for count in better)
    task = classifiers.Classifier(Run("", "quick", 0, {}), network, None, None, "", None, top=top)
    assert task.hits_on(network, (inputs, labels)) == wanted


def test_reorder_counts():
    form = Fkw.from_dense(three_filters())
    assert reorder.pattern_changes(form, by_channel=True) == 3
    assert reorder.pattern_changes(form, by_channel=False) == 2
    mixed = np.array([1, 3] * reorder.GROUP)
    assert reorder.waiting([mixed]) == pytest.approx(100 / 3)
    assert reorder.waiting([np.sort(mixed)]) == 0


def test_csr_is_counted_as_scipy_stores_it():
    matrix = scipy.sparse.csr_matrix(three_filters().reshape(3, -1))
    sizes = formats.index_bytes([three_filters()])
    assert sizes["wide"] == matrix.indices.nbytes + matrix.indptr.nbytes
    assert sizes["values"] == matrix.data.nbytes


def test_all_orders_of_the_textbooks_chain():
    costs = list(chains.every_cost([30, 35, 15, 5, 10, 20, 25]))
    assert (len(costs), min(costs)) == (42, 2 * 15_125)


@pytest.mark.parametrize(
    ("is_unseen", "verdicts"),
    [
        (True, ["not reproduced", "same trend", "same trend"]),
        (False, ["not measurable here"] * 3),
    ],
)
def test_only_code_that_is_new_to_the_policy_is_judged(monkeypatch, is_unseen, verdicts):
    gains = learned.Gains({"one": -1.0, "two": 7.0}, {"C++": 6.0}, 3.0, "ours", is_unseen)
    monkeypatch.setattr(learned, "_gains", lambda *given: gains)
    assert (
        list(cocolab.papers.reproduce("mlgo-size", scale="quick").table().verdict[:3]) == verdicts
    )


@pytest.mark.parametrize(
    "name", ["accuracy-by-patterns", "accuracy-by-scheme", "wootz", "mlgo-size"]
)
def test_the_full_scale_says_what_it_needs(name):
    found = cocolab.papers.reproduce(name, scale="full")
    table = found.table()
    assert table.ours.isna().all() and table.published.notna().all()
    assert table.reason.str.contains("needs").all()
    found.figure()


def test_a_rate_that_the_recipe_sets_is_not_reproduced(monkeypatch):
    rates = {"vgg": 8.0, "res": 1.56, "mob": 1.0}
    monkeypatch.setattr(compression, "_counts", lambda name: (rates[name[:3]], 44.3))
    table = cocolab.papers.reproduce("compression", scale="quick").table()
    rows = ["not measurable here", "same trend", "not measurable here"]
    assert list(table.verdict) == [*rows, *rows, "reproduced"]


def test_an_untrained_network_is_not_scored():
    with pytest.raises(cocolab.Error, match="untrained"):
        cocolab.papers.reproduce("pconv-patterns", model="mobilenet-v2-cifar")
