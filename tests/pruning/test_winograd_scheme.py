"""`scheme="winograd"`: which layers it converts, what they keep, and each method under it."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import cocolab
from cocolab import Recipe, WinogradConv2d
from cocolab.graph.winograd import winograd2d
from cocolab.pruning.calibration import places
from cocolab.pruning.calibration.influence import GradientSums
from cocolab.pruning.calibration.on_graph.activations import ForwardPass
from cocolab.pruning.calibration.samples import single_precision_graph
from tests.pruning import students

pytestmark = pytest.mark.filterwarnings("ignore:The recipe reaches only")
PICTURE = torch.zeros(1, 3, 24, 24)


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 12, 3, stride=2), nn.ReLU()),
        *(nn.Conv2d(12, 12, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(12, 8, 1), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 5)),
    ).eval()


def pictures(count, seed=0):
    """Smooth ones, as real pictures are."""
    noise = torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    return functional.interpolate(noise, 24, mode="bicubic")


def pruned(recipe, model=None, **options):
    options = options or {"example": PICTURE}
    return cocolab.prune(model or network(), recipe, scheme="winograd", **options)


def multiplications(layer):
    """For each output and pair of channels."""
    kept = layer.weight.count_nonzero() / layer.weight.shape[:2].numel()
    return pytest.approx(float(kept) / getattr(layer, "square", 1) ** 2, abs=0.01)


def test_layers_keep_the_recipes_multiplications_and_squares_go_by_the_picture():
    model = network()
    found = pruned(Recipe(connectivity=3.6, pointwise=2), model)
    assert [getattr(found[n], "square", None) for n in (0, 2, 5, 7, 9)] == [None, 4, None, 2, None]
    # The first layer is spared connectivity, and has too few channels to convert.
    assert [multiplications(found[n]) for n in (0, 2, 5, 7, 9)] == [4, *[4 / 3.6] * 3, 0.5]
    assert not any(isinstance(layer, WinogradConv2d) for layer in model)
    assert cocolab.masks(found)["7.weight"].shape == (12, 12, 4, 4)


@pytest.mark.parametrize(("side", "square"), [(4, None), (5, 2), (14, 2), (15, 4)])
def test_the_square_is_the_largest_that_the_picture_fills(side, square):
    conv = nn.Conv2d(8, 8, 3, padding=1).eval()
    found = pruned(Recipe(entries=2), conv, example=torch.zeros(1, 8, side, 20))
    assert (getattr(found, "square", None), multiplications(found)) == (square, 2)


@pytest.mark.parametrize("allocation", ["uniform", "global"])
def test_a_layer_that_would_keep_all_of_its_places_stays_as_it_is(allocation):
    model = network()
    found = pruned(Recipe(layers={"[05]": None}, allocation=allocation), model)
    torch.testing.assert_close(found.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_rules_for_single_layers_choose_squares_blocks_and_dense_layers():
    rules = {"0": None, "2": {"square": 2}, "7": {"square": "4x4", "block": (4, 1)}}
    found = pruned(Recipe(connectivity=4, layers=rules))
    assert (type(found[0]), found[2].square, found[7].square) == (nn.Conv2d, 2, 4)
    in_a_run = [
        set(found[n].weight.unflatten(0, (-1, 4)).count_nonzero(1).unique().tolist())
        for n in (2, 7)
    ]
    assert in_a_run[0] > {0, 4} == in_a_run[1]


def test_the_size_of_pictures_is_never_guessed():
    with pytest.raises(cocolab.Error, match="Give data= or example="):
        pruned(Recipe(connectivity=4), method="magnitude")
    assert pruned(Recipe(connectivity=4, square="4x4"), method="magnitude")[7].square == 4
    with pytest.raises(cocolab.Error, match="square must be 'auto', '2x2' or '4x4', not 3"):
        Recipe(square=3)
    assert Recipe.from_json(Recipe(square=2).to_json()) == Recipe(square="2x2")


class Borrowing(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.tied, self.twin, self.twice = (nn.Conv2d(3, 3, 3) for _ in range(4))
        self.twin.weight = self.tied.weight

    def forward(self, x):
        x = self.twin(self.tied(self.read(x)))
        return self.twice(self.twice(functional.conv2d(x, self.read.weight)))


def test_a_layer_whose_weight_others_read_keeps_its_taps():
    found = pruned(Recipe(connectivity=2, square=2), Borrowing().eval())
    assert [type(layer) for layer in found.children()] == [*[nn.Conv2d] * 3, WinogradConv2d]
    assert multiplications(found.tied) == 2
    assert found(PICTURE).shape == (1, 3, 12, 12)


class Inspecting(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.seen, self.other = nn.Conv2d(3, 3, 3, padding=1, bias=False), nn.Conv2d(3, 3, 3)
        self.factor = factor

    def forward(self, x):
        return self.other(self.seen(x) * self.factor(self.seen))


@pytest.mark.parametrize(
    ("factor", "kind"),
    [
        (lambda conv: conv.weight.square().sum().rsqrt(), nn.Conv2d),
        (lambda conv: conv.weight[0].numel() ** -0.5, nn.Conv2d),
        (lambda conv: len(conv.padding), nn.Conv2d),
        (lambda conv: {nn.Conv2d: 2}[type(conv)], nn.Conv2d),
        (lambda conv: conv.weight.new_ones(()) * conv.out_channels, WinogradConv2d),
        (lambda conv: torch.rand(()), WinogradConv2d),
    ],
)
def test_a_layer_keeps_its_taps_if_the_network_would_notice_the_change(factor, kind):
    found = pruned(Recipe(connectivity=2, entries=3, square=2), Inspecting(factor).eval())
    assert (type(found.seen), type(found.other)) == (kind, WinogradConv2d)
    assert ("seen.winograd_square" in found.state_dict()) == (kind is WinogradConv2d)
    assert found(PICTURE).shape == (1, 3, 22, 22)


def test_magnitude_weighs_each_place_by_its_effect_on_the_output():
    torch.manual_seed(0)
    conv, inputs = nn.Conv2d(8, 8, 3, bias=False).eval(), torch.randn(4, 8, 26, 26)
    found = pruned(Recipe(entries=2), conv, example=inputs)
    plain = WinogradConv2d.from_conv(conv, 4).requires_grad_(False)
    plain.weight[plain.weight.abs() <= plain.weight.abs().quantile(1 / 9)] = 0
    assert multiplications(found) == 2 == multiplications(plain)
    error, plain_error = (functional.mse_loss(m(inputs), conv(inputs)) for m in (found, plain))
    assert error < plain_error / 2


@pytest.mark.parametrize("scheme", ["winograd", None])
def test_pruning_again_keeps_the_squares_and_the_zeros(scheme):
    once = pruned(Recipe(connectivity=3))
    twice = cocolab.prune(once, Recipe(connectivity=8), scheme=scheme)
    for n in (2, 7):
        assert multiplications(twice[n]) == 0.5
        assert not twice[n].weight[once[n].weight == 0].any()


def error_of(found, model=None):
    """The squared error of the answers on new pictures, over their variance."""
    inputs = pictures(32, seed=1)
    with torch.no_grad():
        wanted = (model or network())(inputs)
        return float(functional.mse_loss(found(inputs), wanted) / wanted.var(dim=0).mean())


@pytest.mark.parametrize("is_pruned", [False, True])
def test_calibrations_forward_pass_gives_what_the_layer_does(is_pruned):
    torch.manual_seed(0)
    layer, x = WinogradConv2d(8, 4, padding=(0, 2, 1, 0)).eval(), torch.randn(2, 8, 9, 7)
    if is_pruned:
        layer.weight.data[0, 0, 1, 1] = 0
    graph = single_precision_graph(layer, x)
    (found,) = ForwardPass.start(graph, [x]).get(graph.output_names[0])
    torch.testing.assert_close(found, layer(x), rtol=0, atol=1e-4)


@pytest.mark.parametrize("saving", [1, 0], ids=["by shifted pixels", "patch by patch"])
@pytest.mark.parametrize(("square", "padding"), [(2, (1, 1, 1, 1)), (4, (0, 2, 1, 0))])
@pytest.mark.parametrize("mends", [True, False])
def test_the_moments_give_the_error_of_any_weight(square, padding, saving, mends, monkeypatch):
    """Against the layer itself, run on the picture at each shift."""
    monkeypatch.setitem(places.SAVING_BY_OVERLAP, square, saving)
    torch.manual_seed(0)
    side, (top, left, bottom, right) = square + 2, padding
    inputs = torch.randn(4, 8, 9, 7) + 0.5
    dense, other = torch.randn(2, 2, 8, side, side)
    errors = (30 * torch.randn_like(winograd2d(inputs, dense, None, padding)) + 9) * mends
    metric = torch.cov(torch.randn(square**2, 40)) + 0.3
    given = errors.chunk(2) if mends else None
    sums = places.moments_of_places(inputs.chunk(2), given, dense, padding, metric)

    below, beyond = (-n % square for n in errors.shape[2:])
    padded = functional.pad(inputs, (left, right + beyond, top, bottom + below))
    patches = padded.unfold(2, side, 1).unfold(3, side, 1).movedim(1, 3).flatten(0, 2)
    lost = functional.pad(errors, (0, beyond, 0, below)).unfold(2, square, 1).unfold(3, square, 1)
    lost = lost.movedim(1, 3).flatten(0, 2)
    misses = (winograd2d(patches, dense - other, None, (0, 0, 0, 0)) + lost).flatten(2)
    weighed = misses @ metric / metric.sum()

    w = other.reshape(sums.yx.shape)
    found = sums.y_variance + sums.y**2 + ((w @ sums.xx - 2 * sums.yx) * w).sum(2, keepdim=True)
    close = {"rtol": 1e-3, "atol": 1e-3}
    torch.testing.assert_close(found.flatten(), (weighed * misses).sum(2).mean(0), **close)
    torch.testing.assert_close((sums.y - w @ sums.x.mT).flatten(), weighed.sum(2).mean(0), **close)


class Untraceable(nn.Sequential):
    def forward(self, x):
        return super().forward(x if x.sum() < 1e30 else -x)


@pytest.mark.parametrize("wrap", [nn.Sequential, Untraceable])
def test_calibration_beats_magnitude_and_zeros_among_the_taps(wrap):
    model, recipe = wrap(*network()).eval(), Recipe(connectivity=5, layers={"0": None, "5": None})
    found = pruned(recipe, model, data=pictures(48))
    assert [multiplications(found[n]) for n in (2, 7)] == [0.8, 0.8]
    taps = cocolab.prune(model, recipe, scheme="unstructured", data=pictures(48))
    assert error_of(found) < min(error_of(taps) / 2, error_of(pruned(recipe)) / 10)


@pytest.mark.parametrize("wrap", [nn.Sequential, Untraceable])
def test_a_layer_that_keeps_all_its_places_mends_the_one_before(wrap):
    torch.manual_seed(0)
    model = wrap(nn.Conv2d(3, 12, 1), WinogradConv2d(12, 4, padding=1)).eval()

    def error(rule):
        recipe = Recipe(layers={"0": {"pointwise": 3}, "1": rule})
        return error_of(pruned(recipe, model, data=pictures(32)), model)

    assert error({}) < error(None) / 10  # twelve channels can stand in for each other


def test_calibrating_again_keeps_the_zeros_and_the_answers():
    recipe = Recipe(connectivity=4, layers={"0": None, "5": None})
    once = pruned(recipe, data=pictures(16))
    twice = pruned(recipe, once, data=pictures(16, seed=2))
    assert torch.equal(twice[2].weight == 0, once[2].weight == 0)
    assert error_of(twice, once) < 1e-4


def test_influence_trusts_only_correlations_that_repeat():
    torch.manual_seed(0)
    gradients = torch.randn(64, 40, 4, 4)
    noise, twins = GradientSums(40, 2), GradientSums(40, 2)
    noise.add(gradients)
    twins.add(gradients[:, :20, ::2].repeat(1, 2, 1, 1).repeat_interleave(2, dim=2))
    assert (noise.influence().between_filters - torch.eye(40)).abs().max() < 0.03
    assert twins.influence().between_filters[0, 20] > 0.8
    assert twins.influence().between_cells[0].tolist() == pytest.approx([1, 0, 0.9, 0], abs=0.05)


def test_a_global_allocation_keeps_the_multiplications_and_loses_less():
    def work(found):
        outputs = {0: 24**2, 2: 24**2 / 16, 5: 11**2, 7: 11**2 / 4}
        return sum(n * int(found[layer].weight.count_nonzero()) for layer, n in outputs.items())

    uniform, spread = (
        pruned(Recipe(connectivity=4, allocation=allocation), data=pictures(96))
        for allocation in ("uniform", "global")
    )
    assert 0.95 * work(uniform) < work(spread) <= 1.001 * work(uniform)
    assert error_of(spread) < error_of(uniform)


def test_sensitivity_gives_the_fields_that_ask_for_each_level():
    recipe = Recipe(connectivity=2, layers={"[025]": None})
    table = cocolab.sensitivity(network(), recipe, data=pictures(12), scheme="winograd")
    assert table.damage.is_monotonic_increasing
    for row in (table.iloc[1], table.iloc[7]):
        layer = pruned(Recipe(layers={"7": row.fields}))[7]
        assert multiplications(layer) == 4 * row.kept
        assert row.flops == pytest.approx(2 * 12 * 12 * 11**2 * 4 * row.kept, abs=1)


def test_pruning_without_data_beats_magnitude():
    recipe = Recipe(connectivity=5, layers={"0": None, "5": None})
    found = pruned(recipe, method="data-free", example=PICTURE, inputs="random", samples=8)
    assert multiplications(found[2]) == 0.8
    assert error_of(found) < error_of(pruned(recipe)) / 2


def test_admm_trains_a_network_under_the_scheme():
    inputs, labels = students.task()
    options = {"data": (inputs, labels), "method": "admm", "epochs": 10, "batch_size": 16}
    found = pruned(Recipe(connectivity=4, square=4), students.network(), **options)
    assert (found[3].square, multiplications(found[3])) == (4, 1)
    assert (found(inputs).argmax(1) == labels).float().mean() > 0.9


def test_your_own_loop_starts_from_a_converted_copy():
    model, recipe = network(), Recipe(connectivity=4)
    with pytest.raises(cocolab.Error, match=r"cocolab\.to_winograd"):
        cocolab.Admm(model, recipe, example=PICTURE, scheme="winograd")
    converted = cocolab.to_winograd(model, recipe, PICTURE)
    assert error_of(converted) < 1e-6
    admm = cocolab.Admm(converted, recipe, example=PICTURE, scheme="winograd")
    admm.penalty().backward()
    admm.load_state_dict(admm.state_dict())
    admm.finish()
    assert cocolab.masks(converted)["2.weight"].equal(cocolab.masks(pruned(recipe))["2.weight"])


@pytest.mark.parametrize("optimiser", [torch.optim.SGD, torch.optim.Adam])
def test_a_held_step_at_any_place_moves_the_outputs_about_as_far(optimiser):
    torch.manual_seed(0)
    layer, inputs = WinogradConv2d(4, 4, square=4, bias=False), torch.randn(32, 4, 18, 18)
    layer.weight.data[0, 0] = 0
    before, descent = layer.weight.detach().clone(), optimiser(layer.parameters(), lr=1e-2)
    cocolab.hold_zeros(layer, descent)  # as by a notebook's cell that is run twice
    with cocolab.hold_zeros(layer, descent):
        (layer(inputs) * torch.randn(32, 4, 16, 16)).mean().backward()
        descent.step()
    step, places = layer.weight.detach() - before, torch.eye(36).view(36, 6, 6)
    moves = torch.stack(
        [winograd2d(inputs, step * one, None, layer.padding).std() for one in places]
    )
    assert not layer.weight[0, 0].any()
    assert moves.max() < 4 * moves.min()


@pytest.mark.parametrize(
    ("side", "square", "dtype"),
    [(1, 4, torch.float32), (3, 2, torch.bfloat16), (5, 4, torch.float64)],
)
def test_calibration_takes_tiny_pictures_dead_channels_and_other_types(side, square, dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 6, 1), nn.ReLU(), nn.Conv2d(6, 5, 3, padding=1)).eval()
    model[0].bias.data[0] = -100
    model, inputs = model.to(dtype), torch.randn(64, 2, side, side).to(dtype)
    found = pruned(Recipe(connectivity=3, square=square), model, data=inputs)
    assert found[2].weight.dtype == dtype
    assert functional.mse_loss(found(inputs), model(inputs)) < 0.1 * model(inputs).var()
