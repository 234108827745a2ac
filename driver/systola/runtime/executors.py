"""The steps of one inference, on the NPU or on the golden model."""

import logging
import time
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from systola.compiler.layers import HostStep
from systola.compiler.memory import aligned
from systola.compiler.pipeline import Compiled, Segment
from systola.golden import run_graph, run_node
from systola.runtime.bindings import Part, Request
from systola.runtime.bus import Buffer
from systola.runtime.npu import Npu
from systola.runtime.report import Report, lost_marks
from systola.spec.commands import Region
from systola.spec.config import MARK_QUEUE_DEPTH, Config

Inference = Generator[None, None, tuple[list[np.ndarray], Report]]
"""Yields whenever it is about to wait for the device."""

_log = logging.getLogger("systola")


@dataclass(frozen=True, eq=False)
class Port:
    """The input or the output region of one segment, which the caller's memory can stand in for."""

    region: Region
    size: int
    offsets: Mapping[str, int]
    """Of the model's inputs or outputs in it."""
    alone: bool
    """It holds one tensor and nothing else, so any buffer of that tensor has its layout."""

    def stand_in(self, bound: Mapping[str, Buffer]) -> Buffer | None:
        buffers = [bound.get(name) for name in self.offsets]
        if self.alone or not buffers:
            return next(iter(buffers), None)
        blocks = {
            buffer._block if isinstance(buffer, Part) and buffer._offset == offset else None
            for buffer, offset in zip(buffers, self.offsets.values(), strict=True)
        }
        block = blocks.pop()
        return block.buffer if block and not blocks and block.stands_for is self else None


class _Span(Buffer):
    """The start of a buffer, so that the region's bounds protect the rest."""

    def __init__(self, buffer: Buffer, size: int) -> None:
        super().__init__(buffer.data[:size], int(buffer.address))
        self._buffer = buffer

    def flush(self) -> None:
        self._buffer.flush()

    def invalidate(self) -> None:
        self._buffer.invalidate()


def host_memory(size: int) -> Buffer:
    return Buffer(np.zeros(size, np.uint8), 0)


class GoldenExecutor:
    """Computes in numpy, and reports the compiler's estimates."""

    def __init__(self, compiled: Compiled, config: Config, feed: str) -> None:
        self._compiled, self._config, self._feed = compiled, config, feed

    def ports(self) -> Iterator[Port]:
        return iter(())

    def infer(self, request: Request) -> Inference:
        yield
        graph, start = self._compiled.graph, time.perf_counter()
        request.synchronise()
        values = run_graph(graph, request.values, self._compiled.arithmetic)
        outputs = [
            request.deliver(graph.tensors[name], np.asarray(values.get(name, graph.tensors[name].data)))
            for name in graph.outputs
        ]
        return outputs, Report(
            self._compiled, self._config, "golden", self._feed, None, time.perf_counter() - start
        )

    def free(self) -> None:
        pass


