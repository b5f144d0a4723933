import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import cocolab
from cocolab import Recipe
from cocolab.errors import CocolabWarning, InputError
from cocolab.pruning.data_free.method import DataFree, synthetic_inputs

EXAMPLE, QUICK = torch.zeros(1, 2, 8, 8), {"samples": 8, "steps": 3}


def pictures(count):
    """Smooth, and far from the level and contrast of the noise."""
    return 3 + 5 * functional.interpolate(torch.randn(count, 2, 3, 3), 8, mode="bilinear")


@pytest.fixture
def model():
    """Its BatchNorms have seen such pictures."""
    stages = [
        (nn.Conv2d(channels, 8, 3), nn.BatchNorm2d(8, momentum=None), nn.ReLU(inplace=True))
        for channels in (2, 8)
    ]
    model = nn.Sequential(*stages[0], *stages[1])
    model(pictures(256))
    return model.eval()


def data_free(model, example=EXAMPLE, **settings):
    return cocolab.prune(model, Recipe(), method="data-free", example=example, **settings)


def test_fitted_inputs_mend_more_than_random_ones_or_none(model):
    real = pictures(64)
    networks = [data_free(model, samples=16, inputs=kind) for kind in ("fitted", "random")]
    networks.append(cocolab.prune(model, Recipe(), example=EXAMPLE))
    fitted, random, magnitude = ((each(real) - model(real)).norm() for each in networks)
    assert fitted < 0.7 * min(random, magnitude)
    assert len({cocolab.sparsity(each) for each in networks}) == 1


def test_the_result_depends_on_the_seed_and_not_on_the_examples_values(model):
    weight = data_free(model, **QUICK)[3].weight
    assert torch.equal(
        weight, data_free(model, torch.full((3, 2, 8, 8), torch.nan), **QUICK)[3].weight
    )
    assert not torch.equal(weight, data_free(model, seed=1, **QUICK)[3].weight)
    made = synthetic_inputs(model, EXAMPLE, DataFree(**QUICK))
    assert torch.equal(weight, data_free(model, inputs=made)[3].weight)


def test_making_inputs_keeps_the_type_and_changes_nothing(model):
    before, generator = copy.deepcopy(model.double().state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        made = synthetic_inputs(model, EXAMPLE.double(), DataFree(**QUICK))
    assert (made.shape, made.dtype) == ((8, 2, 8, 8), torch.float64)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(each.requires_grad and each.grad is None for each in model.parameters())
    assert torch.equal(generator, torch.get_rng_state())


class OneAtATime(nn.Sequential):
    def forward(self, x):
        return super().forward(x.view(1, 2, 8, 8))


def test_a_network_that_takes_one_sample_gets_the_same_inputs(model):
    made = [synthetic_inputs(n, EXAMPLE, DataFree(**QUICK)) for n in (model, OneAtATime(*model))]
    assert torch.dist(*made) < 0.02 * made[0].norm()  # descent magnifies rounding


def test_without_batch_norm_the_inputs_are_random_bytes():
    with pytest.warns(CocolabWarning, match="no BatchNorm"):
        made = synthetic_inputs(nn.Conv2d(2, 4, 3), EXAMPLE)
    assert len(made.unique()) == 256
    assert (made.mean(), made.std()) == pytest.approx((0, 1), abs=0.05)


@pytest.mark.parametrize(
    ("example", "settings", "message"),
    [
        (EXAMPLE, {"inputs": "fited"}, "Did you mean 'fitted'"),
        (EXAMPLE, {"inputs": torch.zeros(4, 2, 9, 9)}, "must stack samples"),
        (EXAMPLE, {"steps": 0}, "steps must be"),
        (EXAMPLE.long(), {}, "floating-point"),
        ((EXAMPLE, EXAMPLE), {}, "takes one tensor"),
    ],
)
def test_bad_input_is_refused(model, example, settings, message):
    with pytest.raises(InputError, match=message):
        synthetic_inputs(model, example, DataFree(**settings))
