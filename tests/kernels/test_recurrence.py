"""Recurrent layers and linear layers, beside torch."""

import random

import pytest
import torch
from torch import nn

import cocolab
from cocolab.kernels.operators.recurrence import Recurrence
from tests.support import (
    Lambda,
    assert_all_match,
    assert_matches,
    kernels_of,
    on_one_target_each,
    with_blocks,
)

LAYERS = [nn.GRU, nn.LSTM, nn.RNN, lambda *a, **k: nn.RNN(*a, nonlinearity="relu", **k)]


def random_state(layer, samples):
    shape = layer.num_layers * (1 + layer.bidirectional), samples, layer.hidden_size
    return (torch.randn(shape), torch.randn(shape)) if layer.mode == "LSTM" else torch.randn(shape)


@on_one_target_each(16)
def test_random_recurrent_layers_match_torch(seed, target):
    rng = random.Random(seed)
    features, units = rng.choice([1, 6, 19]), rng.choice([1, 3, 8, 21, 32, 70])
    options = {name: rng.random() < 0.6 for name in ("bias", "batch_first", "bidirectional")}
    layer = LAYERS[seed % 4](features, units, rng.choice([1, 2]), **options).eval()
    storage = rng.choice(["dense", "block", "csr"])
    with_blocks(layer, keep=1 if storage == "dense" else 0.4, height=1 if storage == "csr" else 4)
    samples, length = rng.choice([1, 1, 2, 5]), rng.choice([1, 2, 9, 30])
    x = torch.randn(samples, length, features).transpose(0, 0 if layer.batch_first else 1)
    inputs = (x, random_state(layer, samples))[: rng.choice([1, 2])]
    fast = cocolab.compile(layer, inputs, storage=storage, simplify=False, target=target)
    assert_all_match(fast(*inputs), layer(*inputs))
    assert "torch" not in kernels_of(fast)
    assert fast.explain().flops.sum() == cocolab.flops(layer, inputs)


@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell, nn.RNNCell])
def test_cells_match_torch(kind):
    cell, x, h = kind(7, 12).eval(), torch.randn(3, 7), torch.randn(3, 12)
    inputs = x, (h, h.flip(1)) if kind is nn.LSTMCell else h
    fast = cocolab.compile(cell, inputs)
    assert_all_match(fast(*inputs), cell(*inputs))
    assert "torch" not in kernels_of(fast)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_streaming_in_pieces_is_running_the_whole(kind):
    layer, x = with_blocks(kind(5, 24, 2, batch_first=True), keep=0.3), torch.randn(1, 20, 5)
    state = first = random_state(layer, 1)
    fast, outputs = cocolab.compile(layer, (x[:, :1], state)), []
    for piece in x.split([1, 1, 7, 10, 1], dim=1):
        output, state = fast(piece, state)
        outputs.append(output)
    assert_all_match((torch.cat(outputs, 1), state), layer(x, first))


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_threads_share_a_wide_layer_and_change_no_bit(kind):
    layer, x = kind(4, 203, bidirectional=True).eval(), torch.randn(9, 1, 4)
    alone, shared = (cocolab.compile(layer, x, threads=n) for n in (1, 3))
    (number,) = (n for n, k in enumerate(shared.build.plan.kernels) if isinstance(k, Recurrence))
    chunks = [count for kernel, _, count in shared.build.plan.steps if kernel == number]
    assert len(chunks) == 2 * len(x)
    assert min(chunks) > 1
    assert torch.equal(alone(x)[0], shared(x)[0])
    assert_all_match(shared(x), layer(x))


@pytest.mark.parametrize("keepdim", [False, True])
def test_the_mean_over_time_stays_in_the_plan(keepdim):
    gru, x = nn.GRU(3, 10, batch_first=True), torch.randn(2, 7, 3)
    network = Lambda(lambda m, x: m.gru(x)[0].mean(1, keepdim), gru=gru)
    fast = cocolab.compile(network, x)
    assert_matches(fast(x), network(x))
    assert "torch" not in kernels_of(fast)


def test_gates_saturate_and_nan_stays_in_its_sample():
    layer, x = nn.LSTM(3, 8, batch_first=True).eval(), 1e4 * torch.randn(3, 6, 3)
    x[1, 2, 0] = torch.nan
    found = cocolab.compile(layer, x)(x)
    assert_all_match(found, layer(x))
    assert found[0][1, 2:].isnan().all()


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_an_lstm_with_projections_is_left_to_torch():
    layer, x = nn.LSTM(3, 8, proj_size=4).eval(), torch.randn(5, 1, 3)
    fast = cocolab.compile(layer, x)
    assert_all_match(fast(x), layer(x))
    assert "torch" in kernels_of(fast)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
def test_recurrent_layers_from_onnx_have_kernels(kind, tmp_path):
    layer, x = with_blocks(kind(6, 12, 2, bidirectional=True), keep=0.5), torch.randn(7, 2, 6)
    torch.onnx.export(layer, (x,), tmp_path / "layer.onnx", dynamo=False)
    fast = cocolab.compile(tmp_path / "layer.onnx", x)
    assert_all_match(fast(x), layer(x))
    assert "torch" not in kernels_of(fast)


def test_a_pruned_gru_is_stored_small_and_new_lengths_share_its_weights(tmp_path):
    layer, x = with_blocks(nn.GRU(256, 256), keep=0.1), torch.randn(40, 1, 256)
    cocolab.compile(layer, x).save(tmp_path / "gru.coco")
    assert (tmp_path / "gru.coco").stat().st_size < 0.15 * 4 * 2 * 3 * 256 * 256
    fast, longer = cocolab.load(tmp_path / "gru.coco"), torch.randn(47, 1, 256)
    assert_all_match(fast(longer), layer(longer))
    plans = [variant.build.plan for variant in fast._variants._variants.values()]
    first, second = ({array.ctypes.data for array in plan.borrowed} for plan in plans)
    assert len(first) == 2
    assert first == second


@on_one_target_each(18)
def test_random_linear_layers_match_torch(seed, target):
    rng, storage = random.Random(seed), ("dense", "block", "csr")[seed % 3]
    layer = nn.Linear(rng.choice([1, 9, 50, 131]), rng.choice([1, 7, 16, 45]), rng.random() < 0.7)
    with_blocks(layer, keep=rng.choice([0.1, 0.6]), height=1 if storage == "csr" else 4)
    x = torch.randn(*rng.choice([(), (1,), (3,), (1, 4), (1, 5), (2, 19)]), layer.in_features)
    network = Lambda(lambda m, x: m.layer(x).relu(), layer=layer)
    fast = cocolab.compile(network, x, storage=storage, simplify=False, target=target)
    assert_matches(fast(x), network(x))
    assert storage in kernels_of(fast)


def test_a_sparse_matrix_may_have_more_columns_than_16_bits_count():
    layer, x = with_blocks(nn.Linear(70_000, 4), keep=0.01), torch.randn(70_000)
    fast = cocolab.compile(layer, x, simplify=False)
    assert_matches(fast(x), layer(x))
    assert "block" in kernels_of(fast)
