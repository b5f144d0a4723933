import json
import math
import pickle

import pytest
import torch
from torch.nn import functional

from cocolab import higher_is_better, lower_is_better
from cocolab.errors import InputError
from cocolab.explore.budget.judge import Budget, Judge
from cocolab.pruning.calibration.directions import (
    random_direction,
    random_direction_of_logits,
    weighed_by,
)
from cocolab.zoo import ModelCard

UNKNOWN, LANGUAGE_MODEL = ModelCard("network"), ModelCard("network", causal=True)
NAMED = ModelCard("network", class_names=tuple("abcdefghij"))


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def classified(samples):
    """Logits whose probabilities are exactly right: those of ten Gaussian clusters."""
    labels = torch.arange(samples) % 10
    return 3 * (3 * functional.one_hot(labels) + normal(samples, 10, seed=7)), labels


def judge_of(outputs, labels=None, *, card=UNKNOWN, **budget):
    """A judge whose samples are row numbers, so that a network is a table of outputs."""
    rows = torch.arange(len(outputs))
    return Judge([(rows, labels)], outputs.__getitem__, Budget.of(**budget), card, len(rows))


def loss_of(outputs, dense, labels=None, **options):
    return judge_of(dense, labels, **options).loss(outputs.__getitem__)


def counted(outputs, dense, labels):
    right = [float((x.argmax(1) == labels).double().mean()) for x in (dense, outputs)]
    return 100 * (right[0] - right[1])


def test_the_default_budget_is_one_point():
    assert str(Budget.of()) == "1 point of top-1"
    assert str(Budget.of(perplexity=5)) == "5 percent more perplexity"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"drop": 1, "distance": 0.1}, "one budget, not drop= and distance="),
        *(({"drop": bad}, "0 or more") for bad in (-1, math.nan, "1", True)),
        ({"drop": 100}, "any answer"),
        ({"distance": 5}, "distance=0.05"),
        ({"distance": 0.1, "metric": functional.mse_loss}, "is drop="),
        ({"metric": functional.mse_loss}, "own units"),
        ({"metric": len}, "higher or lower"),
    ],
)
def test_a_budget_that_means_nothing_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        Budget.of(**given)


@pytest.mark.parametrize("noise", [0.7, 1.5])
def test_a_few_unlabelled_samples_tell_the_drop_that_many_labels_count(noise):
    dense, labels = classified(100_000)
    outputs = dense + noise * normal(*dense.shape, seed=1)
    loss = loss_of(outputs[:1000], dense[:1000])
    assert loss.estimated and 0.9 < loss.value / counted(outputs, dense, labels) < 1.4
    assert 0.03 < loss.margin / loss.value < 0.12


def test_the_estimate_is_the_same_for_each_form_of_output_and_at_any_scale():
    dense = classified(250)[0]
    outputs = dense + normal(250, 10, seed=1)
    wanted = loss_of(outputs, dense).value
    for form in lambda x: x.softmax(1), lambda x: x.log_softmax(1), lambda x: x[..., None, None]:
        assert loss_of(form(outputs), form(dense)).value == pytest.approx(wanted, rel=0.01)
    assert loss_of(outputs / 3 + 5, dense).value == pytest.approx(wanted, rel=0.01)
    assert loss_of(dense / 3, dense).value == pytest.approx(0, abs=1e-4)
    for scale in 0.01, 100:  # a network that is never sure, and one that always is
        assert 0.6 * wanted < loss_of(scale * outputs, scale * dense).value < 3 * wanted


def test_a_network_that_answers_the_same_to_all_loses_nearly_all():
    dense = classified(100)[0]
    for constant in torch.zeros(100, 10), torch.full((100, 10), math.inf):
        assert loss_of(constant, dense).value > 60


def test_labels_decide_only_when_there_are_enough_and_they_are_the_networks():
    dense, labels = classified(4000)
    outputs = dense + 0.7 * normal(4000, 10, seed=1)
    labels = torch.where(torch.arange(4000) % 2 == 0, dense.argmax(1), labels)  # they favour it
    few, many = (loss_of(outputs[:n], dense[:n], labels[:n]) for n in (250, 4000))
    estimate, count = loss_of(outputs[:250], dense[:250]), counted(outputs, dense, labels)
    assert few.estimated and few.value == pytest.approx(estimate.value, rel=0.25)
    assert not many.estimated and count - many.value < many.value - estimate.value
    assert loss_of(outputs[:250], dense[:250], labels[:250].roll(1)) == estimate


