import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from cocolab.errors import CocolabWarning, InputError
from cocolab.pruning import Recipe, prune
from cocolab.pruning.calibration.elimination import order_of_elimination

pytestmark = pytest.mark.filterwarnings("ignore:The recipe reaches only")


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def pictures(count):
    """Smooth, with related channels and a mean, as real activations are."""
    noise = nn.functional.avg_pool2d(torch.randn(count, 4, 12, 12), 3, stride=1)
    return 3 * (noise + noise.mean(dim=1, keepdim=True)) + 1


def norm(*scales):
    layer = nn.BatchNorm2d(len(scales))
    layer.weight.copy_(torch.tensor(scales))
    layer.bias.normal_()
    layer.running_mean.normal_()
    layer.running_var.uniform_(0.5, 2)
    return layer


def error(pruned, model, inputs):
    return (pruned(inputs) - model(inputs)).square().mean()


class Residual(nn.Module):
    def __init__(self, branch, shortcut):
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, x):
        return self.branch(x) + self.shortcut(x)


class Untraceable(nn.Sequential):
    def forward(self, x):
        return self[0](x if x.sum() > 0 else -x)


def conv(**options):
    return nn.Conv2d(4, 4, 3, **{"padding": 1, **options})


def dead_channel():
    first = nn.Conv2d(4, 4, 5)
    first.bias[0] = -1e3
    return [first, nn.ReLU(), conv()]


def shared_bias():
    first, second = conv(), conv()
    second.bias = first.bias
    return [first, second]


def shared_norm():
    both = norm(1, 2, 3, 4)
    return [conv(bias=False), both, conv(bias=False), both]


NETWORKS = {
    "no bias": lambda: [conv(bias=False)],
    "strides": lambda: [conv(stride=(2, 1)), nn.ReLU(inplace=True), conv(stride=2, padding=0)],
    "dilation": lambda: [conv(dilation=2, padding="same")],
    "groups": lambda: [conv(groups=2), norm(1, 2, 3, 4)],
    "padding modes": lambda: [conv(padding_mode="reflect"), conv(padding_mode="circular")],
    "odd scales": lambda: [Residual(nn.Sequential(conv(bias=False), norm(1, -2, 0, 1e-9)), conv())],
    "silenced": lambda: [conv(), Residual(nn.Sequential(conv(), norm(0, 0, 0, 0)), nn.Identity())],
    "norm with no scale": lambda: [conv(bias=False), nn.BatchNorm2d(4, affine=False)],
    "dead channel": dead_channel,
    "shared bias": shared_bias,
    "shared norm": shared_norm,
    "linear": lambda: [nn.Linear(10, 16), nn.GELU(), nn.Linear(16, 8), nn.Linear(8, 3)],
}


@pytest.mark.parametrize("name", NETWORKS)
def test_calibration_beats_magnitude_on_unseen_inputs(name):
    model = nn.Sequential(*NETWORKS[name]()).eval()
    recipe, unseen = Recipe(pointwise=2), pictures(32)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*by magnitude")
        calibrated = prune(model, recipe, data=pictures(130))
    assert error(calibrated, model, unseen) < 0.7 * error(prune(model, recipe), model, unseen)


@pytest.mark.parametrize("bias", [True, False])
def test_the_weights_are_the_least_squares_solution_on_their_mask(bias):
    model = nn.Sequential(nn.Linear(12, 4, bias=bias), nn.Linear(4, 1)).eval()
    model[1].weight.fill_(1)  # or one filter would keep nearly all, and have no error to speak of
    x = torch.randn(1024, 12) @ (torch.eye(12) + 0.2 * torch.randn(12, 12)) + 0.3
    pruned = prune(model, Recipe(pointwise=2, block=1), data=x)

    for weight, found, target in zip(pruned[0].weight, pruned[0](x).T, model[0](x).T, strict=True):
        columns = torch.cat([x[:, weight != 0], torch.ones(len(x), int(bias))], dim=1)
        best = columns @ torch.linalg.lstsq(columns, target[:, None]).solution[:, 0]
        assert (found - target).square().mean() < 1.02 * (best - target).square().mean()


