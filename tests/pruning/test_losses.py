import pytest
import torch
from torch.nn import functional

from cocolab.errors import InputError
from cocolab.pruning.admm.losses import batch_accuracy, total_loss


def loss(outputs, labels, dense=None):
    return float(total_loss(outputs, labels, dense, None))


@pytest.mark.parametrize(
    "arrange",
    [
        lambda scores: scores,
        lambda scores: scores.transpose(1, 2),
        lambda scores: scores.transpose(1, 2)[..., None],
        lambda scores: scores.softmax(2),
    ],
    ids=["classes last", "classes second", "an axis of 1", "probabilities"],
)
def test_every_form_of_scores_gives_the_same_numbers(arrange):
    scores, dense = torch.randn(2, 4, 3, 5, generator=torch.Generator().manual_seed(0))
    labels = scores.argmax(2)
    labels[0] = scores[0].argmin(1)
    entropy = float(functional.cross_entropy(scores.flatten(0, 1), labels.flatten()))
    ours, theirs = (scores / 2).log_softmax(2), (dense / 2).softmax(2)
    divergence = 4 * float(functional.kl_div(ours, theirs, reduction="sum")) / 12
    assert batch_accuracy(arrange(scores), labels) == 0.75
    assert loss(arrange(scores), labels) == pytest.approx(entropy, 1e-5)
    both = loss(arrange(scores), labels, arrange(dense))
    assert both == pytest.approx((entropy + divergence) / 2, 1e-5)


def test_the_axis_is_not_guessed_when_a_sequence_is_as_long_as_there_are_classes():
    scores, labels = torch.eye(3).expand(2, 3, 3), torch.zeros(2, 3, dtype=torch.long)
    assert batch_accuracy(scores, labels) is None
    with pytest.raises(InputError, match="two axes"):
        loss(scores, labels)


def test_a_batch_of_padding_teaches_nothing():
    scores, labels = torch.ones(2, 3), torch.full((2,), -100)
    assert loss(scores, labels) == 0
    assert batch_accuracy(scores, labels) is None


def test_a_class_that_is_masked_out_changes_no_loss_and_no_gradient():
    scores, dense = torch.tensor([[1.0, 2, -torch.inf]]), torch.tensor([[3.0, 1, -torch.inf]])
    scores.requires_grad_()
    found = [total_loss(scores[:, :n], torch.tensor([1]), dense[:, :n], None) for n in (2, 3)]
    torch.testing.assert_close(*found)
    torch.testing.assert_close(*(torch.autograd.grad(each, scores) for each in found))
