"""Data that was made for training calibrates just as its bare pictures do."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import cocolab
from cocolab.batches import batches
from cocolab.calibration_data import as_samples
from cocolab.errors import InputError
from tests.support import Lambda, with_statistics

X = torch.randn(10, 3, 8, 8, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(10) % 3
RECIPE = cocolab.Recipe(connectivity=2)

DICTS = [{"file": f"{n}.png", "label": n % 3, "scan": x, "mask": x[0]} for n, x in enumerate(X)]
TRIPLES = [(x, n % 3, n) for n, x in enumerate(X)]
BOXES = [(x, {"boxes": torch.ones(n, 4), "name": "car"}) for n, x in enumerate(X)]


def as_columns(samples):
    return tuple(zip(*samples, strict=True))


def with_one_table(samples):
    return torch.stack([x for x, _ in samples]), torch.cat([t["boxes"] for _, t in samples])


class Stream(IterableDataset):
    def __iter__(self):
        return iter(X.split(4))


FORMS = {
    "loader of dicts": lambda: DataLoader(DICTS, batch_size=4),
    "loader of triples": lambda: DataLoader(TRIPLES, batch_size=4),
    "loader of boxes": lambda: DataLoader(BOXES, batch_size=4, collate_fn=as_columns),
    "list of batches": lambda: list(DataLoader(list(zip(X, LABELS, strict=True)), batch_size=4)),
    "loader of one table": lambda: DataLoader(BOXES, batch_size=4, collate_fn=with_one_table),
    "dicts": lambda: DICTS,
    "triples": lambda: TRIPLES,
    "boxes": lambda: BOXES,
    "boxes as tensors": lambda: [(x, target["boxes"]) for x, target in BOXES],
    "names for labels": lambda: [(x, "cat") for x in X],
    "a usual name": lambda: [{"img": x, "sharp": -x} for x in X.numpy()],
    "two batches": lambda: X.split(6),
    "list of dict batches": lambda: list(DataLoader(DICTS, batch_size=4)),
    "iterator of batches": lambda: iter(DataLoader(TRIPLES, batch_size=4)),
    "stream of batches": Stream,
    "one batch of triples": lambda: next(iter(DataLoader(TRIPLES, batch_size=10))),
    "one batch of dicts": lambda: next(iter(DataLoader(DICTS, batch_size=10))),
}
END_TO_END = list(FORMS)[:4]


def network():
    torch.manual_seed(0)
    convolutions = [nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 16, 3, padding=1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3)]
    return with_statistics(nn.Sequential(*convolutions, nn.BatchNorm2d(16), nn.ReLU(), *head))


def inputs_of(data):
    return [batch.inputs for batch in batches(data, 1, named=True)]


@pytest.mark.parametrize("form", FORMS)
def test_the_pictures_are_found(form):
    assert torch.equal(torch.cat(inputs_of(as_samples(FORMS[form](), network()))), X)


@pytest.fixture(scope="module")
def on_bare_pictures():
    pruned = cocolab.prune(network(), RECIPE, data=X)
    return pruned(X), cocolab.compile(pruned, X[:1], precision="int8", data=X)(X[:1])


@pytest.mark.parametrize("form", END_TO_END)
def test_pruning_and_int8_come_out_the_same(form, on_bare_pictures):
    pruned = cocolab.prune(network(), RECIPE, data=FORMS[form]())
    fast = cocolab.compile(pruned, X[:1], precision="int8", data=FORMS[form]())
    torch.testing.assert_close((pruned(X), fast(X[:1])), on_bare_pictures)


def test_labels_are_kept_only_where_they_are_surely_labels():
    assert torch.equal(
        next(batches(as_samples(FORMS["list of batches"](), network()))).labels, LABELS
    )
    assert next(batches(as_samples(TRIPLES, network()))).labels is None
    with pytest.raises(InputError, match="not 3 values"):
        cocolab.evaluate(network(), TRIPLES)


def test_a_dict_gives_the_keywords_that_the_network_names():
    class Masked(nn.Module):
        def forward(self, ids, mask=None):
            return ids.flatten(1)

    ids = torch.arange(12).view(4, 3)
    batch = {"text": list("abcd"), "row": torch.arange(4), "mask": ids > 2, "ids": ids}
    found = inputs_of(as_samples([batch, batch], Masked()))
    assert len(found) == 8
    torch.testing.assert_close(found[5], {"ids": ids[1:2], "mask": ids[1:2] > 2})


def test_a_dict_with_two_likely_inputs_is_refused():
    with pytest.raises(InputError, match="'blurred' and 'sharp'"):
        cocolab.prune(network(), RECIPE, data=[{"blurred": x, "sharp": x} for x in X])


def of_several_sizes(count):
    generator = torch.Generator().manual_seed(1)
    sizes = [(2, 2), (12, 16), (16, 12), (12, 12), (20, 14)]
    return [torch.rand(3, *sizes[n % len(sizes)], generator=generator) for n in range(count)]


def error_of(fast, model, x):
    return (fast(x) - model(x)).norm() / model(x).norm()


def test_pictures_of_several_sizes_calibrate_as_well_as_those_of_one():
    model, x = network()[:5], torch.rand(40, 3, 12, 12)
    several = error_of(
        cocolab.prune(model, RECIPE, data=DataLoader(of_several_sizes(30))), model, x
    )
    assert several < 1.1 * error_of(cocolab.prune(model, RECIPE, data=x[:30]), model, x)
    assert several < 0.7 * error_of(cocolab.prune(model, RECIPE), model, x)


def test_pictures_of_several_sizes_calibrate_int8():
    model, x = network(), torch.rand(1, 3, 12, 12)
    fast = cocolab.compile(model, x, precision="int8", data=of_several_sizes(10))
    assert "int8" in set(fast.explain()["precision"])
    assert error_of(fast, model, x) < 0.02


def test_two_pictures_of_two_sizes_are_no_pair():
    pictures = of_several_sizes(3)[1:]
    found = inputs_of(as_samples(pictures, network()))
    torch.testing.assert_close(found, [x[None] for x in pictures])


@pytest.mark.parametrize("odd", [torch.ones(3, 9, 8), torch.ones(1, 8, 8), torch.ones(8, 8)])
def test_a_size_that_the_network_cannot_take_is_refused(odd):
    model = Lambda(lambda m, x: m.body(x).view(-1, 16 * 64), body=network()[:3])
    with pytest.raises(InputError, match=r"differ in shape, \(3, 8, 8\) and"):
        cocolab.prune(model, RECIPE, data=[*X, odd])


def test_accelerate_reads_such_data_and_asks_for_one_size():
    loader = DataLoader([(x, {}, 0) for x in of_several_sizes(20)])
    with pytest.raises(InputError, match="Give them one size"):
        cocolab.accelerate(network(), X[:1], loader, precision="float32")
