import random
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import cocolab
from cocolab.errors import CocolabWarning, FileError
from cocolab.pruning.admm import checkpoints, method
from cocolab.support.progress import Progress, listening
from tests.pruning.students import RECIPE, assert_fits_recipe, assert_same, network, task

VERSION_1 = Path(__file__).parents[1] / "formats" / "training-version-1.safetensors"
HEAVY_SGD = partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01)


def admm(model=None, recipe=RECIPE, **settings):
    """Twelve steps, of which six are ADMM's, unless the settings say otherwise."""
    usual = {"data": task(), "epochs": 3, "batch_size": 16, "bfloat16": False}
    model = network() if model is None else model
    return cocolab.prune(model, recipe, method="admm", **usual | settings)


def noisy(inputs):
    return inputs.add_(0.1 * (torch.randn_like(inputs) + random.random() + np.random.rand()))


def stop_after(step):
    def report(seen):
        if seen.step == step:
            raise KeyboardInterrupt

    return report


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*task(), strict=True)


def test_it_learns_and_reports_each_step():
    reports, dense = [], network()
    pruned = admm(dense, epochs=20, admm_share=0.75, rho=(0.1, 3), report=reports.append)
    assert_fits_recipe(pruned)
    assert cocolab.evaluate(pruned, task(300)) > 0.9
    assert [(each.step, each.steps) for each in reports] == [(i + 1, 80) for i in range(80)]
    assert [each.phase for each in reports] == ["admm"] * 60 + ["retraining"] * 20
    assert reports[58].residual < reports[0].residual / 3
    assert reports[-1].loss < reports[0].loss / 2
    assert reports[-1].accuracy > 0.8
    assert not pruned.training
    assert all(each.is_contiguous() and each.grad is None for each in pruned.parameters())
    assert_same(dense, network())


def test_the_control_has_the_masks_of_magnitude():
    control = admm(admm_share=0, optimiser=HEAVY_SGD)
    by_magnitude = cocolab.prune(network(), RECIPE)
    torch.testing.assert_close(cocolab.masks(control), cocolab.masks(by_magnitude))
    assert not torch.equal(control[3].weight, by_magnitude[3].weight)


@pytest.mark.parametrize("share", [0.5, 1])
def test_earlier_zeros_stay_even_where_the_recipe_does_not_reach(share):
    model = network()
    model[0].weight.data[0] = model[7].weight.data[:, ::2] = 0
    pruned = admm(model, admm_share=share, optimiser=HEAVY_SGD)
    assert not pruned[0].weight[0].any()
    assert not pruned[7].weight[:, ::2].any()


def test_whole_filters_go():
    pruned = admm(recipe=cocolab.Recipe(), scheme="filter")
    assert sorted(pruned[3].weight.flatten(1).count_nonzero(1).tolist()) == [0] * 4 + [54] * 4


def test_a_scheme_of_the_users_is_the_projection():
    pruned = admm(scheme=lambda weight, scores: scores == scores.amax(1, keepdim=True))
    assert (pruned[3].weight.count_nonzero(1) == 1).all()


def test_unlabelled_data_distils():
    inputs, reports = task()[0], []
    dense = network()
    pruned = admm(dense, data=inputs, epochs=20, report=reports.append)
    error, untrained = (
        torch.dist(each(inputs), dense(inputs)) for each in (pruned, cocolab.prune(dense, RECIPE))
    )
    assert error < 0.75 * untrained
    assert reports[0].accuracy is None


def test_distilling_keeps_the_answers_nearer_to_the_dense_ones():
    inputs = task()[0]
    plain, distilled = (
        torch.dist(admm(epochs=10, distil=distil)(inputs), network()(inputs))
        for distil in (False, True)
    )
    assert distilled < 0.8 * plain


def test_the_users_loss_is_minimised_and_bfloat16_is_used_on_request():
    seen = set()

    def wrong_class(outputs, labels):
        seen.add(outputs.dtype)
        return nn.functional.cross_entropy(outputs, (labels + 1) % 3)

    pruned = admm(loss=wrong_class, epochs=10, bfloat16=True)
    inputs, labels = task()
    assert (pruned(inputs).argmax(1) == (labels + 1) % 3).float().mean() > 0.8
    assert seen == {torch.bfloat16}
    assert pruned[3].weight.dtype == torch.float32


def test_a_frozen_layer_stays_but_a_frozen_network_trains():
    model = network()
    model[7].requires_grad_(False)
    assert torch.equal(admm(model)[7].weight, model[7].weight)
    assert_same(admm(model.requires_grad_(False)), admm())


