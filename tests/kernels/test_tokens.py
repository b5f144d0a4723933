"""Attention, norms, embeddings and 1-D convolutions, beside torch."""

import math
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import cocolab
from tests.emulation import needs_emulator, run_emulated
from tests.support import (
    Lambda,
    assert_all_match,
    assert_matches,
    kernels_of,
    on_one_target_each,
    with_blocks,
    with_statistics,
)


def checked(network, *inputs, **flags):
    """The kernels of a network that has given torch's answer."""
    fast = cocolab.compile(network, inputs, **flags)
    assert_all_match(fast(*inputs), network(*inputs))
    return kernels_of(fast)


@on_one_target_each(16)
def test_random_attention_matches_torch(seed, target):
    rng = random.Random(seed)
    samples, key_heads, sharing = rng.choice([1, 3]), rng.choice([1, 2]), rng.choice([1, 1, 2])
    queries, keys = rng.choice([1, 7, 20, 50]), rng.choice([1, 5, 33, 70])
    features, heads = rng.choice([1, 8, 13]), key_heads * sharing
    inputs = [
        3 * torch.randn(samples, heads, queries, features),
        torch.randn(samples, key_heads, keys, features),
        torch.randn(samples, key_heads, keys, rng.choice([3, 16])),
    ]
    options = {
        "enable_gqa": sharing > 1,
        "is_causal": seed % 4 == 0,
        "scale": rng.choice([None, 2]),
    }
    if seed % 4 > 1:
        shape = [rng.choice([1, side]) for side in (samples, heads, queries)] + [keys]
        inputs.append(torch.randn(shape) if seed % 4 == 2 else torch.rand(shape) < 0.6)
    network = Lambda(lambda _, *x: functional.scaled_dot_product_attention(*x, **options))
    assert "attention" in checked(network, *inputs, target=target, threads=rng.choice([1, 2]))


@pytest.mark.parametrize("shape", [(2, 9, 4), (2, 3, 9, 4)])
def test_attention_that_is_written_out_is_found(shape):
    def attend(_, q, k, v, mask):
        return (mask + q @ k.transpose(-1, -2) / 2).softmax(-1) @ v

    mask = torch.randn(9, 9)
    mask[4] = -math.inf  # which gives NaN here, where torch's own call gives zeros
    inputs = *(torch.randn(shape) for _ in range(3)), mask
    assert "attention" in checked(Lambda(attend), *inputs, simplify=False)


def test_attention_weights_that_are_also_returned_are_right():
    layer, x = nn.MultiheadAttention(16, 2, batch_first=True), torch.randn(2, 11, 16)
    assert "normalise" in checked(Lambda(lambda m, x: m.layer(x, x, x), layer=layer), x)


@on_one_target_each(12)
def test_random_norms_match_torch(seed, target):
    rng = random.Random(seed)
    shape = rng.choice([(6, 5), (1, 33, 130), (2, 9, 8), (2, 3, 7, 6), (5, 1, 1)])
    axes, axis = (
        rng.choice([1, 1, 2]),
        -1 if shape[1] == 1 or len(shape) < 3 else rng.choice([1, -1]),
    )
    layer = [
        nn.LayerNorm(shape[-axes:], bias=rng.random() < 0.7),
        nn.RMSNorm(shape[-axes:]),
        nn.Softmax(axis),
        nn.LogSoftmax(axis),
    ][seed % 4].eval()
    for weight in layer.parameters():
        weight.data.normal_()
    kernels = checked(layer, 20 + 5 * torch.randn(shape), target=target, simplify=False)
    assert kernels & {"normalise", "reduce"} and "torch" not in kernels


def test_norms_keep_their_digits_far_from_zero_and_over_a_vocabulary():
    x = 1000 + torch.randn(1, 8, 768)
    found = cocolab.compile(nn.LayerNorm(768).eval(), x)(x)
    torch.testing.assert_close(
        found.double(), functional.layer_norm(x.double(), [768]), rtol=0, atol=1e-3
    )
    x = 3 * torch.randn(1, 8, 50_000)
    x[0, 0, :9], x[0, 1, 5], x[0, 2] = -math.inf, math.nan, -math.inf
    found, wanted = cocolab.compile(nn.Softmax(-1).eval(), x)(x), x.double().softmax(-1)
    torch.testing.assert_close(found.double(), wanted, rtol=1e-5, atol=0, equal_nan=True)


