"""Drawings, read back as XML."""

import random
import re
import time
from itertools import combinations
from xml.etree import ElementTree

import pytest
import torch

from cocolab.graph import Graph
from cocolab.graph.drawing.svg import svg_of
from cocolab.graph.inputs import Free, Input, declared_types
from cocolab.graph.node import Node, Ref, TensorType

SVG = "{http://www.w3.org/2000/svg}"


def graph_of(nodes, constants=None, types=None, result=None, source="%x"):
    inputs = (Input(source, (Free("batch"), 3), torch.float32),)
    known = dict.fromkeys([source, *(node.name for node in nodes)], declared_types(inputs)[0])
    result = Ref(nodes[-1].name) if result is None else result
    return Graph(
        inputs, nodes, constants or {}, ((Ref(source),), {}), result, known | (types or {})
    )


def chain(length):
    names = ["%x", *(f"%n{number}" for number in range(length))]
    return graph_of([Node(name, "neg", (names[n],)) for n, name in enumerate(names[1:])])


def tangle(seed, size=40):
    rng, names, nodes = random.Random(seed), ["%x"], []
    for number in range(size):
        reads = tuple(rng.choices(names[-12:], k=rng.choice([1, 2, 2, 3])))
        layer = "block." * rng.randrange(4)
        nodes.append(Node(f"%n{number}", "aten.stack.default", reads, layer=layer))
        names.append(nodes[-1].name)
    return graph_of(nodes)


def boxes(svg, kind=None):
    groups = ElementTree.fromstring(svg).iterfind(f"{SVG}g[@class]")
    return [group for group in groups if kind in (None, group.get("class"))]


def words(svg, kind=None):
    return [["".join(t.itertext()) for t in box.iterfind(f"{SVG}text")] for box in boxes(svg, kind)]


def rectangles(svg):
    sides = ("x", "y", "width", "height")
    found = ([float(box.find(f"{SVG}rect").get(side)) for side in sides] for box in boxes(svg))
    return [(x, y, x + width, y + height) for x, y, width, height in found]


def arrows(svg):
    """Points along each solid line."""
    for path in ElementTree.fromstring(svg).iter(f"{SVG}path"):
        points = []
        for command, numbers in re.findall(r"([MVC])([-\d., ]+)", path.get("d")):
            n = [float(number) for number in re.split("[, ]", numbers)]
            x, y = points[-1] if points else n
            xs, ys = (
                ([x, *n[::2]], [y, *n[1::2]]) if command == "C" else ([x] * 4, [y, y, *n[-1:] * 2])
            )
            for t in (step / 12 for step in range(13)):
                shares = [(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3]
                points.append([sum(map(float.__mul__, shares, along)) for along in (xs, ys)])
        if not path.get("stroke-dasharray"):
            yield points


def test_a_box_tells_the_operator_its_constants_name_type_and_layer():
    nodes = [
        Node("%a", "linear", ("%x", "w", "b"), layer="head.fc"),
        Node("%b", "sub", ("half", "%a")),
        Node("%c", "clamp", ("%b",), {"clamp": (0, torch.inf)}),
        Node.call("%d", "aten.softmax.int", {"input": Ref("%c"), "dim": -1}),
    ]
    constants = {"w": torch.ones(3, 3), "b": torch.ones(3), "half": torch.tensor(0.5)}
    assert words(graph_of(nodes, constants)._repr_svg_()) == [
        ["input x", "float32[batch, 3]"],
        ["linear 3x3 + bias", "a [batch, 3]", "in head.fc"],
        ["sub (0.5, •)", "b [batch, 3]"],
        ["relu", "c [batch, 3]"],
        ["softmax dim=-1", "d [batch, 3]"],
        ["output"],
    ]


def test_types_may_be_unknown_or_lists_and_an_output_may_be_no_node():
    nodes = [Node("%a", "onnx.Loop", ("%x",)), Node("%b", "onnx.Split", ("%a",))]
    types = {"%a": None, "%b": [TensorType((2,), torch.int64), None]}
    graph = graph_of(nodes, {"k": torch.tensor([1, 2])}, types, (Ref("%b"), Ref("k"), Ref("%x")))
    svg = svg_of(graph)
    assert words(svg, "node") == [["Loop", "a ?"], ["Split", "b (int64[2], ?)"]]
    assert ["constant [1, 2]", "k int64[2]"] in words(svg, "end")
    assert len(list(arrows(svg))) == 5


def test_names_from_a_file_stay_text():
    name = '<script>&"\x00\x1b\ud800'
    svg = svg_of(graph_of([Node("%a", "neg", (name,), layer=name + "x" * 5000)], source=name))
    assert words(svg.encode())[0][0] == 'input <script>&"\\x00\\x1b\\ud800'
    assert "<script" not in svg
    assert int(ElementTree.fromstring(svg).get("width")) < 400


@pytest.mark.parametrize("seed", range(4))
def test_boxes_keep_apart_and_no_arrow_runs_through_one(seed):
    graph = tangle(seed)
    svg = svg_of(graph)
    placed, lines = rectangles(svg), list(arrows(svg))
    assert len(lines) == sum(len(node.inputs) for node in graph.nodes) + 1
    for a, b in combinations(placed, 2):
        assert a[2] < b[0] or b[2] < a[0] or a[3] < b[1] or b[3] < a[1]
    left, top, width, height = map(float, ElementTree.fromstring(svg).get("viewBox").split())
    for x, y in {tuple(point) for line in lines for point in line}:
        assert left < x < left + width and top < y < top + height
        assert not any(x0 < x < x1 and y0 + 0.2 < y < y1 - 0.2 for x0, y0, x1, y1 in placed)


def test_branches_that_are_listed_crosswise_are_drawn_straight_and_in_operand_order():
    reads = {"%b": "%x", "%a": "%x", "%aa": "%a", "%bb": "%b"}
    nodes = [Node(name, "neg", (source,)) for name, source in reads.items()]
    svg = svg_of(graph_of([*nodes, Node("%y", "sub", ("%aa", "%bb"))]))
    b, a, aa, bb = ((x0 + x1) / 2 for x0, _, x1, _ in rectangles(svg)[1:5])
    assert a < b
    assert (a, b) == pytest.approx((aa, bb), abs=0.2)


def test_a_change_is_shown_with_its_neighbours():
    svg = svg_of(chain(30), removed=["%n9"], added=["%n10"], around=["%n9", "%n10"], reach=1)
    shown = {
        kind: [box[1].split()[0] for box in words(svg, kind)] for kind in (None, "removed", "added")
    }
    assert shown == {None: ["n8", "n9", "n10", "n11"], "removed": ["n9"], "added": ["n10"]}
    assert "4 of 30 nodes" in svg
    assert svg.count("stroke-dasharray") == 2


@pytest.mark.parametrize("wide", [False, True])
def test_of_a_huge_graph_it_draws_a_part_and_says_so(wide):
    graph = chain(10_000)
    if wide:
        nodes = [Node(node.name, "neg", ("%x",)) for node in graph.nodes[1:]]
        graph = graph_of([*nodes, Node("%y", "concat", tuple(n.name for n in nodes), {"axis": 0})])
    started = time.process_time()
    top, end = svg_of(graph), svg_of(graph, around=[graph.nodes[-1].name], most=20)
    assert time.process_time() - started < 2
    assert "The first 149 of 10,000 nodes" in top
    assert "20 of 10,000 nodes" in end and ["output"] in words(end)
    assert len(top) + len(end) < 300_000
