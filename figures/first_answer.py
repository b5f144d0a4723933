"""Print how soon a new Python process has an exported network's first answer.

python -m figures.first_answer [NETWORK ...]
"""

import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch

import cocolab
from cocolab.zoo import describe

NETWORKS = ("fashion-vgg", "resnet50", "google/vit-base-patch16-224")
PROCESSES = 9
PROGRAM = """
import time, numpy, network
start = time.perf_counter()
run = network.load()
loaded = time.perf_counter()
run(numpy.fromfile("network_input_0.raw", "float32").reshape(run.inputs[0].shape))
print(loaded - start, time.perf_counter() - loaded)
"""


def export(name: str, folder: Path) -> None:
    model = cocolab.load_model(name)
    cocolab.compile(model, torch.rand(1, *describe(model).input_shape)).export(folder)
    subprocess.run(["make", "--silent"], cwd=folder, check=True)


def seconds_of_one_process(folder: Path) -> tuple[float, ...]:
    """From the start of the process to its end, and of that, `load` and the first call."""
    start = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=folder)
    return time.perf_counter() - start, *map(float, printed.split())


def report(name: str, folder: Path) -> None:
    wholes, loads, calls = zip(
        *(seconds_of_one_process(folder) for _ in range(PROCESSES)), strict=True
    )
    whole, load, call = map(statistics.median, (wholes, loads, calls))
    megabytes = (folder / "network.weights").stat().st_size / 1e6
    print(
        f"{name}, {megabytes:.0f} MB: {whole:.2f} s, at worst {max(wholes):.2f} s; "
        f"load {1e3 * load:.0f} ms, first call {1e3 * call:.0f} ms"
    )


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*untrained")
    for network in sys.argv[1:] or NETWORKS:
        with tempfile.TemporaryDirectory() as temporary:
            export(network, Path(temporary))
            report(network, Path(temporary))
