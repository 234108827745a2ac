"""Runs a model in the framework that an arithmetic imitates: in a child process, as LiteRT can abort."""

import importlib.metadata
import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from systola.errors import InputError, ToolError
from systola.frontends import import_file, read_content, tensor_indices
from systola.frontends.imported import Imported, Origin
from systola.graph.model import Graph
from systola.quant.arithmetic import Arithmetic

FLOAT_TOLERANCE = 1e-6
"""Of a tensor's largest finite magnitude. C libraries differ in the last bits of exp and tanh."""
_VECTOR_TOLERANCE = 1e-5
"""For frameworks whose float kernels approximate exp, and add in an order that depends on the CPU."""


@dataclass(frozen=True)
class Framework:
    name: str
    distribution: str
    pinned_version: str
    """The one that the golden model is checked against."""
    kernels: str = "reference kernels"
    tolerance: float = FLOAT_TOLERANCE

    def installed_version(self) -> str:
        try:
            return importlib.metadata.version(self.distribution)
        except importlib.metadata.PackageNotFoundError:
            raise ToolError(
                f"{self.name} is not installed; run: pip install {self.distribution}=={self.pinned_version}"
            ) from None


FRAMEWORKS = {
    "litert": Framework("LiteRT", "ai-edge-litert", "2.4.1"),
    "tflite-micro": Framework("tflite-micro", "tflite-micro", "0.dev20261023182759"),
    "onnxruntime": Framework("ONNX Runtime", "onnxruntime", "1.32.0", "CPU kernels", _VECTOR_TOLERANCE),
    "qnnpack": Framework("PyTorch", "torch", "2.13.0", "QNNPACK engine", _VECTOR_TOLERANCE),
}

_CHILD = Path(__file__).with_name("oracle_child.py")


def differences(actual: np.ndarray, expected: np.ndarray, tolerance: float = FLOAT_TOLERANCE) -> np.ndarray:
    """Where two tensors of one shape disagree: integers in any bit, floats by more than the tolerance."""
    if expected.dtype.kind != "f":
        return actual != expected
    largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return ~np.isclose(actual, expected, rtol=0, atol=tolerance * largest, equal_nan=True)


