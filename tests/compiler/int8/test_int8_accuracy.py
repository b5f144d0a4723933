"""int8 on data that one scale for a layer would spoil."""

import pytest
import safetensors.torch
import torch
from torch import nn

import cocolab
from tests.compiler.int8.test_int8_networks import in_int8, precisions
from tests.compiler.test_coco_file import HEADER, RELEASED
from tests.support import Lambda


def worst(found, wanted):
    """The largest error, as a share of the largest output."""
    return ((found - wanted).abs().max() / wanted.abs().max()).item()


def bytes_of_weights(path):
    arrays = safetensors.torch.load(path.read_bytes()[HEADER:]).values()
    return sum(array.numel() for array in arrays if array.dtype == torch.int8)


def people(count):
    """An age, an income, a share and three more, with a label to which each adds as much."""
    standard = torch.randn(count, 6).clamp(-2, 2)
    means, deviations = torch.tensor([[40, 5e4, 0.5, 2, 170, 0], [12, 2e4, 0.2, 1, 10, 0.01]])
    return means + deviations * standard, (standard.sum(dim=1) > 0).long()


def uneven(layer, sizes):
    """Data whose channels reach these sizes, and weights that give each an equal effect."""
    by_filter = sizes.view(layer.groups, -1).repeat_interleave(len(layer.weight) // layer.groups, 0)
    layer.weight.data /= by_filter[..., None, None]
    return torch.rand(9, len(sizes), 8, 8) * sizes.view(-1, 1, 1)


@pytest.mark.parametrize("example_rows", [1, 64])
def test_features_in_natural_units(example_rows):
    model = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 2))
    (train, labels), (test, truth) = people(256), people(512)
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(100):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(train), labels).backward()
        optimiser.step()
    fast = cocolab.compile(model.eval(), train[:example_rows], precision="int8", data=train)
    wanted, found = ((each(test).argmax(1) == truth).float().mean() for each in (model, fast))
    assert wanted > 0.95
    assert found > wanted - 0.01
    assert 1e-4 < worst(fast(test), model(test)) < 0.03


def test_channels_of_very_different_ranges_are_rescaled(tmp_path):
    layer = nn.Conv2d(8, 16, 1)
    data = uneven(layer, torch.tensor([640.0] * 4 + [1.0] * 4))
    fast, x = in_int8(layer, data[1:]), data[:1]
    assert worst(fast(x), layer(x)) < 0.02
    assert precisions(fast) == ["int8"]
    fast.save(tmp_path / "net.coco")
    assert torch.equal(cocolab.load(tmp_path / "net.coco")(x), fast(x))
    assert worst(cocolab.load(tmp_path / "net.coco", precision="float32")(x), layer(x)) < 0.01
    assert bytes_of_weights(tmp_path / "net.coco") == 8 * 16


@pytest.mark.parametrize("storage", ["dense", "csr", "block"])
def test_rescaling_follows_each_channel_through_groups_and_blocks(storage):
    layer = nn.Conv2d(600, 16, 3, padding=1, groups=2)
    data = uneven(layer, 10 ** (6 * torch.rand(600))) * torch.randn(600, 1, 1).sign()
    fast, x = in_int8(layer, data, storage=storage), data[:1]
    assert worst(fast(x), layer(x)) < 0.04
    assert precisions(fast) == ["int8"]


def test_small_variations_on_a_large_mean_stay_in_float32(tmp_path):
    model = nn.Sequential(nn.Conv2d(8, 16, 1), nn.ReLU(), nn.Conv2d(16, 32, 1))
    model[0].bias.data = -1000 * model[0].weight.data.sum(dim=(1, 2, 3))
    data = 1000 + torch.randn(8, 8, 8, 8)
    fast = in_int8(model, data)
    assert worst(fast(data[:1]), model(data[:1])) < 0.02
    assert precisions(fast) == ["float32", "int8"]
    fast.save(tmp_path / "net.coco")
    assert bytes_of_weights(tmp_path / "net.coco") == 16 * 32
    assert torch.equal(cocolab.load(tmp_path / "net.coco")(data[:1]), fast(data[:1]))


