"""From a graph to a .tflite file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import flatbuffers
import numpy as np
import tflite

from systola.errors import InputError
from systola.frontends.tflite.container import IDENTIFIER, SCHEMA_VERSION, FileOperator, FileTensor, ModelFile
from systola.frontends.tflite.converters import CONVERTERS
from systola.graph import operators as ops
from systola.graph.model import Graph, Node, Tensor
from systola.graph.signatures import require
from systola.graph.validate import place

_Options = dict[str, Any]


def write_tflite(graph: Graph) -> bytes:
    return pack(to_file(graph))


def _activation(operator: Any, *_: object) -> _Options:
    return {"FusedActivationFunction": getattr(tflite.ActivationFunctionType, operator.activation.name)}


def _windowed(operator: Any, source: Tensor, output: Tensor) -> _Options:
    window = operator.window
    for padding in (tflite.Padding.VALID, tflite.Padding.SAME):
        if window.placed(source.shape[1:3], padding == tflite.Padding.SAME) == (window, output.shape[1:3]):
            strides = {"StrideH": window.stride[0], "StrideW": window.stride[1]}
            return {"Padding": padding, **strides, **_activation(operator)}
    raise InputError(f"padding {window.padding} is neither SAME nor VALID, and a .tflite file has no other")


def _conv(operator: Any, source: Tensor, output: Tensor) -> _Options:
    height, width = operator.window.dilation
    return {"DilationHFactor": height, "DilationWFactor": width, **_windowed(operator, source, output)}


def _depthwise(operator: Any, source: Tensor, output: Tensor) -> _Options:
    return {"DepthMultiplier": output.shape[3] // source.shape[3], **_conv(operator, source, output)}


def _pool(operator: Any, source: Tensor, output: Tensor) -> _Options:
    height, width = operator.window.size
    return {"FilterHeight": height, "FilterWidth": width, **_windowed(operator, source, output)}


def _transpose_conv(operator: Any, source: Tensor, output: Tensor) -> _Options:
    dilation = operator.window.dilation
    require(dilation == (1, 1), f"has dilation {dilation}, which a .tflite file cannot hold")
    return _windowed(operator, output, source)


def _no_options(*_: object) -> _Options:
    return {}


def _reduction(operator: Any, *_: object) -> _Options:
    return {"KeepDims": operator.keep_dims}


def _resize(operator: Any, *_: object) -> _Options:
    return {"AlignCorners": operator.align_corners, "HalfPixelCenters": operator.half_pixel_centers}


_OPTIONS: dict[type[ops.Operator], Callable[[Any, Tensor, Tensor], _Options]] = {
    ops.Add: _activation,
    ops.AveragePool2D: _pool,
    ops.Conv2D: _conv,
    ops.DepthwiseConv2D: _depthwise,
    ops.FullyConnected: lambda op, _, output: {"KeepNumDims": len(output.shape) != 2, **_activation(op)},
    ops.MaxPool2D: _pool,
    ops.Reshape: lambda _, __, output: {"NewShape": output.shape},
    ops.Softmax: lambda op, *_: {"Beta": op.beta},
    ops.BatchMatMul: lambda op, *_: {"AdjX": op.adjoint_a, "AdjY": op.adjoint_b},
    ops.Concatenation: lambda op, *_: {"Axis": op.axis},
    ops.LeakyRelu: lambda op, *_: {"Alpha": op.alpha},
    ops.Mean: _reduction,
    ops.Mul: _activation,
    ops.ReduceMax: _reduction,
    ops.ResizeNearestNeighbor: _resize,
    ops.Split: lambda op, *_: {"NumSplits": len(op.sizes)},
    ops.Sub: _activation,
    ops.TransposeConv: _transpose_conv,
    ops.ArgMax: lambda _, __, output: {"OutputType": getattr(tflite.TensorType, output.dtype.name.upper())},
    ops.Div: _activation,
    ops.Gather: lambda op, *_: {"Axis": op.axis, "BatchDims": op.batch_axes},
    ops.Pack: lambda op, _, output: {"Axis": op.axis, "ValuesCount": output.shape[op.axis]},
    ops.ResizeBilinear: _resize,
    ops.Unpack: lambda op, source, _: {"Axis": op.axis, "Num": source.shape[op.axis]},
    **dict.fromkeys(
        (
            ops.BatchToSpace,
            ops.Cast,
            ops.Dequantize,
            ops.FloorDiv,
            ops.GatherNd,
            ops.HardSwish,
            ops.Logistic,
            ops.Pad,
            ops.Quantize,
            ops.Relu,
            ops.Slice,
            ops.SpaceToBatch,
            ops.Sqrt,
            ops.Tanh,
            ops.Transpose,
        ),
        _no_options,
    ),
}

_KINDS: dict[type[ops.Operator], str] = {ops.Pad: "PADV2", ops.Slice: "STRIDED_SLICE", ops.Split: "SPLIT_V"}
"""Where the file's name for an operator is not its NAME."""


