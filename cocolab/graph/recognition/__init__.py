"""Which calls are cocolab's own operators, and the types of ONNX's others. Binding asks."""
