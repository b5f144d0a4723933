"""What `prune` promises with any method, and what magnitude does."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import prune as torch_prune

from cocolab.errors import CocolabWarning, InputError
from cocolab.pruning import Recipe, prune, sparsity

pytestmark = pytest.mark.filterwarnings("ignore:The recipe reaches only")


class Backwards(nn.Module):
    """Its layers are defined in the opposite order to that in which they run."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 4)
        self.mix = nn.Conv2d(8, 8, 1)
        self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1))
        self.stem = nn.Conv2d(1, 8, 3)

    def forward(self, x):
        return self.head(self.mix(self.depthwise(self.body(self.stem(x)))).mean((2, 3)))


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Backwards().eval()


@pytest.fixture(params=["magnitude", "calibrate"])
def method(request):
    data = torch.randn(16, 1, 8, 8, generator=torch.Generator().manual_seed(1))
    return {"method": request.param, "data": data}


def kept(model):
    weights = ((key, value) for key, value in model.named_parameters() if value.ndim > 1)
    return {key.removesuffix(".weight"): int(value.count_nonzero()) for key, value in weights}


def linear(*weights):
    layer = nn.Linear(len(weights), 1, bias=False)
    layer.weight.data = torch.tensor([weights], dtype=torch.float32)
    return layer.eval()


def test_each_field_reaches_its_layers_and_the_original_is_untouched(model, method):
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    pruned = prune(model, Recipe(patterns=3, connectivity=3.6, pointwise=2), **method)

    expected = {"stem": 8 * 4, "body.0": 18 * 4, "body.1": 18 * 4, "mix": 32}
    assert kept(pruned) == kept(model) | expected
    kernels = torch.cat([c.weight.reshape(-1, 9) != 0 for c in (pruned.stem, *pruned.body)])
    assert len(kernels[kernels.any(dim=1)].unique(dim=0)) == 3
    assert set((pruned.mix.weight != 0).reshape(2, 4, 8).sum(dim=1).flatten().tolist()) == {0, 4}
    assert list(pruned.state_dict()) == list(before)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("fault", ["none", "no guess fits", "Python on values"])
def test_first_layer_and_head_follow_the_data(model, fault):
    example = torch.ones(1, 1, 11, 13)

    class Wrapped(nn.Sequential):
        def forward(self, x):
            if fault != "none":
                x = x.reshape(1, 1, 11, 13)
            return self[0](-x if fault == "Python on values" and x.sum() < 0 else x)

    wrapped, recipe = Wrapped(model).eval(), Recipe(patterns=None, connectivity=2, pointwise=2)
    if fault == "Python on values":
        with pytest.warns(CocolabWarning, match="Pass example="):
            prune(wrapped, recipe)
    pruned = prune(wrapped, recipe, example=example if fault == "Python on values" else None)
    assert kept(pruned[0]) == kept(model) | {"body.0": 288, "body.1": 288, "mix": 32}


def test_magnitude_keeps_values_and_is_idempotent(model):
    recipe = Recipe(connectivity=2, pointwise=2)
    once = prune(model, recipe)
    for new, old in zip(once.parameters(), model.parameters(), strict=True):
        assert torch.equal(new[new != 0], old[new != 0])
    torch.testing.assert_close(prune(once, recipe).state_dict(), once.state_dict(), rtol=0, atol=0)


def test_the_last_match_in_layers_wins(model, method):
    layers = {"body.*": {"connectivity": 4}, "body.1": None, "stem": {"entries": 2}}
    pruned = prune(model, Recipe(layers=layers), **method)
    assert kept(pruned) == kept(model) | {"body.0": 16 * 4, "stem": 8 * 2}
    torch.testing.assert_close(pruned.body[1].state_dict(), model.body[1].state_dict())


def test_a_head_is_pruned_only_by_its_own_name(model):
    assert kept(prune(model, Recipe(layers={"*": {"pointwise": 2}})))["head"] == 32
    assert kept(prune(model, Recipe(layers={"head": {"pointwise": 2}})))["head"] == 16


