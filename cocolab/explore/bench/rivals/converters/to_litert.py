"""python to_litert.py NETWORK.pt2 NETWORK.tflite"""

import sys

import litert_torch
import torch

if __name__ == "__main__":
    source, result = sys.argv[1:]
    program = torch.export.load(source)
    # The file takes and gives NCHW, so LiteRT's own transposes are part of its time.
    litert_torch.convert(program.module(), program.example_inputs[0]).export(result)
