"""What a search keeps, by which score, and on which samples."""

import importlib
import sys

import pytest
import safetensors.torch
import torch
from torch.nn import functional
from torch.utils.data import Subset

import cocolab
from cocolab.cli.searching import _three_sets
from cocolab.measure.metrics import higher_is_better
from cocolab.zoo.data.samples import Samples
from tests.search.support import QUICK, searched, task

pytestmark = pytest.mark.usefixtures("forget")
RECIPES = [cocolab.Recipe(connectivity=n) for n in (1, 2)]


@pytest.mark.parametrize("choice", [0.25, RECIPES[1]], ids=["share", "recipe"])
def test_a_network_that_tuning_harms_is_kept_as_assembled(choice):
    def harmful(outputs, labels):
        return functional.cross_entropy(outputs, (labels + 1) % 5)

    options = {"configurations": [[choice] * 3], "blocks": "modules", "block_steps": 10}
    options |= {"loss": harmful, "steps": 10, "rate": 0.2}
    assembled = searched(**options).trials.first_accuracy[0]
    found = searched(**options, accuracy=assembled)
    assert found.best().accuracy == assembled > 0.5
    assert cocolab.evaluate(found.model(), task()[2]) == assembled


def test_training_ends_with_the_statistics_of_the_final_weights():
    inputs = task()[1][0]
    options = {"configurations": [[0.75] * 3], "blocks": None, "batch_size": len(inputs)}
    found = searched(**options, accuracy=0)
    assert found.best().accuracy > found.best().first_accuracy
    kept, fresh = found.model(), found.model()
    torch.optim.swa_utils.update_bn([inputs], fresh)
    torch.testing.assert_close(kept(inputs), fresh(inputs), atol=1e-3, rtol=1e-3)


def test_a_drop_in_a_loss_is_a_rise():
    model, _, (x, labels) = task()
    dense = functional.cross_entropy(model(x), labels).item()
    options = {"configurations": [[0.9] * 3, [0] * 3], "blocks": None, "steps": 0}
    found = searched(**options, metric=functional.cross_entropy, drop=[1000, 1])
    assert found.thresholds == pytest.approx([dense + 10, dense + 0.01], abs=1e-5)
    assert found.table()["drop"].tolist() == [1000, 1]
    assert found.best(found.thresholds[0]).configuration == (0.9,) * 3
    assert found.best().configuration == (0,) * 3
    assert functional.cross_entropy(found.model()(x), labels) <= dense + 0.01


def test_a_loss_is_screened_as_its_negative_would_be():
    negated = higher_is_better(lambda outputs, labels: -functional.cross_entropy(outputs, labels))
    by_loss, by_score = (
        searched(metric=metric, screen=True, drop=-100, block_steps=5, steps=1).trials
        for metric in (functional.cross_entropy, negated)
    )
    assert by_loss.accuracy.isna().any()
    assert by_loss.accuracy.equals(-by_score.accuracy)


def test_a_mended_function_in_a_module_that_the_metric_calls_gives_new_scores(
    tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    model, _, (x, labels) = task()
    dense = cocolab.evaluate(model, (x, labels))

    def scores(expression):
        (tmp_path / "own_scores.py").write_text(f"def mark(share): return {expression}")
        importlib.invalidate_caches()
        helpers = importlib.import_module("own_scores")
        del sys.modules["own_scores"]

        def metric(outputs, targets):
            return helpers.mark((outputs.argmax(1) == targets).double().mean().item())

        options = {"configurations": [[0.75] * 3], "blocks": None, "steps": 0}
        return searched(**options, metric=higher_is_better(metric)).trials.accuracy[0]

    # The dense network scores the same under both, so only the function itself shows the change.
    assert scores(f"share * (share >= {dense})") == 0
    assert 0 < scores("share") < dense


def test_a_file_that_the_metric_reads_shows_in_the_dense_score(tmp_path):
    path = tmp_path / "scale.txt"
    metric = higher_is_better(lambda o, y: float(path.read_text()) * (o.argmax(1) == y).sum())
    options = {"configurations": [[0.25] * 3], "blocks": None, "steps": 0, "metric": metric}
    scores = []
    for scale in "12":
        path.write_text(scale)
        scores.append(searched(**options).trials.accuracy[0])
    assert scores[1] == 2 * scores[0] > 0


def fashion(split):
    return cocolab.load_dataset("fashion-mnist-sample", split)


def test_validation_that_the_network_was_trained_on_is_refused():
    train = fashion("train")
    parts = Subset(train, range(64)), Subset(train, range(64, 128))
    with pytest.raises(cocolab.Error, match="fashion-vgg was trained on 64 of"):
        cocolab.search(cocolab.load_model("fashion-vgg"), *parts, **QUICK)


@pytest.mark.parametrize("network", ["fashion-vgg", None], ids=["trained on it", "not known"])
def test_the_command_chooses_by_unseen_samples_and_reports_on_others(network):
    model = cocolab.load_model(network) if network else task()[0]
    train, test = fashion("train"), fashion("test")
    tuning, choosing, reporting = _three_sets(model, train, test, 2000)
    assert (tuning, choosing.dataset, reporting.dataset) == (train, test, test)
    assert len(choosing) == len(test) // 2
    assert sorted([*choosing.indices, *reporting.indices]) == list(range(len(test)))


def test_the_command_chooses_by_the_end_of_the_train_split_if_that_was_held_out():
    train = Samples("fashion-mnist", range(60_000), float, None, split="train")
    model, test = cocolab.load_model("fashion-resnet"), fashion("test")
    tuning, choosing, reporting = _three_sets(model, train, test, 5000)
    assert (tuning.indices, choosing.indices) == (range(58_000), range(58_000, 60_000))
    assert reporting is test


@pytest.mark.parametrize("output", ["best.safetensors", "link.safetensors", "figure.png"])
def test_the_command_overwrites_no_input(cli, tmp_path, output):
    weights, path = tmp_path / "best.safetensors", tmp_path / output
    safetensors.torch.save_file(cocolab.load_model("fashion-resnet").state_dict(), weights)
    before = weights.read_bytes()
    if path != weights:
        path.hardlink_to(weights)
    code, _, err = cli(
        *("search", "fashion-resnet", "--data", "fashion-mnist-sample", "--weights", weights),
        *("--configurations", 1, "--steps", 1, "--blocks", "none", "--drop", 100),
        *("--figure" if path.suffix == ".png" else "--save", path),
    )
    assert (code, "is an input" in " ".join(err.split())) == (1, True)
    assert weights.read_bytes() == before