def test_the_users_masks_are_the_only_ones_used(model, method):
    diagonal = torch.eye(3)
    pruned = prune(model, Recipe(patterns=[diagonal]), **method)
    assert ((pruned.body[0].weight != 0) == diagonal).all()


def test_the_users_scheme_and_scores_choose_the_mask(model, method):
    def two_in_four(weight, scores):
        groups = scores.reshape(-1, 4)
        return (groups >= groups.sort().values[:, 2:3]).reshape(weight.shape)

    def ascending(network, data):
        network.stem.weight.data.zero_()  # which must harm nothing
        return {"body.0": torch.arange(576).reshape(8, 8, 3, 3)}

    pruned = prune(model, Recipe(), scheme=two_in_four, scores=ascending, **method)
    assert ((pruned.body[0].weight.reshape(-1, 4) != 0) == torch.tensor([0, 0, 1, 1])).all()
    assert ((pruned.stem.weight.reshape(-1, 4) != 0).sum(dim=1) == 2).all()


@pytest.mark.parametrize(("scheme", "together"), [("unstructured", 1), ("block", 4), ("column", 8)])
def test_named_schemes_keep_the_recipes_share(model, scheme, together):
    mask = prune(model, Recipe(connectivity=2), scheme=scheme).body[0].weight != 0
    assert mask.sum() == 576 / 4.5
    assert set(mask.reshape(-1, together, 72).sum(dim=1).flatten().tolist()) == {0, together}


def test_pointwise_reaches_recurrent_layers_and_attention():
    class Sequence(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(8, 8, batch_first=True)
            self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

        def forward(self, x):
            x = self.lstm(x)[0]
            return self.attention(x, x, x)[0]

    torch.manual_seed(0)
    model, x = Sequence().eval(), torch.randn(8, 5, 8)
    calibrated = prune(model, Recipe(pointwise=4), data=x)
    for pruned in (prune(model, Recipe(pointwise=4)), calibrated):
        assert kept(pruned) == {name: count // 4 for name, count in kept(model).items()}
        model_again = Sequence().eval()
        model_again.load_state_dict(pruned.state_dict())
        torch.testing.assert_close(pruned(x), model_again(x))


def test_tied_weights_stay_tied_and_answer_to_either_name(model):
    model.body[1].weight = model.body[0].weight
    pruned = prune(model, Recipe(layers={"body.1": {"connectivity": 2}}))
    assert pruned.body[0].weight is pruned.body[1].weight
    assert kept(pruned)["body.0"] == 32 * 4


def test_a_pruned_model_can_be_copied():
    ours, theirs = linear(1, -4, 2, 3), linear(1, -4, 2, 3)
    torch_prune.l1_unstructured(theirs, "weight", 2)
    halve = Recipe(block=1, layers={"weight": {"pointwise": 2}})
    for pruned in (prune(ours, halve), prune(theirs, Recipe()), prune(theirs, halve)):
        assert copy.deepcopy(pruned)(torch.ones(4)).item() == -1
        assert list(pruned.state_dict()) == ["weight"]
    assert sparsity(theirs) == 0.5


def test_sparsity_is_over_all_weights_together():
    assert sparsity(nn.ModuleList([linear(9, 8), linear(0, 0, 0, 0, 5, 6)])) == 0.5


def test_one_output_channel_is_not_depthwise():
    model = nn.Sequential(nn.Conv2d(3, 1, 1, bias=False), nn.Conv2d(1, 1, 1, bias=False)).eval()
    model[0].weight.data = torch.tensor([4.0, 1, 6]).reshape(1, 3, 1, 1)
    pruned = prune(model, Recipe(pointwise=1.5))
    assert pruned[0](torch.tensor([1.0, 2, 3]).reshape(1, 3, 1, 1)).item() == 22


def test_a_recipe_that_misses_most_of_the_work_names_the_field():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 64, 1), nn.Conv2d(64, 2, 1)).eval()
    with pytest.warns(CocolabWarning, match=r"only 25%.*60%.*pointwise=") as caught:
        prune(model, Recipe())
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error", category=CocolabWarning):
        prune(model, Recipe(pointwise=2))