def agree(actual: np.ndarray, expected: np.ndarray, tolerance: float = FLOAT_TOLERANCE) -> bool:
    """Whether a tensor counts as equal to a framework's."""
    alike = (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    return alike and not differences(actual, expected, tolerance).any()


@dataclass(frozen=True)
class FrameworkResult:
    name: str
    version: str
    tensors: list[dict[str, np.ndarray]]
    """For each sample, every tensor of the graph that is neither a constant nor internal."""


Feeds = Mapping[str, np.ndarray]


def run_framework(
    model_path: Path, arithmetic_name: str, samples: Sequence[Feeds], timeout: float | None = None
) -> FrameworkResult:
    """`timeout` is in seconds. By default it grows with the work."""
    return _run(model_path, Arithmetic.named(arithmetic_name).name, samples, timeout)


def run_default_interpreter(model_path: Path, samples: Sequence[Feeds]) -> FrameworkResult:
    """The outputs of a .tflite file as `Interpreter(path)` gives them, with XNNPACK."""
    return _run(model_path, "litert", samples, None, by_default=True)


def run_trace(graph: Graph, trace: bytes, samples: Sequence[Feeds]) -> FrameworkResult:
    """Has PyTorch make again the calls that a module made when it was compiled into `graph`."""
    from systola.frontends.pytorch import CONVERTERS, recording

    imported, document = recording.reopen(graph, trace, CONVERTERS)
    return _exchange(imported, trace, samples, None, "the program", document=document)


def _run(
    path: Path, arithmetic: str, samples: Sequence[Feeds], timeout: float | None, by_default: bool = False
) -> FrameworkResult:
    framework, imported = FRAMEWORKS[arithmetic], import_file(path)
    graph = imported.graph
    if not can_run(arithmetic, imported.arithmetic):
        raise InputError(f"{path}: {framework.name} cannot run this kind of model")
    if arithmetic == "onnxruntime":
        from systola.frontends.onnx import exact, file

        shown = [origin.name for origin in imported.origins.values()]
        model, settings = exact.prepared(file.load(path, read_content(path)), shown)
        return _exchange(imported, model, samples, timeout, str(path), settings=settings)
    indices = tensor_indices(path)
    inner = [tensor.name for tensor in graph.tensors.values() if tensor.data is None and not tensor.internal]
    origins = {
        name: Origin(str(indices[name]), tuple(range(len(graph.tensors[name].shape))))
        for name in (graph.outputs if by_default else inner)
    }
    imported = Imported(graph, arithmetic, origins)
    return _exchange(imported, read_content(path), samples, timeout, str(path), by_default=by_default)


def can_run(arithmetic: str, default_arithmetic: str) -> bool:
    """Whether the framework of `arithmetic` takes the kind of model that has this default."""
    return Arithmetic.named(arithmetic).family is Arithmetic.named(default_arithmetic).family


def _exchange(
    imported: Imported,
    model: bytes,
    samples: Sequence[Feeds],
    timeout: float | None,
    label: str,
    **options: object,
) -> FrameworkResult:
    """Asks the child for the origins of the graph's tensors, and gives them in the graph's layout."""
    graph, framework = imported.graph, FRAMEWORKS[imported.arithmetic]
    version = framework.installed_version()
    for sample in samples:
        graph.check_feeds(sample)
    if timeout is None:
        timeout = 60 + len(samples) * (1 + sum(map(graph.macs, graph.nodes)) / 1e7)
    with tempfile.TemporaryDirectory(prefix="systola-") as directory:
        folder = Path(directory)
        request = {
            "framework": imported.arithmetic,
            "model": str(folder / "model"),
            **options,
            "samples": len(samples),
            "inputs": graph.inputs,
            "tensors": [origin.name for origin in imported.origins.values()],
            "arena_bytes": 2**20 + 4 * sum(tensor.nbytes + 256 for tensor in graph.tensors.values()),
        }
        (folder / "model").write_bytes(model)
        (folder / "request.json").write_text(json.dumps(request))
        for number, sample in enumerate(samples):
            np.savez(folder / f"inputs{number}.npz", *(sample[name] for name in graph.inputs))
        _run_child(folder, f"{framework.name} {version}", label, timeout)
        tensors = []
        for number in range(len(samples)):
            with np.load(folder / f"tensors{number}.npz") as arrays:
                pairs = zip(imported.origins.items(), arrays.values(), strict=True)
                tensors.append({name: _laid_out(array, origin) for (name, origin), array in pairs})
    for name, array in (item for sample in tensors for item in sample.items()):
        if array.size != graph.tensors[name].size:
            raise InputError(
                f"{label}: {framework.name} gives {name!r} the shape {array.shape}, "
                f"and Systola {graph.tensors[name].shape}"
            )
    return FrameworkResult(framework.name, version, tensors)


def _laid_out(array: np.ndarray, origin: Origin) -> np.ndarray:
    return array.transpose(origin.order) if array.ndim == len(origin.order) else array


def _run_child(folder: Path, framework: str, label: str, timeout: float) -> None:
    command = [sys.executable, "-P", str(_CHILD), str(folder)]
    try:
        child = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=timeout)
    except subprocess.TimeoutExpired:
        raise ToolError(f"{framework} did not finish within {timeout:g} s; try fewer samples") from None
    if child.returncode == 0:
        return
    said = " ".join(child.stderr.strip().splitlines()[-3:])
    if not (folder / "imported").exists():
        raise ToolError(f"{framework} does not load; install it again. {said}")
    how = f"aborted ({signal.strsignal(-child.returncode)}) on" if child.returncode < 0 else "refused"
    raise InputError(f"{label}: {framework} {how} this model, so it cannot be compared. {said}".strip())
