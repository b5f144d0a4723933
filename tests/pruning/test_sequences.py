"""Calibration of recurrent layers, attention and 1-D convolutions."""

import threading

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader

import cocolab
from cocolab import Recipe, prune
from cocolab.errors import CocolabWarning
from cocolab.pruning.calibration.eager.intercept import watch
from cocolab.support.progress import listening

pytestmark = pytest.mark.filterwarnings("ignore:The recipe reaches only", "error:.*by magnitude")


class Net(nn.Module):
    def __init__(self, part, call=lambda part, x: part(x)[0]):
        super().__init__()
        self.part, self.call = part, call
        self.eval()

    def forward(self, x):
        return self.call(self.part, x)


def signals(count, length=10):
    """Sixteen features that three sources explain."""
    mixing = torch.randn(3, 16, generator=torch.Generator().manual_seed(0))
    return torch.randn(count, length, 3) @ mixing + 0.05 * torch.randn(count, length, 16) + 0.3


@torch.no_grad()
def error(pruned, model, x):
    return float((pruned(x) - model(x)).norm())


def attention(call, **options):
    return Net(
        nn.MultiheadAttention(16, 2, batch_first=True, **options), lambda p, x: call(p, x)[0]
    )


def convolution(**options):
    return Net(nn.Conv1d(16, 16, **options), lambda part, x: part(x.mT))


