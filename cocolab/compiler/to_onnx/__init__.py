"""`Compiled.to_onnx`: an int8 network as a QDQ file."""