def test_a_branch_mends_the_error_in_its_shortcut():
    later = nn.Sequential(conv(bias=False), norm(2, -1, 0.5, -3))
    model, x = Residual(conv(), later).eval(), pictures(64)
    plus = torch.tensor([[0, 1, 0], [1, 1, 1], [0, 1, 0]])
    later[0].weight.mul_(1e-3)
    x = x.flatten()[torch.randperm(x.numel())].reshape(x.shape)  # no tap can stand in for another
    # The first convolution loses its corners, which the second has room for.
    first = {"patterns": [plus]}
    alone = prune(model, Recipe(patterns=None, layers={"branch": first}), data=x)
    mended = prune(model, Recipe(patterns=[1 - plus], layers={"branch": first}), data=x)
    assert error(mended, model, x) < 0.2 * error(alone, model, x)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Identity])
def test_a_layer_before_a_relu_keeps_the_dense_spread(activation):
    model, x = nn.Sequential(conv(), activation()).eval(), torch.randn(64, 4, 10, 10)
    pruned = prune(model, Recipe(), data=x)
    ratios = pruned[0](x).std(dim=(0, 2, 3)) / model[0](x).std(dim=(0, 2, 3))
    if activation is nn.ReLU:
        torch.testing.assert_close(ratios, torch.ones(4))
    else:
        assert ratios.max() < 0.95


def test_a_layer_is_fitted_on_the_tokens_that_the_answer_reads():
    class FirstToken(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x)[:, 0])

    model, x = FirstToken(nn.Linear(8, 6), nn.Linear(6, 3)).eval(), torch.randn(96, 20, 8)
    x[:, 0, :4], x[:, 1:, 4:] = 0, 0  # that token has channels of its own
    pruned = prune(model, Recipe(pointwise=2, block=(6, 1)), data=x[:64])
    assert error(pruned, model, x[64:]) < 1e-4 * model(x).var()


def test_kernels_go_where_they_matter_to_the_output():
    model = nn.Sequential(nn.Conv2d(4, 4, 1), conv(), norm(0, 1, -1, 0)).eval()
    model[0].weight[:2] = 0  # so these two channels are constant
    model[0].bias[:2] = 0
    pruned = prune(model, Recipe(connectivity=4), data=pictures(32))
    kernels = pruned[1].weight.flatten(2).any(dim=2).nonzero().tolist()
    assert kernels == [[1, 2], [1, 3], [2, 2], [2, 3]]


@pytest.mark.parametrize("sharing", ["module", "weight"])
def test_a_weight_used_twice_goes_by_magnitude_and_later_layers_mend_it(sharing):
    first, second = conv(), conv()
    second.weight = first.weight
    model = nn.Sequential(first, first if sharing == "module" else second, conv()).eval()
    x = pictures(32)
    with pytest.warns(CocolabWarning, match="Pruned by magnitude: 0\\."):
        pruned = prune(model, Recipe(), data=x)
    plain = prune(model, Recipe())
    torch.testing.assert_close(pruned[:2].state_dict(), plain[:2].state_dict())
    assert error(pruned, model, x) < 0.5 * error(plain, model, x)


def test_a_network_that_cannot_be_captured_is_calibrated_as_it_runs():
    model, unseen = Untraceable(conv()).eval(), pictures(32)
    pruned = prune(model, Recipe(), data=pictures(64))
    assert error(pruned, model, unseen) < 0.5 * error(prune(model, Recipe()), model, unseen)


def test_activations_that_overflow_are_refused():
    with pytest.raises(InputError, match=r"too large.*Normalise"):
        prune(nn.Sequential(conv()).eval(), Recipe(), data=pictures(4) * 1e30)


def test_calibration_that_would_mostly_be_magnitude_is_refused():
    model = nn.Sequential(nn.Conv3d(2, 8, 1), nn.Conv3d(8, 8, 1), nn.Conv3d(8, 2, 1)).eval()
    with pytest.raises(InputError, match=r"cannot be calibrated.*method='admm'"):
        prune(model, Recipe(pointwise=2), data=torch.randn(4, 2, 3, 3, 3))


@pytest.mark.parametrize("count", [1, 3])
def test_few_samples_do_little_harm(count):
    model = nn.Sequential(nn.Flatten(), nn.Linear(400, 16), nn.Linear(16, 8)).eval()
    recipe, unseen = Recipe(pointwise=2), pictures(64)
    calibrated = prune(model, recipe, data=pictures(count))
    assert error(calibrated, model, unseen) < 2 * error(prune(model, recipe), model, unseen)


def test_every_form_of_data_gives_the_same_weights():
    model, x, labels = nn.Sequential(conv(), conv()).eval(), pictures(20), torch.arange(20)
    expected, generator = prune(model, Recipe(), data=x).state_dict(), torch.get_rng_state()
    for data in ((x, labels), DataLoader(TensorDataset(x, labels), batch_size=7), iter(x)):
        found = prune(model, Recipe(), data=data).state_dict()
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)


