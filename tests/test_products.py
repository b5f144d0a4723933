import pytest
import torch

from cocolab.support.products import product

FACTORS = {
    "matrices": lambda x: (x(160, 200), x(200, 150)),
    "transposed": lambda x: (x(200, 160).T, x(150, 200).T),
    "slices": lambda x: (x(160, 230)[:, 30:], x(200, 300)[:, ::2]),
    "rows on several axes": lambda x: (x(2, 4, 20, 200), x(200, 150)),
    "stacks": lambda x: (x(2, 160, 200), x(2, 200, 150)),
    "a matrix and a stack": lambda x: (x(160, 200), x(2, 200, 150)),
    "a stack of one": lambda x: (x(1, 160, 200), x(1, 200, 150)),
    "repeated": lambda x: (x(1, 160, 200), x(2, 200, 1).expand(-1, -1, 150)),
    "a vector": lambda x: (x(160, 200), x(200)),
}


@pytest.mark.parametrize("onednn", [True, False])
@pytest.mark.parametrize("name", FACTORS)
def test_a_product_and_its_gradients_are_torchs(name, onednn, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
    factors = FACTORS[name](lambda *shape: torch.randn(shape, requires_grad=True))
    results = product(*factors), torch.matmul(*factors)
    direction = torch.randn_like(results[1])
    found, expected = ((y, *torch.autograd.grad(y, factors, direction)) for y in results)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)