@pytest.mark.parametrize(
    "outputs",
    [normal(8), normal(8, 1), normal(8, 5).sigmoid(), normal(8, 3, 4, 4)],
    ids=["a number", "one logit", "sigmoids", "a picture"],
)
def test_outputs_that_are_no_classes_need_a_distance(outputs):
    with pytest.raises(InputError, match="distance="):
        judge_of(outputs)
    changed = outputs + 0.1 * normal(*outputs.shape, seed=1)
    loss = loss_of(changed, outputs, distance=0.1)
    assert loss.value == pytest.approx(float((changed - outputs).norm() / outputs.norm()), rel=1e-5)


def test_labels_that_are_no_classes_are_refused():
    with pytest.raises(InputError, match="metric="):
        judge_of(normal(8, 3), normal(8, 3))


@pytest.mark.parametrize(
    ("card", "direction"), [(NAMED, random_direction_of_logits), (UNKNOWN, random_direction)]
)
def test_damage_is_in_the_units_of_the_backward_pass(card, direction):
    dense, change = classified(4000)[0], 0.2 * normal(4000, 10, seed=1)
    effects = (direction(dense, torch.Generator().manual_seed(0)) * change).sum(1)
    loss = loss_of(dense + change, dense, card=card, distance=0.1)
    assert loss.damage == pytest.approx(float(effects.square().mean()) / 2, rel=0.1)


@pytest.mark.parametrize("budget", [{"drop": 1}, {"distance": 0.1}])
def test_the_first_guess_and_the_power_foretell_a_loss(budget):
    dense = classified(250)[0]
    judge = judge_of(dense, card=NAMED, **budget)
    loss = judge.loss((dense + normal(250, 10, seed=1)).__getitem__)
    share = loss.damage / judge.damage_for(judge.budget.allowed)
    assert loss.value == pytest.approx(judge.budget.allowed * share**judge.power, rel=0.3)


def accuracy(outputs, labels):
    return (outputs.argmax(1) == labels).double().mean()


def test_a_point_is_a_hundredth_of_a_share_and_one_of_any_other_metric():
    dense, labels = classified(500)
    outputs = dense + 3 * normal(500, 10, seed=1)
    lost = 100 * ((dense.argmax(1) == labels).double() - (outputs.argmax(1) == labels).double())
    for metric in accuracy, lambda *pair: 100 * accuracy(*pair):
        loss = loss_of(outputs, dense, labels, metric=higher_is_better(metric))
        assert loss.value == pytest.approx(float(lost.mean())) and not loss.estimated
        assert loss.margin == pytest.approx(float(lost.std()) / 500**0.5, rel=0.4)
    rise = functional.cross_entropy(outputs, labels) - functional.cross_entropy(dense, labels)
    loss = loss_of(outputs, dense, labels, metric=functional.cross_entropy, drop=0.1)
    assert loss.value == pytest.approx(float(rise))


def test_a_count_on_few_samples_is_never_taken_for_exact():
    dense, labels = classified(40)
    judge = judge_of(dense, labels, metric=higher_is_better(accuracy))
    loss = judge.loss((1.1 * dense).__getitem__)
    assert (loss.value, loss.margin) == (0, 2.5) and not judge.holds(loss)
    assert "at least 200" in judge.doubt(loss)
    smooth = higher_is_better(lambda *pair: functional.cosine_similarity(*pair).mean())
    assert loss_of(dense + 0.1, dense, metric=smooth).margin < 0.01


def test_samples_of_several_sizes_are_refused():
    with pytest.raises(InputError, match="differ in shape"):
        Judge([(normal(1, 3), None), (normal(1, 4), None)], abs, Budget.of(), UNKNOWN, 1)


