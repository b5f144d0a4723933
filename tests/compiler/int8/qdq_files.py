"""A small network with all that QDQ files have, and ONNX Runtime to round it and to run it."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime import quantization
from torch import nn
from torch.nn import functional

import cocolab
from cocolab.graph.operators import WEIGHTED


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, 2, 1)
        self.first, self.second = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.left, self.right = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 4, 1)
        self.last, self.head = nn.Conv2d(12, 16, 1), nn.Linear(16, 10)

    def forward(self, x):
        x = functional.max_pool2d(self.stem(x).relu(), 3, 2, 1)
        x = (self.second(self.first(x).relu()) + x).relu()
        x = functional.relu6(self.depthwise(x))
        x = self.last(torch.cat([self.left(x), self.right(x).relu()], 1)).relu()
        return self.head(functional.adaptive_avg_pool2d(x, 1).flatten(1))


def mixed():
    torch.manual_seed(0)
    model = Mixed().eval()
    for layer in model.children():  # so that each passes on its signal, by channels of all sizes
        nn.init.kaiming_normal_(layer.weight)
        layer.weight.data.transpose(0, -1).mul_(torch.logspace(-0.5, 0.3, len(layer.weight)))
    return model


def pictures(count=16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(count, 3, 32, 32, generator=generator)
    return noise + torch.randn(count, 3, 1, 1, generator=generator)


def quantised(model, inputs, folder, **options):
    """The path of a QDQ file, as ONNX Runtime's own tool writes it."""
    cocolab.simplify(model, inputs[:1]).to_onnx(folder / "float.onnx")
    name = onnx.load(folder / "float.onnx").graph.input[0].name
    feeds = iter([{name: inputs.numpy()}])
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    quantization.quantize_static(folder / "float.onnx", folder / "qdq.onnx", reader, **options)
    return folder / "qdq.onnx"


def by_onnxruntime(path, x):
    """The file's answer, operator by operator. Its integer kernels saturate without VNNI."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])


def one_by_one(network, x):
    return torch.cat([network(each) for each in x.split(1)])


def assert_same_but_for_ties(found, wanted):
    """Most samples meet no tie, and agree in every output. The others are a step or so off."""
    errors = (found - wanted).flatten(1).abs().amax(dim=1) / wanted.abs().max()
    assert np.median(errors) < 1e-5
    assert errors.max() < 0.02


def precisions(fast):
    rows = fast.explain()
    return rows[rows.op.isin(WEIGHTED)].precision.tolist()