@pytest.mark.parametrize(("features", "dtype"), [(1, torch.int64), (21, torch.int32)])
def test_an_embedding_looks_up_rows_and_refuses_those_it_lacks(features, dtype):
    layer, ids = nn.Embedding(30, features).eval(), torch.randint(30, (2, 9), dtype=dtype)
    fast = cocolab.compile(layer, ids)
    assert torch.equal(fast(ids), layer(ids))
    assert kernels_of(fast) == {"gather"}
    for wrong in (-1, 30, 2**30):
        ids[1, 3] = wrong
        with pytest.raises(cocolab.Error, match=f"rows 0 to 29, and is asked for {wrong}"):
            fast(ids)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@on_one_target_each(10)
def test_random_1d_convolutions_match_torch(seed, target):
    rng = random.Random(seed)
    stride, groups = rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 2, 8])
    padding = rng.choice([0, 2, "same" if stride == 1 else 1])
    network = nn.Sequential(
        nn.Conv1d(8, 8, rng.choice([1, 3, 4, 9]), stride, padding, rng.choice([1, 2]), groups),
        nn.BatchNorm1d(8),
        rng.choice([nn.ReLU(), nn.GELU()]),
        rng.choice([nn.MaxPool1d(3, 2, 1), nn.AvgPool1d(2), nn.AdaptiveAvgPool1d(5)]),
        nn.Conv1d(8, 5, 3, bias=False),
    )
    x = torch.randn(rng.choice([1, 3]), 8, rng.choice([41, 100]))
    assert "torch" not in checked(with_statistics(network), x, target=target)


@pytest.mark.parametrize("seed", range(12))
def test_random_moves_and_arithmetic_between_layers_match_torch(seed):
    """Whichever of them the compiler takes for views of a picture."""
    changes = [
        lambda m, x: x.transpose(0, 1),
        lambda m, x: x.transpose(1, 2),
        lambda m, x: x.reshape(x.shape[1], x.shape[0], -1),
        lambda m, x: torch.cat(x.chunk(2, -1)[::-1], -1),
        lambda m, x: torch.cat([x[:, 1:], x[:, :1]], 1),
        lambda m, x: x.unflatten(2, (2, 3)).transpose(2, 3).flatten(2),
        lambda m, x: x * m.wide(x)[..., 3:9] + m.wide(x)[..., ::2],
        lambda m, x: x + x[:, :1] * x[..., 2:3],
        lambda m, x: torch.where(x > 0, x, m.table),
        lambda m, x: x * m.table[0] - m.table[:, :1],
        lambda m, x: x + x.transpose(0, 1),
        lambda m, x: x.softmax(1),
    ]
    chosen = [changes[seed], *random.Random(seed).choices(changes, k=3)]

    def forward(m, x):
        for change in chosen:
            x = m.layer(change(m, m.layer(x)))
        return x

    table = nn.Parameter(torch.randn(6, 6))
    network = Lambda(forward, layer=nn.Linear(6, 6), wide=nn.Linear(6, 12), table=table)
    assert "dense" in checked(network, torch.randn(6, 6, 6), simplify=seed % 2 == 0)


def encoder(**options):
    layer = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True, **options)
    return with_blocks(layer, keep=0.3)


@pytest.mark.parametrize(("samples", "tokens"), [(1, 1), (1, 37), (3, 10)])
def test_an_encoder_layer_needs_no_torch(samples, tokens):
    kernels = checked(encoder(norm_first=samples > 1), torch.randn(samples, tokens, 32))
    assert {"block", "attention", "normalise"} <= kernels
    assert "torch" not in kernels


def outputs_of(fast, op):
    rows = fast.explain()
    return list(rows.output[rows.op == op])


@pytest.mark.parametrize(
    ("samples", "index", "times"),
    [
        (1, 0, 1),
        (3, -1, 1),
        (2, slice(17, 22), 5),
        (1, slice(1, None), 37),
        (1, slice(0, 9, 4), 9),
    ],
    ids=str,
)
def test_the_last_block_computes_only_the_tokens_that_are_read(samples, index, times):
    def forward(m, x):
        return m.head(m.last(m.first(x), m.mask)[:, index])

    parts = {"first": encoder(), "last": encoder(norm_first=samples > 1), "head": nn.Linear(32, 3)}
    network = Lambda(forward, **parts, mask=nn.Parameter(torch.randn(37, 37)))
    x = torch.randn(samples, 37, 32)
    fast = cocolab.compile(network, x)
    assert_matches(fast(x), network(x))
    assert outputs_of(fast, "attention") == [f"float32[1, 32, {samples}, {n}]" for n in (37, times)]
    assert "torch" not in kernels_of(fast)


