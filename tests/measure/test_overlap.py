"""Nothing is scored on what it was fitted to."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

import cocolab
from cocolab.batches import POOL, batches, pooled
from cocolab.measure.overlap import require_apart
from tests.search.support import task

SAMPLES = torch.randn(600, 3, generator=torch.Generator().manual_seed(0))
TEST, TRAIN = SAMPLES[:200], SAMPLES[200:]


class Augmented(Dataset):
    def __len__(self):
        return len(TEST)

    def __getitem__(self, index):
        return TEST[index] + torch.randn(3)


@pytest.mark.parametrize(
    "fitted",
    [
        TEST.flip(0),
        TEST.double().numpy(),
        TEST[77:78],
        TEST[100:110],
        torch.cat([TRAIN, TEST[150:170]]),
        DataLoader(TensorDataset(TEST, torch.zeros(200)), 7, shuffle=True),
    ],
    ids=["reversed", "in numpy", "one", "a few", "a tenth among others", "a loader"],
)
def test_shared_samples_are_noticed_in_any_form(fitted):
    with pytest.raises(cocolab.Error, match="of the 200 samples of the scored data are also"):
        require_apart(TEST, fitted)


def test_one_dataset_is_noticed_through_its_random_transform():
    data = Augmented()
    with pytest.raises(cocolab.Error, match="flatter"):
        require_apart(data, DataLoader(data, 8, shuffle=True))


def test_the_few_duplicates_of_a_real_dataset_are_borne_and_no_more():
    blanks = torch.zeros(50, 3)
    scored = torch.cat([TEST[:199], blanks])
    require_apart(scored, torch.cat([TRAIN, blanks, TEST[:3]]))
    with pytest.raises(cocolab.Error, match="5 of the 200"):
        require_apart(scored, torch.cat([TRAIN, blanks, TEST[:4]]))


@pytest.mark.parametrize("limit", [96, 333, POOL])
def test_calibration_draws_from_one_pool_however_many_it_takes(limit):
    numbers = torch.arange(5000)
    (pool,) = batches(numbers, POOL, limit=POOL)
    (drawn,) = batches(pooled(numbers, limit), POOL, limit=limit)
    assert len(drawn.inputs.unique()) == limit
    assert torch.isin(drawn.inputs, pool.inputs).all()


def test_no_entry_point_scores_on_what_it_fits_to():
    model, (x, labels), test = task()
    mixed = torch.cat([x, test[0][50:]]), torch.cat([labels, test[1][50:]])
    recipe = cocolab.Recipe()
    for fitted in (test, mixed):
        with pytest.raises(cocolab.Error, match="flatter"):
            cocolab.sweep(model, test, {"connectivity": [2]}, calibration=fitted)
        with pytest.raises(cocolab.Error, match="flatter"):
            cocolab.sweep(model, test, {"method": "admm"}, calibration=fitted)
        with pytest.raises(cocolab.Error, match="flatter"):
            cocolab.compare({"dense": model}, test, recipe=recipe, calibration=fitted)
        with pytest.raises(cocolab.Error, match="validation data are also in the training data"):
            cocolab.search(model, fitted, test)
    bench = cocolab.Workbench(model, test, calibration=mixed, background=False)
    assert "flatter" in str(bench.error)
    bench.close()


def test_the_command_refuses_calibration_that_holds_the_scored_samples(cli, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (24, 28, 28), dtype=np.uint8)
    for name, count in {"test": 8, "all": 24}.items():
        np.savez(tmp_path / f"{name}.npz", inputs=pixels[:count], labels=np.arange(count) % 10)
    sets = "--data", tmp_path / "test.npz", "--calibration", tmp_path / "all.npz"
    code, _, err = cli("run", "fashion-vgg", *sets)
    assert code == 1
    assert "8 of the 8 samples" in " ".join(err.split())


def test_inputs_of_few_values_are_shared_by_any_two_draws():
    bits = (SAMPLES > 0).float()
    require_apart(bits[:200], bits[200:])
    for scored, fitted in ((bits, bits.flip(0)), (TEST, TEST.repeat(5, 1))):
        with pytest.raises(cocolab.Error, match="flatter"):
            require_apart(scored, fitted)
