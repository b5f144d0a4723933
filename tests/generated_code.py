"""Records all that the compiler and the pruner make of the zoo, to show that a refactor keeps it.

    python -m tests.generated_code before.json            # on the old commit
    python -m tests.generated_code after.json before.json  # on the new one, and compare

The digests depend on the processor and on torch's version, so none is kept in the repository.
"""

import argparse
import hashlib
import json
import sys
import warnings
from dataclasses import replace
from functools import cache
from itertools import cycle
from pathlib import Path

import torch

import cocolab
from cocolab.compiler.flags import Flags
from cocolab.compiler.opencl.launch import Launch, Table
from cocolab.compiler.passes.quantise.ranges import NO_RANGES
from cocolab.compiler.stages import build
from cocolab.graph import capture
from cocolab.kernels.jit.machine_code import module_of
from cocolab.tuning import without_records

SMALL = {
    "fashion-vgg": (1, 1, 28, 28),
    "cifar-resnet": (1, 3, 32, 32),
    "digits-gru": (1, 20, 40),
}
LARGE = {
    "fashion-resnet": (1, 1, 28, 28),
    "cifar-vgg": (1, 3, 32, 32),
    "mobilenet-v2": (1, 3, 224, 224),
    "resnet18": (1, 3, 224, 224),
    "resnet50": (1, 3, 112, 112),
    "vgg16-convs": (1, 3, 64, 64),
    "mobilenet-v2-cifar": (1, 3, 32, 32),
    "resnet18-cifar": (1, 3, 32, 32),
    "resnet50-cifar": (1, 3, 32, 32),
    "vgg16-cifar": (1, 3, 32, 32),
}
STORAGES = "auto", "fkw", "block", "csr", "dense"
SWITCHES = "reorder", "reuse_loads", "fuse", "simplify", "fast_math"
SCHEMES = "block", "punched", "column", "unstructured", "filter", "channel"
COLUMNS = "name", "op", "kernel", "precision", "fused", "output", "flops", "bytes", "steps"
RECIPE = cocolab.Recipe(connectivity=2, pointwise=4)


def digest(*parts):
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(part.tobytes() if hasattr(part, "tobytes") else str(part).encode())
    return hashed.hexdigest()[:16]


@cache
def ir_of(kernel, target):
    return digest(module_of({"kernel": kernel}, target))


def of_build(built):
    plan = built.runs
    rows = [[getattr(row, column) for column in COLUMNS] for row in built.rows]
    record = {"explain": digest(rows), "layers": digest(*built.layers)}
    if launches := [action for action in plan.actions if isinstance(action, Launch)]:
        given = [value for launch in launches for value in launch.arguments.values()]
        return record | {
            "source": digest(*(launch.source for launch in launches)),
            "work-items": digest([(launch.items, launch.group) for launch in launches]),
            "tables": digest(*(each.array for each in given if isinstance(each, Table))),
        }
    return record | {
        "IR": digest(*(ir_of(kernel, plan.target) for kernel in plan.kernels)),
        "plan": digest(plan.steps, plan.constants, plan.arena_bytes, plan.scratch_bytes),
    }


def of_masks(model):
    return {"masks": digest(*(mask.numpy() for mask in cocolab.masks(model).values()))}


def records(name, shape):
    torch.manual_seed(0)
    model, x = cocolab.load_model(name), torch.randn(shape)
    data = torch.randn(4, *shape[1:])
    pruned = cocolab.prune(model, RECIPE, method="magnitude", example=x)
    yield "magnitude", of_masks(pruned)
    yield "dense network", of_build(build(capture(model, x), Flags(threads=2, target="avx2")))
    graph, usual = capture(pruned, x), Flags(threads=2)
    int8 = cocolab.compile(pruned, x, threads=2, target="neon-dot", precision="int8", data=data)
    floats = cycle(["avx2", "avx512", "neon"])
    integers = cycle(["avx512-vnni", "avx2", "neon-dot"])
    for storage in STORAGES:
        for flags in (
            replace(usual, target=next(floats)),
            replace(int8.flags, target=next(integers)),
            replace(usual, target="opencl"),
            replace(usual, target="opencl", precision="float16"),
        ):
            ranges = int8._variants.ranges if flags.precision == "int8" else NO_RANGES
            built = build(graph, replace(flags, storage=storage), ranges=ranges)
            yield f"{storage} {flags.precision} {flags.target}", of_build(built)
    if name not in SMALL:
        return
    for switch in SWITCHES:
        yield f"no {switch}", of_build(build(graph, replace(usual, **{switch: False})))
    for scheme in SCHEMES:
        other = cocolab.prune(model, RECIPE, method="magnitude", example=x, scheme=scheme)
        yield scheme, of_masks(other) | of_build(build(capture(other, x), usual))
    yield "calibrate", of_masks(cocolab.prune(model, RECIPE, data=data))
    yield "admm", of_masks(cocolab.prune(model, RECIPE, data=data, method="admm", epochs=2))
    spread = replace(RECIPE, allocation="global")
    yield "global", of_masks(cocolab.prune(model, spread, data=data))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("earlier", type=Path, nargs="?")
    parser.add_argument("--only", nargs="+", default=[*SMALL, *LARGE], choices=[*SMALL, *LARGE])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with without_records():
        found = {
            f"{name}, {case}: {what}": value
            for name in options.only
            for case, record in records(name, (SMALL | LARGE)[name])
            for what, value in record.items()
        }
    options.out.write_text(json.dumps(found, indent=1))
    if options.earlier:
        earlier = json.loads(options.earlier.read_text())
        changed = [key for key in found if found[key] != earlier.get(key)]
        print(*changed, f"{len(changed)} of {len(found)} records differ.", sep="\n")
        sys.exit(bool(changed))


if __name__ == "__main__":
    main()
