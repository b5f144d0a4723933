"""A graph as text, and the interpreter that runs it."""

import weakref

import onnx.parser
import torch
from torch.nn import functional

from cocolab.course.listing import listing, traced
from cocolab.graph.interpreter import interpret, outputs_of
from cocolab.graph.onnx.reading import read_onnx

BRANCHING = """<ir_version: 8, opset_import: ["" : 17]>
g (float[N, 3] x, bool c) => (float[N, 3] y) {
    y = If(c) <then_branch = a () => (float[N, 3] p) { p = Relu(x) },
               else_branch = b () => (float[N, 3] q) { q = Neg(x) }>
}"""


def test_a_graph_prints_a_line_for_each_node():
    weight = torch.ones(4, 3, 3, 3)
    graph = traced(
        lambda x: (functional.conv2d(x, weight, stride=2) * 2).flatten().softmax(0), (1, 3, 5, 5)
    )
    assert str(graph).splitlines() == [
        "%x: float32[1, 3, 5, 5]",
        "%conv2d = conv2d(%x, const[4, 3, 3, 3], stride=(2, 2)): float32[1, 4, 2, 2]",
        "%mul = mul(%conv2d, 2): float32[1, 4, 2, 2]",
        "%flatten = reshape(%mul, shape=(16,)): float32[16]",
        "%softmax = aten.softmax.int(self=%flatten, dim=0): float32[16]",
        "return %softmax",
    ]
    assert listing(graph) == str(graph)


def test_an_unbound_graph_prints_its_free_sizes_and_its_branches():
    text = str(read_onnx(onnx.parser.parse_model(BRANCHING)))
    assert text.startswith("%x: float32[*, 3]\n%c: bool[]\n%y = onnx.If(cond=%c")
    assert "    then_branch():\n        %p = onnx.Relu(X=%x)\n        return %p\n" in text


def test_the_interpreter_frees_what_is_read_no_more_and_keeps_the_outputs():
    graph = traced(lambda x: (x, (y := x.sin()), y.cos().exp().neg()), (2,))
    x = torch.tensor([1.0, 2.0])
    results = []
    for _, _, result in interpret(graph, {"%x": x}):
        results.append(weakref.ref(result))
        assert all(earlier() is None for earlier in results[:-2])
    outputs = list(outputs_of(graph, {"%x": x}).values())
    torch.testing.assert_close(outputs, [x, x.sin(), -x.sin().cos().exp()])
