import pytest
import torch
from scipy.stats import binomtest
from torch import nn
from torch.utils.data import DataLoader

from cocolab.errors import CocolabWarning, InputError
from cocolab.measure.quality import Accuracy, closeness, evaluate
from cocolab.zoo import ModelCard, cards
from cocolab.zoo.data.samples import Samples

pytestmark = pytest.mark.filterwarnings("error::cocolab.errors.CocolabWarning")

LABELS = torch.arange(100) % 4
SCORES = torch.eye(4)[LABELS]
IDENTITY = nn.Identity().eval()


def test_accuracy_counts_samples_and_not_batches():
    labels = torch.cat([LABELS[:96], (LABELS[96:] + 1) % 4])
    assert evaluate(IDENTITY, (SCORES, labels)) == 0.96


def test_any_callable_will_do_and_cannot_alter_the_data():
    scores = SCORES.clone()
    loader = DataLoader([(scores, LABELS[:, None])], batch_size=None)
    assert evaluate(lambda x: x.mul_(2).numpy()[:, :, None, None], loader) == 1
    assert torch.equal(scores, SCORES)


def test_a_metric_sees_everything_once_without_gradients():
    seen = []

    def metric(outputs, targets):
        seen.append((outputs.shape, targets.shape, outputs.requires_grad))
        return torch.tensor(0.5)

    assert evaluate(nn.Linear(4, 4).eval(), (SCORES, SCORES), metric=metric) == 0.5
    assert seen == [((100, 4), (100, 4), False)]


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (nn.Dropout(), (SCORES, LABELS), "training mode"),
        (IDENTITY, SCORES, "no labels"),
        (IDENTITY, (SCORES, LABELS + 1), "label 4, but .* 0 to 3"),
        (IDENTITY, (SCORES, LABELS - 1), "label -1"),
        (IDENTITY, (SCORES, LABELS + 0.5), "whole number"),
        (IDENTITY, (SCORES, SCORES), "whole number"),
        (IDENTITY, (SCORES / 0, LABELS), "NaN"),
        (IDENTITY, (SCORES[:, :1], LABELS), "two or more classes"),
        (nn.Linear(3, 4).eval(), (SCORES, LABELS), r"inputs of shape \(32, 4\)"),
        (lambda x: (x, x), (SCORES, LABELS), "one tensor"),
        ("resnet18", (SCORES, LABELS), "load_model"),
    ],
)
def test_what_cannot_be_scored_is_refused(model, data, message):
    with pytest.raises(InputError, match=message):
        evaluate(model, data)


def test_sorted_class_names_must_be_as_many_as_the_outputs():
    data = Samples("pets", SCORES[:2].numpy(), torch.tensor, None, [0, 1])
    data.sorted_classes = ("cat", "dog")
    with pytest.raises(InputError, match=r"2 named classes .* has 4.*classes="):
        evaluate(IDENTITY, DataLoader(data))
    assert evaluate(lambda x: x[:, :2], data) == 1


def test_chance_warns_for_a_dense_network_but_not_a_pruned_one():
    model = nn.Linear(4, 4, bias=False).eval()
    nn.init.ones_(model.weight)
    with pytest.warns(CocolabWarning, match="near chance"):
        assert evaluate(model, (SCORES, LABELS)) == 0.25
    nn.init.zeros_(model.weight)
    assert evaluate(model, (SCORES, LABELS)) == 0.25


def test_scoring_an_untrained_network_says_so():
    model = cards.attach(nn.Identity().eval(), ModelCard("net", trained=False))
    with pytest.warns(CocolabWarning, match="untrained"):
        evaluate(model, (SCORES, LABELS))


@pytest.mark.parametrize(("correct", "samples"), [(861, 1000), (0, 10), (10, 10), (1, 1)])
def test_the_interval_is_wilsons(correct, samples):
    wanted = binomtest(correct, samples).proportion_ci(method="wilson")
    assert Accuracy(correct, samples, 10).interval == pytest.approx(tuple(wanted), abs=1e-6)


def test_closeness_needs_no_labels():
    scaled = closeness(lambda x: 1.5 * x, IDENTITY, SCORES)
    assert (scaled.agreement, scaled.distance) == (1, 0.5)
    assert closeness(lambda x: x[:, [1, 0, 2, 3]], IDENTITY, SCORES).agreement == 0.5
    assert closeness(IDENTITY, IDENTITY, torch.ones(2, 3, 4, 4)).agreement is None
