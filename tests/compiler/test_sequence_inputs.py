"""torch's recurrent and attention layers: how they are traced, and for which lengths."""

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

import cocolab
from cocolab.graph import TensorType, capture

RECURRENT = {
    "gru": lambda: nn.GRU(4, 6, 2, batch_first=True, bidirectional=True),
    "lstm": lambda: nn.LSTM(4, 6, 2, proj_size=3),
    "rnn_tanh": lambda: nn.RNN(4, 6, bias=False),
    "rnn_relu": lambda: nn.RNN(4, 6, nonlinearity="relu", batch_first=True),
}


class Calling(nn.Module):
    def __init__(self, layer, how):
        super().__init__()
        self.layer, self.how = layer, how
        self.eval()

    def forward(self, x):
        return self.how(self.layer, x)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_close(answer, expected):
    torch.testing.assert_close(answer, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", RECURRENT)
def test_a_recurrent_layer_is_one_node_of_any_length(kind, exports, tmp_path):
    model = RECURRENT[kind]().eval()
    fast = cocolab.compile(model, torch.randn(1, 1, 4), threads=1)
    fast.save(tmp_path / "model.coco")
    x = torch.randn(3, 7, 4)
    for network in (fast, cocolab.load(tmp_path / "model.coco", threads=1)):
        assert_close(network(x), model(x))
    assert len(exports) == 1
    graph = fast._variants.bind((TensorType.of(x),))
    (node,) = (node for node in graph.nodes if node.op == f"aten.{kind}.input")
    assert list(node.attrs) == [
        a.name for a in getattr(torch.ops.aten, kind).input._schema.arguments
    ]
    results = torch.utils._pytree.tree_leaves(model(x))
    assert list(graph.types[node.name]) == list(map(TensorType.of, results))


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_streaming(kind, exports, tmp_path):
    def zeros(batch):
        h = torch.zeros(2, batch, 6)
        return (h, h) if kind is nn.LSTM else h

    model, x = kind(4, 6, 2, batch_first=True).eval(), torch.randn(3, 6, 4)
    cocolab.compile(model, (x[:1, :1], zeros(1)), threads=1).save(tmp_path / "model.coco")
    fast, state, outputs = cocolab.load(tmp_path / "model.coco", threads=1), zeros(3), []
    for piece in x.split([1, 4, 1], dim=1):
        output, state = fast(piece, state)
        outputs.append(output)
    assert_close((torch.cat(outputs, 1), state), model(x))
    assert len(exports) == 1
    with pytest.raises(cocolab.Error, match="must agree"):
        fast(x, zeros(2))
    with pytest.raises(cocolab.Error, match="at least one step"):
        fast(x[:, :0], state)


def test_packed_sequences_are_refused():
    gru, x = nn.GRU(4, 6).eval(), torch.randn(5, 2, 4)
    with pytest.raises(cocolab.Error, match="PackedSequence"):
        cocolab.compile(gru, (rnn.pack_padded_sequence(x, [5, 3]),))
    packing = Calling(gru, lambda layer, x: layer(rnn.pack_padded_sequence(x, [5, 3]))[1])
    with pytest.raises(cocolab.Error, match="PackedSequence"):
        cocolab.compile(packing, x)


def test_an_encoder_is_made_of_ordinary_layers():
    def causally(layer, x):
        return layer(x, mask=torch.ones(5, 5, dtype=torch.bool).triu(1))

    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = Calling(nn.TransformerEncoder(layer, 1), causally), torch.randn(2, 5, 8)
    graph = capture(model, x)
    kinds = [node.op.removeprefix("aten.").partition(".")[0] for node in graph.nodes]
    assert list(map(kinds.count, ("linear", "layer_norm", "scaled_dot_product_attention"))) == [
        4,
        2,
        1,
    ]
    assert_close(graph(x), model(x))


@pytest.mark.parametrize("kept", [slice(0, 1), slice(0, 2)])
def test_attention_is_spelled_out_only_for_its_weights(kept):
    model = Calling(nn.MultiheadAttention(8, 2), lambda layer, x: layer(x, x, x)[kept])
    x = torch.randn(5, 2, 8)
    graph = capture(model, x)
    assert any("scaled_dot_product" in node.op for node in graph.nodes) == (kept.stop == 1)
    assert graph.flops == 2 * 10 * (4 * 8 * 8 + 2 * 5 * 8)
    assert_close(graph(x), model(x))