def test_a_half_precision_lstm_learns_real_targets():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(4, 8, batch_first=True), nn.Linear(8, 1)

        def forward(self, rows):
            return self.head(self.lstm(rows)[0][:, -1])

    rows, reports = torch.randn(16, 3, 4).half(), []
    data, recipe = (rows, rows[:, -1, 0]), cocolab.Recipe(pointwise=2)
    pruned = admm(Reader().half().eval(), recipe, data=data, epochs=40, report=reports.append)
    assert pruned.lstm.weight_hh_l0.dtype == torch.float16
    assert pruned.lstm.weight_hh_l0.count_nonzero() == 128
    assert reports[-1].loss < 0.7 * reports[0].loss


def test_a_network_that_views_its_pictures_and_a_last_batch_of_one():
    class Viewer(nn.Sequential):
        def forward(self, pictures):
            return self[2](self[1](self[0](pictures).view(len(pictures), -1)))

    model = Viewer(nn.Conv2d(2, 4, 3), nn.BatchNorm1d(16), nn.Linear(16, 3)).eval()
    pruned = admm(model, data=DataLoader(TensorDataset(*task(17)), 16))
    assert pruned[0].weight.count_nonzero() == 8 * 4


def test_the_seed_decides_and_the_callers_state_is_left_alone():
    def state():
        tiny = torch.tensor(1e-30) * 1e-10
        generators = random.getstate(), np.random.get_state()[1].tolist()
        return *generators, torch.get_rng_state().tolist(), bool(tiny)

    model = network()
    before = state()
    first, other = admm(model, augment=noisy), admm(model, augment=noisy, seed=1)
    assert state() == before
    assert not torch.equal(first[7].weight, other[7].weight)