def test_a_class_token_in_int8_is_near_float32_at_any_batch():
    layer = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)
    network, x = Lambda(lambda m, x: m.layer(x)[:, 0], layer=layer), torch.randn(35, 20, 32)
    fast = cocolab.compile(network, x[:1], precision="int8", data=x[3:])
    rows = fast.explain()
    assert set(rows.precision[rows.op == "linear"]) == {"int8"}
    for found in (fast(x[:3]), torch.cat([fast(sample[None]) for sample in x[:3]])):
        assert found.dist(network(x[:3])) < 0.02 * found.norm()


def test_tokens_that_another_reader_wants_are_still_computed():
    def forward(m, x):
        y = m.layer(x)
        z = functional.scaled_dot_product_attention(y, y, y) * m.table
        w = m.layer(y).tanh()
        return z[:, 2], w[:, 0], w[:, 1], m.layer(x + 1)[0], y, m.layer(-x).flatten(0, 1)[11:13]

    network = Lambda(forward, layer=nn.Linear(6, 6), table=nn.Parameter(torch.randn(12, 6)))
    x = torch.randn(2, 12, 6)
    fast = cocolab.compile(network, x)
    assert_all_match(fast(x), network(x))
    assert outputs_of(fast, "attention") == ["float32[1, 6, 2, 1]"]


@pytest.mark.parametrize("hides", [False, True])
def test_a_vision_transformer_needs_no_torch_nor_a_mask_that_hides_nothing(hides):
    seen = torch.arange(145) >= hides

    def forward(m, x):
        x = torch.cat([m.first, m.patches(x).flatten(2).transpose(1, 2)], 1)
        y = m.layer(x)
        return functional.scaled_dot_product_attention(y, y, y, seen.expand(1, 145, 145))

    layers = {"patches": nn.Conv2d(3, 8, 2, 2), "layer": nn.Linear(8, 8)}
    network = Lambda(forward, **layers, first=nn.Parameter(torch.randn(1, 1, 8)))
    kernels = checked(network, torch.randn(1, 3, 24, 24))
    assert hides or not kernels & {"torch", "loop"}


@pytest.mark.filterwarnings("ignore")
def test_an_encoder_layer_from_onnx_has_kernels(tmp_path):
    layer, x = encoder(), torch.randn(1, 20, 32)
    torch.onnx.export(layer, (x,), tmp_path / "layer.onnx", dynamo=True, verbose=False)
    fast = cocolab.compile(tmp_path / "layer.onnx", x)
    assert_matches(fast(x), layer(x))
    assert {"block", "attention", "normalise"} <= kernels_of(fast)


@pytest.mark.parametrize("flag", ["fast_math", "vectorize", "fuse", "simplify"])
def test_each_switch_leaves_the_answer(flag):
    assert "block" in checked(encoder(), torch.randn(1, 9, 32), **{flag: False})


@needs_emulator
def test_a_gru_and_an_encoder_in_neon_give_torchs_answer_under_emulation(tmp_path):
    parts = {"gru": with_blocks(nn.GRU(32, 32, batch_first=True), keep=0.3), "encoder": encoder()}
    network = Lambda(lambda m, x: m.encoder(m.gru(x, x[:, :1])[0]), **parts)
    x = torch.randn(1, 19, 32)
    plan = cocolab.compile(network, x, target="neon").build.plan
    assert_matches(run_emulated(plan, x, tmp_path), network(x))


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_batch_goes_through_torchs_decoder_without_a_copy_for_each_move(batch_first):
    layer = nn.TransformerDecoderLayer(16, 2, 32, batch_first=batch_first, norm_first=True).eval()
    shapes = [(3, 7, 16), (3, 3, 16)] if batch_first else [(7, 3, 16), (3, 3, 16)]
    inputs = tuple(map(torch.randn, shapes))
    fast = cocolab.compile(layer, inputs)
    assert_matches(fast(*inputs), layer(*inputs))
    # Two inputs, the result, and what attention reads of an input that torch turned time first.
    assert list(fast.explain().kernel).count("move") <= (5 if batch_first else 9)


def test_a_linear_layer_on_swapped_tokens_gives_them_in_order():
    def forward(m, x):
        y = m.layer(m.layer(x).transpose(0, 1))
        return y, y.softmax(-1), m.layer(y.flatten(0, 1))[2:], y * m.layer(x.transpose(0, 1))

    checked(Lambda(forward, layer=nn.Linear(6, 6)), torch.randn(3, 5, 6), simplify=False)


