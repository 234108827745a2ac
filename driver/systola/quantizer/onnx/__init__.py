"""Quantizes a float .onnx file into the QDQ form. Needs the `onnx` extra."""
