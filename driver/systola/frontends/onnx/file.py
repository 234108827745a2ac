"""Opens an .onnx file, and the files of weights beside it."""

import graphlib
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from systola.errors import InputError
from systola.graph.signatures import require
from systola.graph.validate import RANK_LIMIT, SIZE_LIMIT, place

_TYPES = ("BOOL", "DOUBLE", "FLOAT", "FLOAT16", "INT8", "INT16", "INT32", "INT64", "UINT8")


def dtype_of(number: int) -> np.dtype:
    name = {value: key for key, value in onnx.TensorProto.DataType.items()}.get(number, number)
    require(name in _TYPES, f"type {name} is not supported; quantize the model to int8 or uint8")
    return onnx.helper.tensor_dtype_to_np_dtype(number)


def check_size(shape: tuple[int, ...]) -> None:
    """A constant, unlike a tensor of the graph, may be empty."""
    require(
        len(shape) <= RANK_LIMIT
        and min(shape, default=0) >= 0
        and math.prod(filter(None, shape)) <= SIZE_LIMIT,
        f"shape {shape} is outside the limits of {RANK_LIMIT} axes and {SIZE_LIMIT} elements",
    )


def array_of(tensor: onnx.TensorProto) -> np.ndarray:
    with place(f"tensor {tensor.name!r}"):
        dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
        check_size(shape)
        try:
            return onnx.numpy_helper.to_array(tensor)
        except ValueError:
            raise InputError(f"its data is not {dtype} of shape {shape}; the file is damaged") from None


def _stored_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    yield from (attribute.t for node in graph.node for attribute in node.attribute if attribute.HasField("t"))


def _take_in(tensor: onnx.TensorProto, model: Path) -> None:
    """A cache may link both the model and its weights into one other folder, which then counts as its own."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, shape = entries.get("location", ""), tuple(tensor.dims)
    check_size(shape)
    size = math.prod(shape) * dtype_of(tensor.data_type).itemsize
    try:
        path = (model.parent / location).resolve()
        require(
            any(map(path.is_relative_to, (model.parent.resolve(), model.resolve().parent))),
            f"its data is in {location!r}, outside the model's folder; move that file beside the model",
        )
        require(
            path.is_file(), f"its data is in {location!r}, which is missing; put that file beside the model"
        )
        with path.open("rb") as file:
            file.seek(int(entries.get("offset", 0)))
            tensor.raw_data = file.read(size)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"cannot read its data from {location!r}: {error}") from None
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def load(path: Path, content: bytes) -> onnx.ModelProto:
    """With all its weights inside."""
    try:
        model = onnx.ModelProto.FromString(content)
    except (DecodeError, UnicodeDecodeError):
        model = onnx.ModelProto()
    require(
        model.graph.node and model.opset_import, "this is not an ONNX model, or it is truncated or damaged"
    )
    for tensor in _stored_tensors(model.graph):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            with place(f"tensor {tensor.name!r}"):
                _take_in(tensor, path)
    return model


def in_order(graph: onnx.GraphProto) -> list[int]:
    """The nodes' indices, each after those that it reads. A file's own order is kept if it is one."""
    producers: dict[str, int] = {}
    for index, node in enumerate(graph.node):
        for name in filter(None, node.output):
            require(producers.setdefault(name, index) == index, f"two nodes write tensor {name!r}")
    needs = {
        i: [producers[name] for name in node.input if name in producers] for i, node in enumerate(graph.node)
    }
    if all(earlier < index for index, own in needs.items() for earlier in own):
        return list(needs)
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError:
        raise InputError("the model's nodes form a cycle") from None
