"""python to_mnn.py NETWORK.onnx NETWORK.mnn"""

import sys

import _tools  # MNN's converter itself. Its `mnnconvert` command reports usage over the network.

if __name__ == "__main__":
    source, result = sys.argv[1:]
    _tools.mnnconvert(["", "-f", "ONNX", "--modelFile", source, "--MNNModel", result])