def _kind(operator: ops.Operator) -> str:
    if isinstance(operator, ops.Relu):
        return operator.activation.name
    return _KINDS.get(type(operator), operator.NAME)


def _block_operands(operator: Any, inputs: Sequence[Tensor], _: Tensor) -> list[Any]:
    return [*inputs, operator.block, list(zip(operator.before, operator.after, strict=True))]


def _slice_operands(operator: Any, inputs: Sequence[Tensor], _: Tensor) -> list[Any]:
    (source,) = inputs
    ends = [-1 - n if s.stop is None else s.stop for s, n in zip(operator.index, source.shape, strict=True)]
    return [source, operator.begin, ends, operator.step]


def _pad_operands(operator: Any, inputs: Sequence[Tensor], output: Tensor) -> list[Any]:
    value = replace(output, name="", shape=(), data=np.array(operator.value, output.dtype))
    return [*inputs, list(zip(operator.before, operator.after, strict=True)), value]


_OPERANDS: dict[type[ops.Operator], Callable[[Any, Sequence[Tensor], Tensor], list[Any]]] = {
    ops.ArgMax: lambda op, inputs, _: [*inputs, op.axis],
    ops.BatchToSpace: _block_operands,
    ops.Mean: lambda op, inputs, _: [*inputs, op.axes],
    ops.Pad: _pad_operands,
    ops.ReduceMax: lambda op, inputs, _: [*inputs, op.axes],
    ops.ResizeBilinear: lambda op, inputs, _: [*inputs, op.size],
    ops.ResizeNearestNeighbor: lambda op, inputs, _: [*inputs, op.size],
    ops.Slice: _slice_operands,
    ops.SpaceToBatch: _block_operands,
    ops.Split: lambda op, inputs, _: [*inputs, op.sizes, op.axis],
    ops.Transpose: lambda op, inputs, _: [*inputs, op.permutation],
    ops.TransposeConv: lambda _, inputs, output: [output.shape, inputs[1], inputs[0], *inputs[2:]],
}
"""Where the file has attributes as operands. Whatever is not a tensor becomes an int32 constant."""


def file_tensor(tensor: Tensor) -> FileTensor:
    data = b"" if tensor.data is None else tensor.data.astype(tensor.dtype.newbyteorder("<")).tobytes()
    q = tensor.quantization
    scales, zero_points, axis = (q.scales, q.zero_points, q.axis) if q else ((), (), 0)
    return FileTensor(tensor.name, tensor.shape, tensor.dtype.name.upper(), data, scales, zero_points, axis)


def to_file(graph: Graph) -> ModelFile:
    positions = {name: index for index, name in enumerate(graph.tensors)}
    tensors = [file_tensor(tensor) for tensor in graph.tensors.values()]

    def indices(names: Sequence[str]) -> tuple[int, ...]:
        return tuple(positions[name] for name in names)

    def position(operand: Any) -> int:
        if not isinstance(operand, Tensor):
            data = np.array(operand, np.int32)
            operand = Tensor("", data.shape, data.dtype, data=data)
        if operand.name in positions:
            return positions[operand.name]
        tensors.append(file_tensor(operand))
        return len(tensors) - 1

    def file_operators(node: Node) -> list[FileOperator]:
        operator, inputs, output = node.operator, graph.inputs_of(node), graph.outputs_of(node)[0]
        kind, describe = _kind(operator), _OPTIONS.get(type(operator))
        with place(node.name):
            require(describe and kind in CONVERTERS, f"writing {kind} to a .tflite file is not supported")
            assert describe is not None
            options = describe(operator, inputs[0], output)
        arrange = _OPERANDS.get(type(operator))
        operands = tuple(map(position, arrange(operator, inputs, output) if arrange else inputs))
        table = CONVERTERS[kind].table if options else "NONE"
        written = FileOperator(kind, operands, indices(node.outputs), table, options)
        if not isinstance(operator, ops.Slice) or operator.count == output.shape:
            return [written]
        # A slice in a graph may reshape as well.
        sliced = (position(replace(output, name="", shape=operator.count)),)
        reshape = FileOperator("RESHAPE", (*sliced, position(output.shape)), written.outputs)
        return [replace(written, outputs=sliced), reshape]

    operators = tuple(operator for node in graph.nodes for operator in file_operators(node))
    return ModelFile(
        tuple(tensors),
        operators,
        indices(graph.inputs),
        indices(graph.outputs),
        {alias: positions[name] for alias, name in graph.input_aliases.items()},
        {alias: positions[name] for alias, name in graph.output_aliases.items()},
    )


