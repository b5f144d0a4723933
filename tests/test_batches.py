import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from cocolab.batches import batches, count
from cocolab.errors import InputError

INPUTS, LABELS = torch.arange(20.0).view(10, 2), torch.arange(10)
PAIRS = TensorDataset(INPUTS, LABELS)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(INPUTS, range(10), strict=True)


LABELLED = {
    "pair": (INPUTS, LABELS),
    "pair in a list": [INPUTS, LABELS],
    "float64 array and list": (INPUTS.double().numpy(), list(range(10))),
    "dataset": PAIRS,
    "list of pairs": list(zip(INPUTS, range(10), strict=True)),
    "loader": DataLoader(PAIRS, batch_size=7),
    "stream": Stream(),
}
BARE = {
    "tensor": INPUTS,
    "array with negative strides": INPUTS.flip(0).numpy()[::-1],
    "dataset of one-tuples": TensorDataset(INPUTS),
    "list": list(INPUTS),
    "loader": DataLoader(INPUTS, batch_size=3),
}


@pytest.mark.parametrize("form", LABELLED)
def test_labelled_forms_give_the_same_samples(form):
    inputs, labels = zip(*batches(LABELLED[form], 4), strict=True)
    assert max(map(len, inputs)) == 4
    torch.testing.assert_close(torch.cat(inputs), INPUTS)
    torch.testing.assert_close(torch.cat(labels), LABELS)


@pytest.mark.parametrize("form", BARE)
def test_bare_forms_have_no_labels(form):
    inputs, labels = zip(*batches(BARE[form], 4), strict=True)
    torch.testing.assert_close(torch.cat(inputs), INPUTS)
    assert set(labels) == {None}
    assert count(BARE[form]) == 10


def test_a_limit_spreads_over_data_that_can_be_indexed():
    assert next(batches(PAIRS, limit=5)).labels.tolist() == [0, 2, 4, 6, 8]
    assert len(next(batches(PAIRS, limit=50)).labels) == 10


@pytest.mark.parametrize("data", [Stream(), DataLoader(PAIRS, batch_size=3)])
def test_a_limit_takes_the_start_of_a_stream(data):
    assert torch.cat([b.labels for b in batches(data, 2, limit=5)]).tolist() == [0, 1, 2, 3, 4]


def test_count_is_what_will_be_given_or_none():
    assert count(DataLoader(PAIRS, batch_size=4, drop_last=True)) == 8
    assert count(DataLoader(PAIRS, sampler=[1, 2, 3])) == 3
    assert count([INPUTS[0], INPUTS[1]]) == 2
    assert count(Stream()) is None


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "empty"),
        (torch.empty(0, 3), "empty"),
        (None, "not NoneType"),
        ("cifar10", "load_dataset"),
        ({"x": INPUTS}, "not dict"),
        (torch.tensor(1.0), "single number"),
        ((INPUTS, LABELS[:3]), "one label for each"),
        ([torch.ones(2), torch.ones(3), torch.ones(2)], "differ in shape"),
        ([(INPUTS[0], "cat")], "A label must be"),
        ([(INPUTS[0], 1, 2)], "not 3 values"),
        ([(INPUTS[0], 1), INPUTS[1]], "all or none"),
        (np.array(["a", "b"]), "text"),
    ],
)
def test_malformed_data_is_refused(data, message):
    with pytest.raises(InputError, match=message):
        list(batches(data))