def test_without_labels_a_metrics_targets_are_the_dense_outputs():
    dense = normal(40, 3)
    assert loss_of(dense + 0.5, dense, metric=functional.mse_loss, drop=1).value == 0.25
    with pytest.raises(InputError, match="with the dense outputs as targets"):
        judge_of(dense, metric=higher_is_better(accuracy))
    psnr = higher_is_better(lambda *pair: -10 * functional.mse_loss(*pair).log10())
    with pytest.raises(InputError, match="gives inf for the dense network"):
        judge_of(dense, metric=psnr)


def test_importance_weighs_the_judges_damage_as_it_does_the_backward_pass():
    def importance(outputs):
        return 3.0 * (outputs > 1)

    dense, errors = normal(4000, 6), normal(4000, 6, seed=1) / 10
    metric = lower_is_better(functional.mse_loss, importance=importance)
    wanted = float((importance(dense) * errors).square().sum() / dense.square().sum() / 2)
    loss = loss_of(dense + errors, dense, metric=metric, drop=1)
    assert loss.damage == pytest.approx(wanted, rel=1e-3)
    with weighed_by(importance):
        effects = (random_direction(dense, torch.Generator().manual_seed(2)) * errors).sum(1)
    assert float(effects.square().mean() / 2) == pytest.approx(wanted, rel=0.1)


@pytest.mark.parametrize("factors", [torch.ones(5), torch.zeros(3), torch.tensor(math.nan), None])
def test_an_importance_that_weighs_nothing_is_refused(factors):
    metric = lower_is_better(functional.mse_loss, importance=lambda _: factors)
    with pytest.raises(InputError, match="importance must give"):
        judge_of(normal(40, 3), metric=metric, drop=1)


def test_a_drop_in_the_wrong_units_is_doubted():
    dense = normal(40, 3) / 10
    for drop, is_doubted in (1, True), (1e-4, False):
        judge = judge_of(dense, metric=functional.mse_loss, drop=drop)
        assert (
            "protects little" in (judge.doubt(judge.loss(dense.__getitem__)) or "")
        ) == is_doubted


def test_perplexity_is_a_language_models_budget():
    dense, tokens = 2 * normal(50, 50), (10 * normal(40, 30, seed=1)).long() % 50
    changed = dense + 0.3 * normal(50, 50, seed=2)
    with pytest.raises(InputError, match="perplexity=5"):
        Judge([(tokens, None)], dense.__getitem__, Budget.of(), LANGUAGE_MODEL, 3)
    with pytest.raises(InputError, match="next token"):
        judge_of(dense, perplexity=5)
    judge = Judge([(tokens, None)], dense.__getitem__, Budget.of(perplexity=5), LANGUAGE_MODEL, 3)
    loss = judge.loss(changed.__getitem__)
    after, before = (
        functional.cross_entropy(table[tokens[:, :-1]].mT, tokens[:, 1:]).exp()
        for table in (changed, dense)
    )
    assert loss.value == pytest.approx(100 * float(after / before - 1), rel=1e-3)
    softened = ((table[tokens] / 2).log_softmax(2) for table in (changed, dense))
    divergence = functional.kl_div(*softened, log_target=True, reduction="batchmean")
    assert loss.damage == pytest.approx(float(divergence), rel=0.1)


def test_networks_get_whole_batches_and_the_judge_keeps_none_of_them():
    dense, sizes = classified(10)[0], []

    def network(inputs):
        sizes.append(len(inputs))
        return inputs

    judge = Judge([(row[None], None) for row in dense], network, Budget.of(), UNKNOWN, 4)
    loss = pickle.loads(pickle.dumps(judge)).loss(network)
    assert sizes == [4] * 6 and json.loads(json.dumps(loss)) == [0, 0, 0, 1, 10, True]


def test_the_margin_counts_against_a_loss_and_too_little_data_is_told():
    dense = classified(250)[0]
    outputs = dense + normal(250, 10, seed=1)
    loss = loss_of(outputs, dense)
    assert not judge_of(dense, drop=1.01 * loss.value).holds(loss)
    judge = judge_of(dense, drop=1.2 * loss.value)
    assert judge.holds(loss) and judge.doubt(loss) is None
    assert "About 32 would do" in judge.doubt(loss._replace(samples=8))
    unsure = loss._replace(margin=judge.budget.allowed)  # three times too wide
    assert "About 2,500 would do" in judge.doubt(unsure)