class NpuExecutor:
    """Owns a program's memory, and passes tensors between its segments and its host steps."""

    def __init__(self, compiled: Compiled, npu: Npu, feed: str, outputs: Collection[str]) -> None:
        """`outputs` are those that a caller can give buffers for."""
        self._compiled, self._npu, self._feed = compiled, npu, feed
        self._owners = compiled.rewritten.owners()
        self._nodes = {node.name: node for node in compiled.rewritten.nodes}
        self._ports = [self._ports_of(segment, outputs) for segment in compiled.segments]
        self._notices: set[str] = set()
        self._buffers: list[dict[Region, Buffer]] = []
        try:
            for segment in compiled.segments:
                self._place(segment)
        except BaseException:
            self.free()
            raise

    def _ports_of(self, segment: Segment, outputs: Collection[str]) -> list[Port]:
        graph, rewritten = self._compiled.graph, self._compiled.rewritten
        # Of outputs that are the same bytes, the first gets them from the NPU and the others get copies.
        results: dict[str, str] = {}
        for name, own in zip(graph.outputs, rewritten.outputs, strict=True):
            if name in outputs:
                results.setdefault(self._owners[own], name)
        ports = []
        for region, held, names in (
            (Region.INPUT, segment.inputs, {name: name for name in graph.inputs}),
            (Region.OUTPUT, segment.outputs, results),
        ):
            offsets = {names[owner]: offset for owner, offset in held.items() if owner in names}
            size = segment.sizes[region]
            alone = any(aligned(graph.tensors[name].nbytes) == size for name in offsets)
            ports.append(Port(region, size, offsets, alone))
        return ports

    def ports(self) -> Iterator[Port]:
        return (port for ports in self._ports for port in ports)

    def _place(self, segment: Segment) -> None:
        buffers: dict[Region, Buffer] = {}
        self._buffers.append(buffers)
        for region, size in segment.sizes.items():
            on_device = self._feed == "dma" and size > 0
            buffers[region] = self._npu.bus.allocate(size) if on_device else host_memory(size)
        for region, content in ((Region.COMMANDS, segment.commands), (Region.CONSTANTS, segment.constants)):
            buffers[region].data[: len(content)] = np.frombuffer(content, np.uint8)
            buffers[region].flush()

    def free(self) -> None:
        while self._buffers:
            for buffer in self._buffers.pop().values():
                buffer.free()

    def _say_once(self, notice: str) -> None:
        if notice not in self._notices:
            self._notices.add(notice)
            _log.warning(notice)

    def _value(self, values: Mapping[str, np.ndarray], name: str) -> np.ndarray:
        tensors, root = self._compiled.rewritten.tensors, self._owners[name]
        return np.asarray(values[root] if root in values else tensors[root].data).reshape(tensors[name].shape)

    def _stand_ins(self, ports: Sequence[Port], request: Request) -> dict[Region, Buffer]:
        found: dict[Region, Buffer] = {}
        for port in ports:
            bound = request.inputs if port.region is Region.INPUT else request.outputs
            if buffer := port.stand_in(bound):
                found[port.region] = _Span(buffer, port.size)
            elif copied := [name for name in port.offsets if name in bound]:
                self._say_once(
                    f"the buffers of {copied} are copied, as the NPU needs them side by side with other "
                    "tensors; Model.allocate lays them out so, for the first run of the NPU that uses them"
                )
        return found

    def _run(self, index: int, request: Request) -> Generator[None, None, np.ndarray]:
        segment, values = self._compiled.segments[index], request.values
        stand_ins = self._stand_ins(self._ports[index], request)
        buffers = self._buffers[index] | stand_ins
        for name, offset in segment.inputs.items():
            target = buffers[Region.INPUT].data[offset:][: values[name].nbytes]
            if target.ctypes.data != values[name].ctypes.data:
                target[:] = values[name].reshape(-1).view(np.uint8)
        marks = yield from self._npu.run(buffers, self._feed)
        for name, offset in segment.outputs.items():
            tensor = self._compiled.rewritten.tensors[name]
            result = buffers[Region.OUTPUT].data[offset:][: tensor.nbytes]
            values[name] = (result if Region.OUTPUT in stand_ins else np.array(result)).view(tensor.dtype)
        if merged := lost_marks(segment, marks):
            self._say_once(
                f"the host read the NPU's queue of {MARK_QUEUE_DEPTH} marks too late, so the cycles of the "
                f"{len(merged)} layers from {merged[0]} on are counted together in {merged[-1]}; "
                "the outputs and the totals are right"
            )
        return marks

    def infer(self, request: Request) -> Inference:
        compiled, bus, graph, values = self._compiled, self._npu.bus, self._compiled.rewritten, request.values
        start, first_cycle = time.perf_counter(), bus.simulated_cycles()
        request.synchronise()
        marks: list[np.ndarray] = []
        for step in compiled.steps:
            if isinstance(step, HostStep):
                node = self._nodes[step.name]
                inputs = [self._value(values, name) for name in node.inputs]
                values.update(
                    zip(node.outputs, run_node(graph, node, inputs, compiled.arithmetic), strict=True)
                )
            else:
                marks.append((yield from self._run(len(marks), request)))
        simulated = None if first_cycle is None else (bus.simulated_cycles() or 0) - first_cycle
        report = Report(
            compiled, self._npu.config, bus.name, self._feed, marks, time.perf_counter() - start, simulated
        )
        outputs = [
            request.deliver(compiled.graph.tensors[name], self._value(values, own))
            for name, own in zip(compiled.graph.outputs, graph.outputs, strict=True)
        ]
        return outputs, report
