"""Finds the first value on which the RTL, the golden model and the framework disagree."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from systola.compiler.pipeline import Compiled
from systola.errors import InputError
from systola.frontends.oracle import (
    FRAMEWORKS,
    differences,
    run_default_interpreter,
    run_framework,
    run_trace,
)
from systola.golden import run_graph
from systola.golden.workings import workings
from systola.graph.model import Graph
from systola.runtime.debugging import exposing
from systola.runtime.program import Program
from systola_cli.runner import Runner
from systola_cli.samples import Feeds, Samples

RTL, UNFUSED_RTL, FRAMEWORK = "rtl", "unfused rtl", "framework"
_BATCH_BYTES = 2**28
"""Of the framework's tensors at one time."""
_DEFAULT_INTERPRETER_SAMPLES = 8

Tensors = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Gap:
    """How far a source's outputs are from the golden model's."""

    differing: int
    size: int
    largest: float

    def __str__(self) -> str:
        by = f", by up to {self.largest:g}" if self.differing else ""
        return f"{self.differing:,} of {self.size:,} output values differ{by}"


@dataclass(frozen=True)
class Mismatch:
    sample: int
    layer: str
    op: str
    tensor: str
    source: str
    """What differs from the golden model."""
    index: tuple[int, ...]
    value: float
    golden: float
    differing: int
    size: int
    accumulator: int | None
    """The golden model's, as are `operands` and `constants`."""
    operands: list[float]
    constants: dict[str, float | str]
    outputs: Gap | None
    """Of the same sample and source."""

    def __str__(self) -> str:
        return (
            f"sample {self.sample}, layer {self.layer} ({self.op}), tensor {self.tensor!r}: "
            f"{self.differing:,} of {self.size:,} values differ, the first at index {list(self.index)}: "
            f"{self.source} {self.value}, golden {self.golden}"
        )


def inner_tensors(graph: Graph) -> tuple[str, ...]:
    return tuple(name for node in graph.nodes for name in node.outputs)


def _differences(compiled: Compiled, source: str, values: np.ndarray, golden: np.ndarray) -> np.ndarray:
    """Only a framework's floats have a tolerance, as they depend on its C library."""
    if source == FRAMEWORK:
        return differences(golden, values, FRAMEWORKS[compiled.arithmetic.name].tolerance)
    return (values != golden) & ~(np.isnan(values) & np.isnan(golden))


def _gap(compiled: Compiled, source: str, pairs: Sequence[tuple[Tensors, Tensors]]) -> Gap | None:
    """Each pair is one sample's tensors from the source and from the golden model."""
    distances, size = [], 0
    for (tensors, golden), name in itertools.product(pairs, compiled.graph.outputs):
        if name not in tensors:
            return None
        actual, expected = tensors[name].reshape(golden[name].shape), golden[name]
        unequal = _differences(compiled, source, actual, expected)
        distances.append(np.nan_to_num(np.abs(actual[unequal].astype(np.float64) - expected[unequal])))
        size += expected.size
    joined = np.concatenate(distances)
    return Gap(len(joined), size, float(joined.max(initial=0)))


def compare(compiled: Compiled, sample: int, feeds: Feeds, sources: Mapping[str, Tensors]) -> Mismatch | None:
    """The first layer at which a source differs from the golden model. A source may lack tensors."""
    golden = run_graph(compiled.graph, feeds, compiled.arithmetic)
    for node in compiled.graph.nodes:
        for name, (source, tensors) in itertools.product(node.outputs, sources.items()):
            if name not in tensors:
                continue
            expected, actual = golden[name], tensors[name].reshape(golden[name].shape)
            if len(places := np.argwhere(_differences(compiled, source, actual, expected))):
                index = tuple(places[0].tolist())
                own = workings(compiled.graph, node, golden, compiled.arithmetic, index)
                return Mismatch(
                    sample=sample,
                    layer=node.name,
                    op=node.operator.NAME,
                    tensor=name,
                    source=source,
                    index=index,
                    value=actual[index].item(),
                    golden=expected[index].item(),
                    differing=len(places),
                    size=expected.size,
                    accumulator=own.accumulator,
                    operands=own.operands,
                    constants=own.constants,
                    outputs=_gap(compiled, source, [(tensors, golden)]),
                )
    return None


def _framework_tensors(model: Path, compiled: Compiled, samples: Samples) -> Iterator[Tensors]:
    sample_bytes = sum(tensor.nbytes for tensor in compiled.graph.tensors.values() if tensor.data is None)
    remaining = iter(samples)
    while batch := list(itertools.islice(remaining, max(1, _BATCH_BYTES // sample_bytes))):
        if compiled.trace:
            yield from run_trace(compiled.graph, compiled.trace, batch).tensors
        else:
            yield from run_framework(model, compiled.arithmetic.name, batch).tensors


def default_interpreter_gap(compiled: Compiled, samples: Samples, model: Path) -> Gap | None:
    """On the first few samples. None if that interpreter refuses the model."""
    batch = list(itertools.islice(samples, _DEFAULT_INTERPRETER_SAMPLES))
    try:
        theirs = run_default_interpreter(model, batch).tensors
    except InputError:
        return None
    outputs = compiled.graph.outputs
    runs = (run_graph(compiled.graph, feeds, compiled.arithmetic) for feeds in batch)
    ours = [{name: values[name] for name in outputs} for values in runs]
    return _gap(compiled, FRAMEWORK, list(zip(theirs, ours, strict=True)))


def first_mismatch(
    program: Program, samples: Samples, runner: Runner | None, model: Path | None
) -> Mismatch | None:
    """Leaves out the RTL without a `runner`, and the framework without the `model` file."""
    compiled = program._compiled
    framework = _framework_tensors(model, compiled, samples) if model else None
    on_rtl = {}
    if runner:
        on_rtl[UNFUSED_RTL] = runner.load(Program(exposing(compiled)), len(samples))
        on_rtl[RTL] = runner.load(program, len(samples))
    for number, feeds in enumerate(samples):
        sources = {FRAMEWORK: next(framework)} if framework else {}
        sources |= {source: infer(feeds).outputs for source, infer in on_rtl.items()}
        if mismatch := compare(compiled, number, feeds, sources):
            return mismatch
    return None
