"""Products of two computed tensors, against torch."""

import random

import torch
from torch import nn

import cocolab
from tests.support import Lambda, assert_all_match, assert_matches, kernels_of, on_one_target_each


@on_one_target_each(3)
def test_random_products(seed, target):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rows, terms, cols = (rng.choice([1, 5, 17, 70, 400]) for _ in range(3))
    left, right = torch.randn(2, 1, rows, terms), torch.randn(3, terms, cols)

    def forward(_, a, b, a_turned, b_turned):
        vector = b[0, :, 0]
        return a @ b, a_turned.mT @ b[0], a @ b_turned.mT, a @ vector, vector @ b, vector @ vector

    inputs = left, right, left.mT.contiguous(), right.mT.contiguous()
    fast = cocolab.compile(Lambda(forward), inputs, target=target, threads=rng.choice([1, 3]))
    assert "torch" not in kernels_of(fast)
    assert_all_match(fast(*inputs), forward(None, *inputs))


def test_a_long_product_keeps_its_digits():
    a, b = torch.full((3, 200_000), 0.1), torch.ones(200_000, 2)
    fast = cocolab.compile(Lambda(lambda _, a, b: a @ b), (a, b))
    assert_matches(fast(a, b), torch.full((3, 2), 20_000.0))


def test_attention_that_returns_its_weights_needs_no_torch():
    layer, x = nn.MultiheadAttention(16, 2, batch_first=True).eval(), torch.randn(2, 9, 16)
    fast = cocolab.compile(layer, (x, x, x))
    assert "torch" not in kernels_of(fast)
    assert_all_match(fast(x, x, x), layer(x, x, x))
