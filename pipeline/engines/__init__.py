"""Engines: one interface, on TensorRT through PyCUDA and on ONNX Runtime."""