@pytest.mark.parametrize("axis", [-1, 1])
def test_llamas_norm_and_repeated_keys_need_no_torch(axis):
    def forward(m, x):
        x = m.scale * (x * torch.rsqrt(x.pow(2).mean(axis, keepdim=True) + 0.5))
        q, *shared = m.layer(x).view(2, 9, 8, 4).transpose(1, 2).split([4, 2, 2], 1)
        k, v = (each[:, :, None].expand(2, 2, 2, 9, 4).reshape(2, 4, 9, 4) for each in shared)
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    network = Lambda(forward, layer=nn.Linear(9, 32), scale=nn.Parameter(torch.randn(9)))
    kernels = checked(network, torch.randn(2, 9, 9))
    assert "torch" not in kernels
    assert ("normalise" in kernels) == (axis == -1)  # over time it is no RMSNorm


@pytest.mark.parametrize("filling", [-math.inf, torch.finfo().min, -2.0])
def test_attention_with_unbind_and_masked_fill_is_found(filling):
    def forward(m, x, hidden):
        q, k, v = m.layer(x).view(2, 9, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)
        return ((q * 3) @ (k / 5).mT / 2).masked_fill(hidden, filling).softmax(-1) @ v

    hidden = torch.rand(9, 9) < 0.4
    hidden[4] = True
    kernels = checked(Lambda(forward, layer=nn.Linear(8, 24)), torch.randn(2, 9, 8), hidden)
    assert "torch" not in kernels


@pytest.mark.parametrize(("filling", "junk"), [(-math.inf, math.nan), (-1e9, math.inf)])
def test_masked_fill_hides_whatever_the_padded_keys_hold(filling, junk):
    def forward(_, q, k, v, pad):
        return (q @ k.mT / 2).masked_fill(pad, filling).softmax(-1) @ v

    (q, k, v), pad = torch.randn(3, 2, 2, 9, 4), (torch.arange(9) >= 6).view(1, 1, 1, 9)
    wanted = forward(None, q, k, v, pad)
    fast = cocolab.compile(Lambda(forward), (q, k, v, pad))
    k[:, :, 6:] = junk
    assert "attention" in kernels_of(fast)
    assert_matches(fast(q, k, v, pad), wanted)


def test_a_causal_mask_hides_a_later_nan_and_an_added_mask_does_not():
    (q, k, v), mask = torch.randn(3, 1, 2, 9, 4), torch.full((9, 9), -math.inf).triu(1)
    causal = Lambda(lambda _, *qkv: functional.scaled_dot_product_attention(*qkv, is_causal=True))
    added = Lambda(lambda _, q, k, v: (q @ k.mT + mask).softmax(-1) @ v)
    compiled = [cocolab.compile(model, (q, k, v)) for model in (causal, added)]
    wanted = causal(q, k, v)
    k[:, :, -1] = wanted[:, :, -1] = math.nan
    assert_matches(compiled[0](q, k, v), wanted)
    assert compiled[1](q, k, v).isnan().all()


def test_a_convnext_block_stays_in_its_tiles():
    def forward(m, x):
        x = m.first(x)
        y = m.mlp(m.first(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return m.first(x + y), y

    mlp = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
    network = Lambda(forward, first=nn.Conv2d(8, 8, 3, padding=1), mlp=mlp)
    assert not checked(network, torch.randn(1, 8, 8, 8)) & {"move", "view", "torch"}
    checked(network, torch.randn(3, 8, 5, 7))


@pytest.mark.parametrize("samples", [1, 3, 8, 16])
def test_a_softmax_over_channels_stays_in_its_tiles(samples):
    x = torch.randn(samples, 3, 9, 11)
    network = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Softmax(1)).eval()
    assert checked(network, x) == {"dense", "normalise"}
    assert checked(network[1], x) == {"normalise"}


def test_causal_1d_convolutions_need_no_torch():
    def forward(m, x):
        y = m.cropped(x)[:, :, :-4].contiguous().relu()
        return torch.cat([m.padded(functional.pad(y, (2, 0))), y[:, 2:5]], 1)

    layers = {"cropped": nn.Conv1d(8, 8, 3, padding=4, dilation=2), "padded": nn.Conv1d(8, 6, 3)}
    assert "torch" not in checked(Lambda(forward, **layers), torch.randn(1, 8, 30))