class _Packer:
    """Builds tables from the names of their fields. Each method returns an offset."""

    def __init__(self) -> None:
        self.builder = flatbuffers.Builder()

    def table(self, name: str, /, **fields: Any) -> int:
        getattr(tflite, f"{name}Start")(self.builder)
        for field, value in fields.items():
            if value is not None:
                getattr(tflite, f"{name}Add{field}")(self.builder, value)
        return getattr(tflite, f"{name}End")(self.builder)

    def numbers(self, values: Sequence[float], dtype: str = "<i4") -> int:
        return self.builder.CreateNumpyVector(np.array(values, dtype))

    def tables(self, offsets: Sequence[int]) -> int:
        self.builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.builder.PrependUOffsetTRelative(offset)
        return self.builder.EndVector()

    def buffer(self, data: bytes | memoryview) -> int:
        self.builder.Prep(16, len(data))
        return self.table("Buffer", Data=self.builder.CreateByteVector(bytes(data)) if data else None)

    def tensor(self, tensor: FileTensor, buffer: int) -> int:
        quantization = self.table(
            "QuantizationParameters",
            Scale=self.numbers(tensor.scales, "<f4") if tensor.scales else None,
            ZeroPoint=self.numbers(tensor.zero_points, "<i8") if tensor.zero_points else None,
            QuantizedDimension=tensor.axis,
        )
        return self.table(
            "Tensor",
            Name=self.builder.CreateString(tensor.name),
            Shape=self.numbers(tensor.shape),
            ShapeSignature=self.numbers(tensor.signature) if tensor.signature else None,
            HasRank=tensor.has_rank,
            Type=getattr(tflite.TensorType, tensor.type),
            Buffer=buffer,
            Quantization=quantization,
        )

    def operator(self, operator: FileOperator, code: int) -> int:
        options = {k: self.numbers(v) if isinstance(v, tuple) else v for k, v in operator.options.items()}
        custom = operator.options.get("CustomOptions")
        return self.table(
            "Operator",
            OpcodeIndex=code,
            Inputs=self.numbers(operator.inputs),
            Outputs=self.numbers(operator.outputs),
            BuiltinOptionsType=getattr(tflite.BuiltinOptions, operator.table),
            BuiltinOptions=None if operator.table == "NONE" else self.table(operator.table, **options),
            CustomOptions=self.builder.CreateByteVector(custom) if custom else None,
        )

    def operator_code(self, kind: str, custom_code: str | None) -> int:
        number = getattr(tflite.BuiltinOperator, kind)
        name = self.builder.CreateString(custom_code) if custom_code else None
        return self.table(
            "OperatorCode", BuiltinCode=number, DeprecatedBuiltinCode=min(number, 127), CustomCode=name
        )

    def aliases(self, aliases: Mapping[str, int]) -> int:
        text = self.builder.CreateString
        return self.tables([self.table("TensorMap", Name=text(k), TensorIndex=v) for k, v in aliases.items()])


def pack(file: ModelFile) -> bytes:
    packer = _Packer()
    buffers, tensors, signatures = [packer.buffer(b"")], [], []
    for tensor in file.tensors:
        if tensor.data:
            buffers.append(packer.buffer(tensor.data))
        tensors.append(packer.tensor(tensor, len(buffers) - 1 if tensor.data else 0))
    codes = [(operator.kind, operator.options.get("CustomCode")) for operator in file.operators]
    kinds = list(dict.fromkeys(codes))
    subgraph = packer.table(
        "SubGraph",
        Tensors=packer.tables(tensors),
        Inputs=packer.numbers(file.inputs),
        Outputs=packer.numbers(file.outputs),
        Operators=packer.tables(list(map(packer.operator, file.operators, map(kinds.index, codes)))),
    )
    if file.input_aliases or file.output_aliases:
        signatures.append(
            packer.table(
                "SignatureDef",
                Inputs=packer.aliases(file.input_aliases),
                Outputs=packer.aliases(file.output_aliases),
                SignatureKey=packer.builder.CreateString("serving_default"),
            )
        )
    model = packer.table(
        "Model",
        Version=SCHEMA_VERSION,
        OperatorCodes=packer.tables([packer.operator_code(*kind) for kind in kinds]),
        Subgraphs=packer.tables([subgraph]),
        Buffers=packer.tables(buffers),
        SignatureDefs=packer.tables(signatures),
        Description=packer.builder.CreateString(file.description) if file.description else None,
    )
    packer.builder.Finish(model, IDENTIFIER)
    return bytes(packer.builder.Output())
