"""Assembles a graph from the layers of a framework whose images are NCHW: ONNX and PyTorch."""
