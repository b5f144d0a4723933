"""python to_litert_int8.py NETWORK.tflite BATCHES.npy ROUNDED.tflite"""

import sys

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import qtyping, quantizer, recipe

if __name__ == "__main__":
    source, batches, result = sys.argv[1:]
    [(name, signature)] = Interpreter(source).get_signature_list().items()
    tool = quantizer.Quantizer(source)
    tool.load_quantization_recipe(recipe.static_wi8_ai8())
    # The file takes and gives float32, as the other rivals' do.
    for end in qtyping.TFLOperationName.INPUT, qtyping.TFLOperationName.OUTPUT:
        tool.update_quantization_recipe(".*", end, algorithm_key="no_quantize")
    feeds = [{signature["inputs"][0]: batch} for batch in np.load(batches)]
    tool.quantize(tool.calibrate({name: feeds})).export_model(result)