def test_filters_that_training_has_switched_off_spoil_no_layer():
    model = nn.Sequential(nn.Conv2d(8, 8, 3, groups=8, bias=False), nn.Conv2d(8, 8, 1))
    data = torch.randn(8, 8, 8, 8)
    data[:, :2] *= 1e-13
    ranges = in_int8(model, data)._variants.ranges
    assert len(ranges.weights) == 2 and not any(each.is_too_coarse for each in ranges.layers)


def test_weights_of_a_layer_with_no_int8_kernel_are_compared_too():
    sizes, table, head = torch.tensor([1e4, 1, 1, 1, 1, 1]), nn.Embedding(40, 6), nn.Conv3d(6, 4, 1)
    table.weight.data *= sizes
    head.weight.data /= sizes.view(-1, 1, 1, 1)
    model = Lambda(lambda m, x: m.head(m.table(x).movedim(-1, 1)), table=table, head=head)
    data = torch.randint(40, (8, 2, 3, 4))
    assert worst(in_int8(model, data)(data[:1]), model(data[:1])) < 0.02


def two_layers():
    return nn.Sequential(nn.Conv2d(16, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 8, 1))


@pytest.mark.parametrize("fill", [-9999, 1e20])
def test_one_fill_value_in_the_data_changes_no_range(fill):
    model, data, x = two_layers(), torch.randn(16, 16, 16, 16), torch.randn(1, 16, 16, 16)
    data[5, 3, 7, 7] = fill
    fast = in_int8(model, data)
    assert worst(fast(x), model(x)) < 0.015
    assert precisions(fast) == ["int8", "int8"]


@pytest.mark.parametrize("columns", [1, 11])
def test_fill_values_in_every_sample_spoil_no_clean_input(columns):
    model, data, x = two_layers(), torch.randn(4, 16, 16, 16), torch.randn(1, 16, 16, 16)
    data[..., :columns] = -9999
    assert worst(in_int8(model, data)(x), model(x)) < 0.015


def test_a_bundled_network_is_rounded_whole():
    model = cocolab.load_model("fashion-vgg")
    data = cocolab.load_dataset("fashion-mnist-sample")
    fast = in_int8(model, torch.stack([data[n][0] for n in range(16)]), fast_math=False)
    ranges = fast._variants.ranges
    assert len(ranges.weights) == len(ranges.layers) == len(precisions(fast))
    assert not any(each.is_too_coarse for each in ranges.layers)


def test_version_3_still_opens():
    sample = safetensors.torch.load_file(RELEASED / "version-3.safetensors")
    loaded = cocolab.load(RELEASED / "version-3.coco")
    assert precisions(loaded) == ["int8", "float32", "int8"]
    assert loaded._variants.ranges.layers[-1].serves_residuals
    assert worst(loaded(sample["input"]), sample["output"]) < 5e-3


def test_a_large_mean_that_a_later_batch_norm_takes_away_is_corrected_in_float32():
    model = nn.Sequential(nn.Conv2d(8, 16, 1), nn.BatchNorm2d(16, momentum=1))
    model(data := 100 + torch.randn(8, 8, 8, 8))
    fast = in_int8(model.eval(), data)
    assert worst(fast(data[:1]), model(data[:1])) < 0.02
    assert precisions(fast) == ["float32"]


def test_the_mean_that_an_earlier_batch_norm_takes_away_is_not_corrected_again():
    model = nn.Sequential(nn.BatchNorm1d(8, momentum=1), nn.Linear(8, 16))
    model(data := 12 + torch.randn(128, 8))
    weights_alone = in_int8(model.eval(), data, vectorize=False)  # the input is not rounded
    assert worst(weights_alone(data[:4]), model(data[:4])) < 0.01