@pytest.mark.parametrize(
    "settings",
    [
        {"augment": noisy, "distil": True},
        {"optimiser": partial(torch.optim.AdamW, lr=0.01, fused=True)},
        {"data": DataLoader(TensorDataset(*task()), 16, shuffle=True), "optimiser": HEAVY_SGD},
        {"data": Stream()},
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(settings, tmp_path):
    run = partial(admm, checkpoint=tmp_path / "run", **settings)
    for step in (3, 6, 9):
        with pytest.raises(KeyboardInterrupt):
            run(report=stop_after(step))
    reports = []
    resumed = run(report=reports.append)
    assert [each.step for each in reports] == [10, 11, 12]
    assert_same(resumed, admm(**settings))
    assert_same(resumed, run(report=pytest.fail))  # a finished run is only read


@pytest.mark.parametrize(("full_after", "seconds", "resumed_at"), [(11, 3600, 1), (4, 0, 5)])
def test_a_full_disk_loses_no_training(full_after, seconds, resumed_at, tmp_path, monkeypatch):
    def no_room(path, *parts):
        raise FileError(f"Cannot write {path}: No space left on device.")

    def fill(seen):
        if seen.step == full_after:
            disk.setattr(checkpoints, "write_whole", no_room)

    monkeypatch.setattr(method, "SECONDS_BETWEEN_SAVES", seconds)
    with monkeypatch.context() as disk, pytest.warns(CocolabWarning, match="No space left"):
        trained = admm(checkpoint=tmp_path / "run", report=fill)
    assert_same(trained, admm())
    reports = []
    assert_same(admm(checkpoint=tmp_path / "run", report=reports.append), trained)
    assert reports[0].step == resumed_at


def test_a_listener_cancels_and_the_run_is_saved(tmp_path):
    def cancel(progress):
        if progress == Progress("Training", 5, 12):
            raise InterruptedError

    with listening(cancel), pytest.raises(InterruptedError):
        admm(checkpoint=tmp_path / "run")
    reports = []
    admm(checkpoint=tmp_path / "run", report=reports.append)
    assert reports[0].step == 6


@pytest.mark.parametrize("where", ["forward", "optimiser"])
def test_ctrl_c_in_the_middle_of_a_step(where, tmp_path):
    reports, pressed = [], []

    def press(place):
        if place == where and len(reports) == 4 and not pressed:
            pressed.append(True)
            signal.raise_signal(signal.SIGINT)

    def loss(outputs, labels):
        press("forward")
        return nn.functional.cross_entropy(outputs, labels)

    def optimiser(parameters):
        made = HEAVY_SGD(parameters)
        made.register_step_post_hook(lambda *unused: press("optimiser"))
        return made

    run = partial(admm, loss=loss, optimiser=optimiser, report=reports.append)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    try:
        with pytest.raises(KeyboardInterrupt):
            run(checkpoint=tmp_path / "run")
    finally:
        signal.signal(signal.SIGINT, before)
    resumed = run(checkpoint=tmp_path / "run")
    assert reports[4].step == (5 if where == "forward" else 6)
    assert_same(resumed, run())


def test_a_killed_run_resumes_from_its_last_save(tmp_path, monkeypatch):
    monkeypatch.setattr(method, "SECONDS_BETWEEN_SAVES", 0)
    path, left, reports = tmp_path / "run", [], []
    whole = admm(checkpoint=path, report=lambda seen: left.append(path.read_bytes()))
    path.write_bytes(left[3])  # all that a kill after step 4 leaves
    assert_same(admm(checkpoint=path, report=reports.append), whole)
    assert reports[0].step == 5


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": network(seed=1)}, "weights"),
        ({"recipe": cocolab.Recipe(connectivity=2)}, "recipe"),
        ({"epochs": 2}, "epochs"),
        ({"admm_share": 0}, "admm_share"),
        ({"batch_size": 8}, "batch_size"),
        ({"seed": 1}, "seed"),
        ({"distil": True}, "distil"),
        ({"optimiser": partial(HEAVY_SGD, lr=0.01)}, "optimiser"),
        ({"optimiser": partial(HEAVY_SGD, momentum=0.5)}, "optimiser"),
        ({"loss": nn.MultiMarginLoss()}, "loss"),
        ({"augment": noisy}, "data or augment"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_kept(change, named, tmp_path):
    run = partial(admm, checkpoint=tmp_path / "run", optimiser=HEAVY_SGD, epochs=0.5)
    run()
    written = (tmp_path / "run").read_bytes()
    with pytest.raises(cocolab.Error, match=f"differs in its {named}"):
        run(**change)
    assert (tmp_path / "run").read_bytes() == written


def test_files_that_are_no_checkpoints(tmp_path):
    path = tmp_path / "run"
    path.write_bytes(VERSION_1.read_bytes()[:-9])
    with pytest.raises(cocolab.Error, match="damaged"):
        admm(checkpoint=path)
    save_file(network().state_dict(), path)
    with pytest.raises(cocolab.Error, match="no training checkpoint"):
        admm(checkpoint=path)
    save_file({}, path, {"format": "cocolab-training", "version": "2"})
    with pytest.raises(cocolab.Error, match="version 2"):
        admm(checkpoint=path)
    with pytest.raises(cocolab.Error, match="Cannot read"):
        admm(checkpoint=tmp_path)
    with pytest.raises(cocolab.Error, match="Cannot write"):
        admm(checkpoint=tmp_path / "missing" / "run", report=pytest.fail)


def run_of_version_1(**settings):
    """Nothing in it is random or rounded, so every machine takes it for the same run."""
    model = nn.Linear(4, 1, bias=False).eval()
    model.weight.data = torch.tensor([[1.0, -2, 3, -4]])
    data = DataLoader(TensorDataset(torch.eye(4), torch.ones(4)), 2)
    recipe = cocolab.Recipe(layers={"weight": {"pointwise": 2}})
    options = {"scheme": "unstructured", "optimiser": HEAVY_SGD, "rho": (0.1, 1), "admm_share": 0.5}
    return admm(model, recipe, data=data, batch_size=2, **options, **settings)


def test_a_checkpoint_of_version_1_still_resumes(tmp_path):
    path, reports = tmp_path / "run", []
    path.write_bytes(VERSION_1.read_bytes())
    resumed = run_of_version_1(checkpoint=path, report=reports.append)
    assert [each.step for each in reports] == [3, 4, 5, 6]
    torch.testing.assert_close(resumed.weight, run_of_version_1().weight)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epochs": 0}, "epochs must"),
        ({"epochs": float("inf")}, "epochs must"),
        ({"admm_share": 1.5}, "admm_share must"),
        ({"batch_size": 0}, "batch_size must"),
        ({"distil": 0.5}, "True or False"),
        ({"checkpoint": 3}, "a path"),
        ({"device": "cuda:99"}, "cannot be used here"),
        ({"device": "meta"}, "cannot be used here"),
        ({"optimiser": HEAVY_SGD(network().parameters())}, r"f\(parameters\)"),
        ({"optimiser": lambda _: HEAVY_SGD(network().parameters())}, "none of this network's"),
        ({"optimiser": torch.optim.LBFGS}, "LBFGS"),
        ({"optimiser": partial(HEAVY_SGD, lr=1e30)}, "[Ll]ower"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "one number"),
        ({"loss": lambda outputs, labels: outputs.detach().sum()}, "no gradient"),
        ({"augment": lambda inputs: None}, "augment must"),
        ({"data": (task()[0], task()[1] + 1)}, "label 3"),
        ({"data": (task()[0], torch.ones(64, 5))}, "Give loss="),
        ({"data": (task()[0] * torch.nan, task()[1])}, "loss is nan at step 1"),
        ({"data": DataLoader(TensorDataset(*task()), 8)}, "its own batches"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(cocolab.Error, match=message):
        admm(**settings)