def test_samples_and_memory_limit_what_is_read():
    class Counted(list):
        def __getitem__(self, index):
            seen.add(index)
            return super().__getitem__(index)

    model, data = nn.Sequential(conv()).eval(), Counted(pictures(40))
    sample_bytes = 4 * 10 * 10 * 4  # the layer's input and its target are held
    for settings in ({"samples": 8}, {"memory": 8 * 2 * sample_bytes}):
        seen = set()
        prune(model, Recipe(), data=data, **settings)
        assert seen == set(range(0, 40, 5))


def test_a_matrix_too_wide_for_the_memory_keeps_its_largest_effects_and_its_mean():
    model = nn.Sequential(nn.Linear(400, 1), nn.Linear(1, 1)).eval()
    x = torch.randn(64, 400) * torch.linspace(0.5, 5, 400) + 1
    pruned = prune(model, Recipe(pointwise=2, block=1), data=x, memory=2**20)
    effects = model[0].weight.abs() * x.std(dim=0)
    torch.testing.assert_close(pruned[0].weight, model[0].weight * (effects > effects.median()))
    torch.testing.assert_close(pruned(x).mean(), model(x).mean())


@pytest.mark.parametrize("network", [nn.Sequential, Untraceable])
@pytest.mark.parametrize(("scheme", "groups"), [("pattern", 1), ("pattern", 2), ("winograd", 1)])
def test_a_convolution_too_wide_for_the_memory_is_fitted_kernel_by_kernel(network, scheme, groups):
    def independent_channels(count):
        return 3 * nn.functional.avg_pool2d(torch.randn(count, 4, 12, 12), 3, stride=1) + 1

    model, x, unseen = network(conv(groups=groups)).eval(), *map(independent_channels, (64, 32))
    recipe = Recipe(layers={"0": {"connectivity": 2}}, square="2x2")
    whole, by_kernel = (
        error(prune(model, recipe, scheme=scheme, data=x, samples=64, memory=memory), model, unseen)
        for memory in (2**30, 1)
    )
    assert whole != by_kernel < 1.3 * whole


@pytest.mark.parametrize("size", [1, 3])
def test_of_two_channels_that_say_the_same_one_goes_and_a_constant_one_joins_the_bias(size):
    model = nn.Sequential(nn.Conv2d(4, 6, 1), nn.Conv2d(6, 5, size)).eval()
    model[0].weight[:4, :, 0, 0] = torch.eye(4)
    model[0].weight[4], model[0].weight[5], model[0].bias[5] = model[0].weight[0], 0, 3
    model[1].weight[:, (0, 4, 5)] *= 3  # by itself, each of these looks the most worth keeping
    recipe = Recipe(patterns=None, layers={"1": {"connectivity": 1.5, "pointwise": 1.5}})
    pruned = prune(model, recipe, scheme="channel", data=torch.randn(256, 4, 10, 10))

    kept, unseen = pruned[1].weight.any(dim=(0, 2, 3)), torch.randn(8, 4, 10, 10)
    assert kept.tolist() in ([1, 1, 1, 1, 0, 0], [0, 1, 1, 1, 1, 0])
    assert error(pruned, model, unseen) < 1e-3 * model(unseen).var()


@pytest.mark.parametrize("taps", [1, 4])
def test_channels_go_in_the_order_that_refitting_without_each_one_gives(taps):
    x = torch.randn(200, 14 * taps).double()
    x = x @ (torch.eye(14 * taps) + 0.3 * torch.randn(14 * taps, 14 * taps)).double()
    weight = torch.randn(5, 14 * taps).double()

    def error_without(channels):
        left = x.unflatten(1, (14, taps))[:, [n for n in range(14) if n not in channels]].flatten(1)
        return (left @ left.pinverse() @ x @ weight.T - x @ weight.T).square().sum()

    expected = []
    for _ in range(13):
        expected += [min({*range(14)} - {*expected}, key=lambda n: error_without([*expected, n]))]
    assert order_of_elimination((x.T @ x).inverse(), weight, taps).tolist()[:13] == expected


def test_double_precision_and_earlier_zeros_are_kept():
    model = nn.Sequential(conv()).double().eval()
    model[0].weight[:, :, 1, 1] = 0
    pruned = prune(model, Recipe(), data=pictures(8).double())
    assert pruned[0].weight.dtype == torch.float64
    assert (pruned[0].weight != 0).sum() == 16 * 3
