"""Quantizes the graph of a float .tflite file."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from systola.frontends.imported import FLOAT_MARK
from systola.frontends.tflite.writer import pack, to_file
from systola.golden import run_graph
from systola.graph import operators as ops
from systola.graph.model import Graph, Node, Quantization, Tensor
from systola.graph.names import Names
from systola.graph.validate import place, validate
from systola.quant.conversions import from_affine
from systola.quant.modes import Mode
from systola.quantizer.deviation import Deviation, Layer
from systola.quantizer.floats import LITERT, read_float
from systola.quantizer.formats import PROBABILITIES, Format, Role, Step, code_type, quantize_layer, stored
from systola.quantizer.source import Quantized, Tensors

_CHANNEL_AXES = {ops.Conv2D: 0, ops.DepthwiseConv2D: 3, ops.FullyConnected: 0, ops.TransposeConv: 0}
_DEMANDS = {ops.Logistic: PROBABILITIES, ops.Softmax: PROBABILITIES, ops.Tanh: Format(1 / 128, 0)}
_RESCALING = (ops.Add, ops.ArgMax, ops.BatchMatMul, ops.HardSwish, ops.LeakyRelu, ops.Mean, ops.Mul, ops.Sub)
_MOVING = (
    *(ops.AveragePool2D, ops.MaxPool2D, ops.ReduceMax, ops.ResizeBilinear, ops.ResizeNearestNeighbor),
    *(ops.BatchToSpace, ops.Concatenation, ops.Gather, ops.GatherNd, ops.Pack, ops.Pad, ops.Reshape),
    *(ops.Slice, ops.SpaceToBatch, ops.Split, ops.Transpose, ops.Unpack),
)
_ROLES: dict[type[ops.Operator], Role] = {
    **dict.fromkeys(_CHANNEL_AXES, Role.WEIGHTED),
    **dict.fromkeys((*_RESCALING, *_DEMANDS), Role.RESCALES),
    **dict.fromkeys(_MOVING, Role.MOVES),
    ops.Relu: Role.CLAMPS,
}


def _step(graph: Graph, node: Node, mode: Mode) -> Step:
    kind, sources = type(node.operator), graph.inputs_of(node)
    role = _ROLES.get(kind, Role.FLOAT)
    if (
        Mode.NONE in mode
        or sources[0].dtype != np.float32
        or (role is Role.WEIGHTED and any(tensor.data is None for tensor in sources[1:]))
        # LiteRT has no uint8 kernel for it.
        or (kind is ops.BatchMatMul and code_type(mode) == np.uint8)
    ):
        role = Role.FLOAT
    inputs, outputs = (
        [tensor.name for tensor in tensors if tensor.dtype == np.float32]
        for tensors in (sources[:1] if role is Role.WEIGHTED else sources, graph.outputs_of(node))
    )
    return Step(role, inputs, outputs, None if role is Role.FLOAT else _DEMANDS.get(kind))


class FloatTflite:
    suffix = ".tflite"
    arithmetic = LITERT.name

    def __init__(self, path: Path, content: bytes) -> None:
        self.interface = self.graph = read_float(path, content)
        self.constants: Tensors = {n: t.data for n, t in self.graph.tensors.items() if t.data is not None}

    def steps(self, mode: Mode) -> list[Step]:
        return [_step(self.graph, node, mode) for node in self.graph.nodes]

    def run(self, feeds: Tensors) -> Tensors:
        """Sums in float64 go through BLAS, and the ranges then hardly depend on the CPU."""
        return run_graph(self.graph, feeds, replace(LITERT, float_sums="float64"))

    def rewrite(self, formats: Mapping[str, Format], mode: Mode, integer_io: bool) -> Quantized:
        rewriter = _Rewriter(self.graph, formats, mode, integer_io)
        for node, step in zip(self.graph.nodes, self.steps(mode), strict=True):
            with place(node.name):
                rewriter.add(node, step)
        graph = rewriter.finish()
        validate(graph)

        def run(feeds: Tensors) -> Tensors:
            given = {
                name: formats[name].encode(value, mode) if graph.tensors[name].quantization else value
                for name, value in feeds.items()
            }
            values = run_graph(graph, given, LITERT)
            return {name: _real(values[own.name], own) for name, own in rewriter.computed.items()}

        return Quantized(rewriter.layers, graph, run, lambda: _content(graph))


def _content(graph: Graph) -> bytes:
    file = to_file(graph)
    return pack(
        file if any(tensor.scales for tensor in file.tensors) else replace(file, description=FLOAT_MARK)
    )


def _real(values: np.ndarray, tensor: Tensor) -> np.ndarray:
    return from_affine(values, tensor.scale, tensor.zero_point) if tensor.quantization else values


class _Rewriter:
    """Follows the nodes in order, and converts a tensor where one needs it in another form than it has.

    A form is a `Format`, or None for a tensor as the float model has it.
    """

    def __init__(self, graph: Graph, formats: Mapping[str, Format], mode: Mode, integer_io: bool) -> None:
        self.graph, self.formats, self.mode = graph, formats, mode
        self.names = Names([*graph.tensors, *(node.name for node in graph.nodes)])
        self.tensors: dict[str, Tensor] = {}
        self.nodes: list[Node] = []
        self.layers: list[Layer] = []
        self.forms: dict[tuple[str, Format | None], Tensor] = {}
        self.ports = {n: formats.get(n) if integer_io else None for n in (*graph.inputs, *graph.outputs)}
        """The form that keeps the name of an input or output."""
        self.computed = {name: self._define(name, self.ports[name]) for name in graph.inputs}
        """Each tensor in the form in which it arises."""

    def add(self, node: Node, step: Step) -> None:
        operator, deviation = node.operator, None
        forms = {} if step.role is Role.FLOAT else {n: self.formats[n] for n in (*step.inputs, *step.outputs)}
        if step.role is Role.MOVES:
            forms = dict.fromkeys(forms, forms[node.outputs[0]])
        if step.role is Role.WEIGHTED:
            source = node.inputs[0]
            *constants, deviation = self._weights(node, forms[source], forms[node.outputs[0]])
            inputs = (self._form(source, forms[source]), *constants)
        else:
            inputs = tuple(self._form(name, forms.get(name)) for name in node.inputs)
        if isinstance(operator, ops.Pad) and forms:
            code = forms[node.outputs[0]].encode(np.array(operator.value), self.mode)
            operator = replace(operator, value=int(code))
        for name in node.outputs:
            self.computed[name] = self._define(name, forms.get(name))
        for name in step.outputs:
            own = self.computed[name]
            scale, zero_point = (own.scale, own.zero_point) if own.quantization else (None, None)
            self.layers.append(Layer(node.name, operator.NAME, name, scale, zero_point, deviation))
        self.nodes.append(
            Node(node.name, operator, inputs, tuple(self.computed[n].name for n in node.outputs))
        )

    def finish(self) -> Graph:
        for name in self.graph.outputs:
            self._form(name, self.ports[name])
        return replace(self.graph, tensors=self.tensors, nodes=tuple(self.nodes), notices=())

    def _define(self, name: str, form: Format | None) -> Tensor:
        tensor = self.graph.tensors[name]
        if name in self.tensors or self.ports.get(name, form) != form:
            tensor = replace(tensor, name=self.names.fresh(f"{name}_{'codes' if form else 'float'}"))
        if form:
            tensor = replace(
                tensor,
                dtype=code_type(self.mode),
                quantization=Quantization((form.scale,), (int(stored(form.zero_point, self.mode)),)),
                data=None if tensor.data is None else form.encode(tensor.data, self.mode),
            )
        self.tensors[tensor.name] = self.forms[name, form] = tensor
        return tensor

    def _form(self, name: str, form: Format | None) -> str:
        if (name, form) not in self.forms and (tensor := self._define(name, form)).data is None:
            operator = ops.Quantize() if form else ops.Dequantize()
            label = self.names.fresh(f"{operator.NAME.lower()}_{len(self.nodes)}")
            self.nodes.append(Node(label, operator, (self.computed[name].name,), (tensor.name,)))
        return self.forms[name, form].name

    def _weights(self, node: Node, source: Format, output: Format) -> tuple[str, str, Deviation]:
        """The weights' name and the bias's. LiteRT's integer convolutions need a bias even if it is 0."""
        _, weights, *bias = self.graph.inputs_of(node)
        axis = _CHANNEL_AXES[type(node.operator)]
        assert weights.data is not None
        fitted = quantize_layer(
            np.moveaxis(weights.data, axis, 0), bias[0].data if bias else None, source, output, self.mode
        )
        codes, zeros = np.moveaxis(fitted.codes, 0, axis), np.zeros_like(fitted.zero_points)
        return (
            self._constant(f"{node.name}_weights", codes, fitted.scales, fitted.zero_points, axis),
            self._constant(f"{node.name}_bias", fitted.bias, fitted.bias_scales, zeros, 0),
            fitted.deviation,
        )

    def _constant(self, name: str, data: np.ndarray, scales: np.ndarray, zeros: np.ndarray, axis: int) -> str:
        name, data = self.names.fresh(name), np.ascontiguousarray(data)
        quantization = Quantization(tuple(scales.tolist()), tuple(zeros.tolist()), axis * (len(scales) > 1))
        self.tensors[name] = Tensor(name, data.shape, data.dtype, quantization, data)
        return name
