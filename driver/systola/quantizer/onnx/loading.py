"""From a float .onnx file to a model with fixed shapes and as few operators as it takes."""

from pathlib import Path

import onnx

from systola.frontends.onnx import file
from systola.graph.model import Graph, Tensor
from systola.graph.signatures import require
from systola.graph.validate import check_shape, place
from systola.quantizer.onnx.folding import fold
from systola.quantizer.onnx.running import refusing, simplified
from systola.quantizer.source import FLOAT_MARK, QUANTIZED_ALREADY, Names

_OPSET, _IR_VERSION = 13, 7
"""The first in which DequantizeLinear takes a scale for each channel."""
_INPUT_TYPES = ("float32", "int8", "uint8", "int16", "int32", "int64")


def load(path: Path, content: bytes) -> tuple[onnx.ModelProto, Graph]:
    """The model, and a graph without nodes that has its interface."""
    model = file.load(path, content)
    names = [text for n in model.graph.node for text in (n.name, n.op_type, n.domain, *n.input, *n.output)]
    names += [value.name for value in (*model.graph.input, *model.graph.output)]
    require(all(isinstance(text, str) for text in names), "a name is not text; the file is damaged")
    for node in model.graph.node:
        is_integer = node.op_type.startswith("QLinear") or node.op_type.endswith(("Integer", "uantizeLinear"))
        require(not is_integer or FLOAT_MARK in node.output, QUANTIZED_ALREADY)
        require(
            not any(entry.HasField("g") for entry in node.attribute),
            f"{node.name or node.op_type}: has a subgraph; export the model without control flow",
        )
    interface = _bind(model.graph)
    model.ir_version = max(model.ir_version, _IR_VERSION)
    if any(entry.domain in ("", "ai.onnx") and entry.version < _OPSET for entry in model.opset_import):
        with refusing(f"cannot convert the model to opset {_OPSET}; export it with that or a later one"):
            model = onnx.version_converter.convert_version(model, _OPSET)
    model = _inferred(fold(_inferred(simplified(_inferred(model)))))
    labels = Names(())
    for index, node in enumerate(model.graph.node):
        node.name = labels.fresh(node.name or f"{node.op_type.lower()}_{index}")
    return model, interface


def _inferred(model: onnx.ModelProto) -> onnx.ModelProto:
    del model.graph.value_info[:]
    with refusing("the model's shapes do not fit together"):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    for value in (*model.graph.value_info, *model.graph.output):
        with place(f"tensor {value.name!r}"):
            check_shape(tuple(max(axis.dim_value, 1) for axis in value.type.tensor_type.shape.dim))
    return model


def _bind(graph: onnx.GraphProto) -> Graph:
    """Fixes a free batch size at 1. Constants that old exporters list as inputs cease to be inputs."""
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in constants]
    require(inputs, "the model has no input")
    tensors, notices = {}, []
    for value in inputs:
        with place(f"input {value.name!r}"):
            declared = value.type.tensor_type
            axes, dtype = declared.shape.dim, file.dtype_of(declared.elem_type)
            require(dtype.name in _INPUT_TYPES, f"has the type {dtype}; export the model in float32")
            require(
                declared.HasField("shape") and all(axis.dim_value > 0 for axis in axes[1:]),
                "only the batch size may be free; export the model with a fixed input shape",
            )
            if axes and axes[0].dim_value <= 0:
                axes[0].dim_value = 1
                notices.append(f"input {value.name!r} has a free batch size, which is bound to 1")
            tensors[value.name] = Tensor(value.name, tuple(axis.dim_value for axis in axes), dtype)
            check_shape(tensors[value.name].shape)
    del graph.input[:]
    graph.input.extend(inputs)
    for axis in (axis for value in graph.output for axis in value.type.tensor_type.shape.dim):
        if axis.dim_value <= 0:
            axis.Clear()
    return Graph(tensors, (), tuple(tensors), tuple(value.name for value in graph.output), tuple(notices))
