"""ONNX's own test of each operator. `python -m tests.graph.onnx.node_cases` prints the score."""

import re
import warnings
from collections import Counter
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx
import torch
from onnx.backend.test.case import node as node_tests
from torch.utils import _pytree as pytree

from cocolab import simplify
from cocolab.errors import Error, InputError
from cocolab.graph.calls import onnx_calls, torch_calls
from cocolab.graph.calls.onnx_protos import node_protos, tensor_of, tensor_proto
from cocolab.graph.node import refs_in
from cocolab.graph.onnx.reading import read_onnx
from cocolab.graph.onnx.survey import every_node
from cocolab.graph.to_onnx.export import as_model


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    inputs: list
    expected: list
    rtol: float
    atol: float

    @property
    def is_random(self):
        """Whether the expected values are one draw of numpy's, so that only their type counts."""
        drawn = {f"onnx.{node.op_type}" for node in every_node(self.model.graph.node)}
        if "onnx.Dropout" in drawn:
            return "training" in self.name and "zero_ratio" not in self.name
        return bool(drawn & onnx_calls.RANDOM)


@cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some overflow on purpose
        collected = node_tests.collect_testcases(None)
    return [
        Case(case.name, case.model, list(inputs), list(expected), case.rtol, _atol(case))
        for case in collected
        for inputs, expected in case.data_sets
    ]


def _atol(case):
    if re.match(r"test_logsoftmax_small_log_probability_.*_expanded", case.name):
        # These nodes round 1 + tiny to 1, in any runtime, but it expects the exact logarithm.
        return float(np.finfo(case.data_sets[0][0][0].dtype).eps)
    return case.atol


def as_tensor(value):
    if not isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.from_array(np.asarray(value))
    return tensor_of(value)


def run_model(model, inputs):
    """The model's outputs for these arrays, node by node through the references."""
    graph = read_onnx(model)
    names = [source.name for source in graph.inputs]
    values = graph.constants | dict(zip(names, map(as_tensor, inputs), strict=True))
    for node in graph.nodes:
        run = onnx_calls.run if node.op.startswith("onnx.") else torch_calls.run
        values[node.name] = run(node, [values[name] for name in node.inputs])
    return [values[name] for name in refs_in(graph.result)]


def run_bound(model, inputs):
    """The same, once the shapes are worked out and the operators recognised."""
    return pytree.tree_leaves(read_onnx(model)(*map(as_tensor, inputs)))


def run_simplified(model, inputs):
    """The same for a model as people deploy it, simplified and exported.

    Its first input is data of any size, and the others are constants.
    """
    deployed = onnx.ModelProto()
    deployed.CopyFrom(model)
    read_onnx(model)  # to refuse what it cannot take
    for declared, value in list(zip(deployed.graph.input, inputs, strict=True))[1:]:
        deployed.graph.initializer.append(tensor_proto(declared.name, as_tensor(value)))
    for declared in deployed.graph.input[:1]:
        for axis, side in enumerate(declared.type.tensor_type.shape.dim):
            side.dim_param = f"side{axis}"
    exported = as_model(simplify(read_onnx(deployed), fast_math=True))
    onnx.checker.check_model(exported)
    return run_bound(exported, inputs[:1])


def rewritten(model):
    """The model with each of its nodes read, and written again by `node_proto`."""
    graph, written = read_onnx(model), onnx.ModelProto()
    written.CopyFrom(model)
    for emptied in ("node", "initializer", "sparse_initializer", "value_info"):
        written.graph.ClearField(emptied)
    written.graph.initializer.extend(tensor_proto(*item) for item in graph.constants.items())
    written.graph.node.extend(node_protos(graph.nodes, lambda name: name.removeprefix("%")))
    return written


def check(case, run=run_bound):
    """None if the case passes, and the reason if it is refused. Anything else raises."""
    try:
        results = run(case.model, case.inputs)
    except InputError as error:
        if "not supported" not in str(error) and "only" not in str(error):
            raise
        return str(error)
    for result, expected in zip(results, map(as_tensor, case.expected), strict=True):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        if not expected.is_floating_point():
            assert case.is_random or result.tolist() == expected.tolist()
        elif not case.is_random:
            # The cases' 1e-3 is less than two steps of a 16-bit float.
            rtol = max(case.rtol, 2 * torch.finfo(expected.dtype).eps)
            atol = max(case.atol, _rounding_noise(expected))
            torch.testing.assert_close(result, expected, rtol=rtol, atol=atol, equal_nan=True)
    return None


def _rounding_noise(expected):
    """A tail such as GELU(-4) is a difference of numbers near the largest, rounded as those are.

    Which way depends on the processor. The cap keeps one huge value from excusing all the others.
    """
    if expected.dtype != torch.float32 or not expected.numel():
        return 0.0
    return 2 * torch.finfo().eps * min(float(expected.nan_to_num().abs().max()), 16)


def main():
    passed, reasons, wrong = 0, Counter(), []
    for case in cases():
        try:
            reason = check(case) or check(case, run_simplified)
        except (AssertionError, Error) as error:
            wrong.append(f"{case.name}: {' '.join(str(error).split())[:200]}")
            continue
        if reason is None:
            passed += 1
        else:  # without the names and counts that differ from case to case
            reasons[re.sub(r"^.*?: (?=ONNX)|^.*?'.*?' | \(\d+\)", "", reason)] += 1
    print(
        f"{len(onnx_calls.REFERENCES)} operators, {len(cases())} cases of onnx {onnx.__version__}"
    )
    print(f"{passed} pass, {reasons.total()} are refused, {len(wrong)} are wrong")
    print(*(f"{count:5}  {reason}" for reason, count in reasons.most_common()), *wrong, sep="\n")


if __name__ == "__main__":
    main()