NETWORKS = {
    "gru": lambda: Net(nn.GRU(16, 16, 2, batch_first=True, bidirectional=True)),
    "lstm": lambda: Net(nn.LSTM(16, 16, 2), lambda part, x: part(x.transpose(0, 1))[0]),
    "rnn": lambda: Net(nn.RNN(16, 16, nonlinearity="relu", bias=False, batch_first=True)),
    "self-attention": lambda: attention(lambda part, x: part(x, x, x)),
    "cross-attention": lambda: attention(lambda part, x: part(x[:, :4], -x, x.flip(2))),
    "narrow keys": lambda: attention(lambda part, x: part(x, x[..., :8], x), kdim=8),
    "encoder": lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(),
    "same padding": lambda: convolution(kernel_size=3, padding="same", dilation=2),
    "strides": lambda: convolution(kernel_size=5, stride=2, padding=2, groups=2),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_calibration_beats_magnitude_on_unseen_inputs(name):
    model, recipe, unseen = NETWORKS[name](), Recipe(pointwise=2), signals(32)
    plain = prune(model, recipe, scheme="punched", example=unseen)
    calibrated = prune(model, recipe, scheme="punched", data=signals(64))
    assert cocolab.sparsity(calibrated) == cocolab.sparsity(plain) == 0.5
    assert error(calibrated, model, unseen) < 0.4 * error(plain, model, unseen)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
@torch.no_grad()
def test_each_matrix_sees_what_a_cell_in_a_loop_would(kind, packed):
    layer, x = getattr(nn, kind)(3, 4, 2, bidirectional=True), torch.randn(5, 2, 3)
    lengths, start, seen = [5, 3 if packed else 5], torch.randn(2, 4, 2, 4), {}

    def call(part, x):
        given = pack_padded_sequence(x, lengths) if packed else x
        return part(given, tuple(start) if kind == "LSTM" else start[0])

    def see(products):
        seen[products[0].weight] = products[0].source.flatten(0, -2)

    watch(Net(layer, call), list(layer.parameters()), x, see)
    places = [(t, n) for t in range(5) for n in range(2) if t < lengths[n]]
    inputs = {place: x[place] for place in places}
    for level in range(2):
        outputs = {place: [] for place in places}
        for way, (of_input, of_state, *biases) in enumerate(layer.all_weights[2 * level :][:2]):
            cell, before = getattr(nn, f"{kind}Cell")(of_input.shape[1], 4), {}
            nn.utils.vector_to_parameters(
                nn.utils.parameters_to_vector([of_input, of_state, *biases]), cell.parameters()
            )
            states = [tuple(start[:, 2 * level + way, n]) for n in range(2)]
            for t, n in places[:: -1 if way else 1]:
                before[t, n], step = states[n][0], inputs[t, n]
                states[n] = cell(step, states[n]) if kind == "LSTM" else [cell(step, before[t, n])]
                outputs[t, n].append(states[n][0])
            torch.testing.assert_close(seen[of_input], torch.stack([inputs[p] for p in places]))
            torch.testing.assert_close(seen[of_state], torch.stack([before[p] for p in places]))
        inputs = {place: torch.cat(both) for place, both in outputs.items()}


def test_a_layer_mends_the_shortcut_that_is_added_to_it():
    def call(part, x):
        return part[0](x.mT).mT + part[1](x.transpose(0, 1)).transpose(0, 1)

    parts = nn.ModuleList([nn.Conv1d(16, 16, 1), nn.Linear(16, 16)])
    model, x = Net(parts, call), signals(64)
    first = {"part.0": {"pointwise": 16}}
    alone = prune(model, Recipe(layers=first), data=x)
    mended = prune(model, Recipe(layers=first | {"part.1": {"pointwise": 1.1}}), data=x)
    assert error(mended, model, x) < 0.2 * error(alone, model, x)


def test_pictures_feed_a_recurrent_layer_in_double_precision():
    def call(part, x):
        return part[1](part[0](x[:, None]).mean(3).mT)[0]

    parts = nn.ModuleList([nn.Conv2d(1, 8, 3), nn.GRU(8, 8, batch_first=True)])
    model, x, recipe = Net(parts, call).double(), signals(64).double(), Recipe(pointwise=2)
    calibrated, plain = prune(model, recipe, data=x), prune(model, recipe, example=x)
    assert cocolab.sparsity(calibrated) == cocolab.sparsity(plain)
    assert error(calibrated, model, x) < 0.4 * error(plain, model, x)


def test_lengths_may_differ_and_a_network_may_take_one_sample_at_a_time():
    model = Net(nn.GRU(16, 8), lambda part, x: part(x.view(x.shape[1], 16))[0])
    data = DataLoader([signals(1, 5 + n % 7)[0] for n in range(24)])
    recipe, x = Recipe(pointwise=2), signals(1, 50)
    calibrated, plain = prune(model, recipe, data=data), prune(model, recipe, example=x)
    assert error(calibrated, model, x) < 0.4 * error(plain, model, x)


def test_an_lstms_projection_goes_by_magnitude():
    model = Net(nn.LSTM(16, 16, proj_size=8, batch_first=True))
    with pytest.warns(CocolabWarning, match=r"magnitude: part.weight_hr_l0\. "):
        assert cocolab.sparsity(prune(model, Recipe(pointwise=2), data=signals(8))) == 0.5


def test_a_network_whose_data_chooses_all_its_layers_is_refused():
    parts = nn.ModuleList(nn.GRU(16, 8) for _ in range(2))
    model, x = Net(parts, lambda part, x: part[len(x) % 2](x)[0]), signals(8)
    with pytest.warns(CocolabWarning), pytest.raises(cocolab.Error, match="depends on the data"):
        prune(model, Recipe(pointwise=2), data=x)


def test_overflow_is_refused():
    with pytest.raises(cocolab.Error, match="too large"):
        prune(NETWORKS["gru"](), Recipe(pointwise=2), data=signals(8) * 1e30)


def test_cancelling_leaves_no_thread():
    def cancel(progress):
        if progress and progress.label == "Calibrating" and progress.done == 2:
            raise KeyboardInterrupt

    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt), listening(cancel):
        prune(NETWORKS["gru"](), Recipe(pointwise=2), data=signals(8))
    assert set(threading.enumerate()) <= before


def test_sensitivity_foretells_the_damage_to_a_recurrent_network():
    model, x = NETWORKS["gru"](), signals(384)
    table = cocolab.sensitivity(model, Recipe(pointwise=5), data=x)
    rows = table[table.kept == 1 / 5]
    assert len(rows) == 8
    for row in rows[::3].itertuples():
        pruned = prune(model, Recipe(layers={row.layer: row.fields}), data=x[:128])
        true = (error(pruned, model, x) / float(model(x).detach().norm())) ** 2 / 2
        assert true / 3 < row.damage < 3 * true


def test_training_leaves_recurrent_layers_in_single_precision(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    casts = []

    def loss(outputs, dense):
        casts.append(torch.is_autocast_enabled("cpu"))
        return (outputs - dense).square().mean()

    for name in ("lstm", "encoder"):
        prune(
            NETWORKS[name](),
            Recipe(pointwise=2),
            data=signals(4),
            method="admm",
            epochs=1,
            loss=loss,
        )
    assert casts == [False, True]
