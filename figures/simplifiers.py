"""Print the nodes and FLOPs that cocolab, onnxsim and onnxslim leave, and how time grows.

    python -m figures.simplifiers [MODEL.onnx ...]

By default it takes exports of the zoo and of a transformer encoder, and the models in
`$COCOLAB_DATA/onnx-apps`. Every result is run by ONNX Runtime and checked against its source.
"""

import os
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import onnxsim
import onnxslim
import torch
from onnx import helper, numpy_helper
from torch import nn

import cocolab
from cocolab.explore.rewrites.examples import example_of
from cocolab.explore.rewrites.report import operators_in
from cocolab.graph.onnx.reading import read_onnx
from cocolab.graph.pytorch.tracing import quietly
from cocolab.graph.to_onnx.export import as_model
from cocolab.measure.agreement import check_answer
from cocolab.zoo import describe

SIMPLIFIERS = {
    "onnxsim": lambda path: onnxsim.simplify(onnx.load(path))[0],
    "onnxslim": lambda path: onnxslim.slim(onnx.load(path)),
    "cocolab": lambda path: as_model(cocolab.simplify(path, fast_math=True)),
    "cocolab, exact": lambda path: as_model(cocolab.simplify(path)),
}


def encoder(layers: int = 4, width: int = 128) -> nn.Module:
    layer = nn.TransformerEncoderLayer(width, 4, 2 * width, activation="gelu", batch_first=True)
    network = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
    for tensor in network.parameters():  # its layers start as copies, with biases of zero
        tensor.data += 0.05 * torch.randn_like(tensor)
    return network.eval()


def export(network: nn.Module, example: torch.Tensor, path: Path, *, dynamo: bool) -> Path:
    """With a free batch, and with none of the exporter's own optimisation."""
    options = {"optimize": False, "dynamic_shapes": ({0: "batch"},), "verbose": False}
    if not dynamo:
        options = {"do_constant_folding": False, "dynamic_axes": {"x": {0: "batch"}}}
    with quietly():
        torch.onnx.export(network, (example,), path, dynamo=dynamo, input_names=["x"], **options)
    return path


def usual_models(folder: Path) -> Iterator[Path]:
    yield from sorted(Path(os.environ.get("COCOLAB_DATA", folder), "onnx-apps").glob("*.onnx"))
    torch.manual_seed(0)
    networks = {"encoder": (encoder(), (32, 128))}
    for name in ("fashion-vgg", "vgg16-convs", "resnet18", "resnet50"):
        with warnings.catch_warnings(action="ignore"):  # that it is untrained
            network = cocolab.load_model(name)
        for norm in (part for part in network.modules() if isinstance(part, nn.BatchNorm2d)):
            norm.running_mean += 0.01 * torch.randn_like(norm.running_mean)
        networks[name] = network, describe(network).input_shape
    for name, (network, shape) in networks.items():
        for exporter in ("dynamo", "torchscript"):
            path = folder / f"{name}, {exporter}.onnx"
            yield export(network, torch.randn(2, *shape), path, dynamo=exporter == "dynamo")


def by_onnxruntime(model: onnx.ModelProto, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def measure(path: Path) -> dict[str, tuple[int, int]]:
    """Nodes and FLOPs for the source and each simplifier, all counted in one way."""
    example = example_of(path, None, None)
    inputs = {name[1:]: tensor.numpy() for name, tensor in example.inputs.items()}
    models = {"source": onnx.load(path)} | {name: f(path) for name, f in SIMPLIFIERS.items()}
    wanted, counts = by_onnxruntime(models["source"], inputs), {}
    for name, model in models.items():
        check_answer(f"{name} on {path.name}", by_onnxruntime(model, inputs), wanted)
        flops = read_onnx(model).bind(example.graph.input_types).flops
        counts[name] = operators_in(model).total(), flops
    return counts


def wasteful_chain(nodes: int) -> onnx.ModelProto:
    """Blocks of ten nodes, of which a product, a sum and a ReLU are needed."""
    random, steps, tensors = np.random.default_rng(0), [], {"one": np.float32(1)}
    for block in range(nodes // 10):
        x, (a, b, c, d, e, f, g, h, i) = f"x{block}", (f"{n}{block}" for n in "abcdefghi")
        tensors[f"w{block}"] = (random.standard_normal((8, 8)) / 40).astype(np.float32)
        steps += [
            *(("Transpose", [x], a), ("Relu", [a], b), ("Transpose", [b], c), ("Relu", [c], d)),
            *(("Mul", [d, "one"], e), ("MatMul", [e, f"w{block}"], f), ("Neg", [f], g)),
            *(("Identity", [x], h), ("Identity", [g], i), ("Sub", [h, i], f"x{block + 1}")),
        ]
    ends = (helper.make_tensor_value_info(x, 1, ["batch", 8]) for x in ("x0", steps[-1][2]))
    graph = helper.make_graph(
        [helper.make_node(op, reads, [result]) for op, reads, result in steps],
        "chain",
        *([end] for end in ends),
        [numpy_helper.from_array(np.asarray(tensor), name) for name, tensor in tensors.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def growth(folder: Path) -> None:
    print("\n| Nodes | Left | Rewrites | Seconds to read and simplify |\n|--:|--:|--:|--:|")
    for nodes in (2_500, 5_000, 10_000, 20_000, 40_000):
        onnx.save(wasteful_chain(nodes), folder / "chain.onnx")
        start = time.perf_counter()
        graph = cocolab.simplify(folder / "chain.onnx", fast_math=True)
        seconds = time.perf_counter() - start
        print(f"| {nodes:,} | {len(graph.nodes):,} | {len(graph.rewrites):,} | {seconds:.1f} |")


def main() -> None:
    print(", ".join(f"{name} {version(name)}" for name in ("onnxsim", "onnxslim", "torch")))
    print(f"| Model | Source | {' | '.join(SIMPLIFIERS)} | MFLOPs: best rival | cocolab |")
    print("|---|" + "--:|" * (len(SIMPLIFIERS) + 3))
    with tempfile.TemporaryDirectory() as folder:
        for path in map(Path, sys.argv[1:]) if sys.argv[1:] else usual_models(Path(folder)):
            counts = measure(path)
            flops = min(counts["onnxsim"][1], counts["onnxslim"][1]), counts["cocolab"][1]
            cells = [*(str(n) for n, _ in counts.values()), *(f"{n / 1e6:,.1f}" for n in flops)]
            print(f"| {path.stem} | {' | '.join(cells)} |", flush=True)
        if not sys.argv[1:]:
            growth(Path(folder))


if __name__ == "__main__":
    main()