@pytest.mark.parametrize(
    ("recipe", "options", "complaint"),
    [
        (Recipe(layers={"stam": None}), {}, "Did you mean 'stem'"),
        (Recipe(connectivity=200), {}, "'body.0' would keep none"),
        (Recipe(pointwise=200), {}, "'mix' would keep none"),
        ({"patterns": 8}, {}, "must be a cocolab.Recipe"),
        (Recipe(), {"method": "admm"}, "needs data"),
        (Recipe(), {"method": "magnitud"}, "Did you mean 'magnitude'"),
        (Recipe(), {"method": "calibrate"}, "needs data="),
        (Recipe(), {"samples": 3}, "Unknown setting 'samples'"),
        (Recipe(), {"data": torch.ones(2, 1, 8, 8), "sample": 3}, "Did you mean 'samples'"),
        (Recipe(), {"data": torch.ones(2, 1, 8, 8), "samples": 0}, "samples must be"),
        (Recipe(), {"data": torch.ones(2, 3, 8, 8)}, "cannot run on inputs shaped"),
        (Recipe(), {"data": torch.ones(0, 1, 8, 8)}, "empty"),
        (Recipe(), {"data": torch.full((2, 1, 8, 8), torch.nan)}, "data holds NaN"),
        (Recipe(), {"scheme": "blocks"}, "Did you mean 'block'"),
        (Recipe(), {"scheme": lambda weight, scores: scores}, "only True and False"),
        (Recipe(), {"scheme": lambda weight, scores: scores[0] > 0}, "must be a tensor shaped"),
        (Recipe(), {"scores": {"stam": torch.ones(1)}}, "Did you mean 'stem'"),
        (Recipe(), {"scores": {"stem": torch.ones(1)}}, "one for each weight"),
        (Recipe(), {"scores": {"stem": torch.full((8, 1, 3, 3), torch.nan)}}, "NaN"),
        (Recipe(), {"scores": lambda model, data: None}, "must be a dict"),
    ],
)
def test_mistakes_get_clear_errors(model, recipe, options, complaint):
    with pytest.raises(InputError, match=complaint):
        prune(model, recipe, **options)


def test_training_mode_and_broken_weights_are_refused(model):
    with pytest.raises(InputError, match="training mode"):
        prune(model.train(), Recipe())
    model.mix.weight.data[1, 2] = torch.nan
    with pytest.raises(InputError, match="'mix' has NaN"):
        prune(model.eval(), Recipe())


@pytest.mark.parametrize("usual", ["pattern", "winograd", lambda weight, scores: weight > 0])
def test_a_layer_may_name_its_own_scheme(usual):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Conv2d(8, 8, 3, padding=1) for _ in range(4))).eval()
    own = {"1": {"scheme": "channel"}, "2": {"scheme": "winograd"}}
    recipe = Recipe(patterns=None, connectivity=4, layers=own)
    pruned = prune(model, recipe, scheme=usual, example=torch.randn(1, 8, 6, 6))
    assert pruned[1].weight.any(dim=(0, 2, 3)).sum() == 2
    assert pruned[1].weight.count_nonzero() == 8 * 2 * 9
    assert pruned[2].weight.count_nonzero() == 8 * 8 * 9  # a quarter of 9, for each of 4 outputs
    assert [hasattr(layer, "square") for layer in pruned[1:]] == [False, True, usual == "winograd"]


@pytest.mark.parametrize("is_table", [True, False])
def test_the_layer_before_a_table_of_bins_is_the_head(is_table):
    body, boxes, last = nn.Conv2d(3, 16, 1), nn.Conv2d(16, 64, 1), nn.Conv2d(16, 1, 1, bias=False)
    if is_table:
        last.weight.data = torch.arange(16.0).view(1, 16, 1, 1)
    bins = [nn.Flatten(2), nn.Unflatten(1, (16, 4)), nn.Softmax(1)]
    model = nn.Sequential(body, nn.Conv2d(16, 16, 1), boxes, *bins, last).eval()
    pruned = prune(model.requires_grad_(False), Recipe(pointwise=2))
    assert not pruned[1].weight.all() and torch.equal(pruned[-1].weight, last.weight)
    assert torch.equal(pruned[2].weight, boxes.weight) == is_table
