"""The inputs of a run, from files or from a seed."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

import numpy as np

from systola.errors import InputError
from systola.graph.model import Graph, Tensor
from systola.graph.validate import place
from systola.runtime import files, tensors
from systola_cli.inputs import arrays, pictures, reals, text
from systola_cli.inputs.reals import Normalisation

Feeds = dict[str, np.ndarray]

RAW_SUFFIXES = (".bin", ".dat", ".raw")
TEXT_SUFFIXES = (".tensor", ".txt", ".csv", ".tsv")

_Kind = Literal["arrays", "raw data", "text", "a picture"]
_LIMITS: dict[_Kind, int] = {
    "arrays": arrays.LIMIT,
    "raw data": arrays.LIMIT,
    "text": text.LIMIT,
    "a picture": pictures.LIMIT,
}


class Samples(Protocol):
    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Feeds]: ...


def gather(
    graph: Graph,
    paths: Sequence[Path],
    random: int | None,
    seed: int,
    normalisation: Normalisation | None = None,
) -> Samples:
    if bool(paths) == bool(random):
        raise InputError("give either --input FILE... or --random N")
    if random and normalisation:
        raise InputError("--mean and --scale are for --input, not for --random")
    return _RandomSamples(graph, random, seed) if random else _read(graph, paths, normalisation)


@dataclass(frozen=True)
class _RandomSamples:
    graph: Graph
    count: int
    seed: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Feeds]:
        rng = np.random.default_rng(self.seed)
        for _ in range(self.count):
            yield {name: self._draw(self.graph.tensors[name], rng) for name in self.graph.inputs}

    def _draw(self, tensor: Tensor, rng: np.random.Generator) -> np.ndarray:
        if tensor.name in self.graph.fixed_inputs:
            return np.array(self.graph.fixed_inputs[tensor.name], tensor.dtype).reshape(tensor.shape)
        if tensor.dtype.kind != "f":
            limits = np.iinfo(tensor.dtype)
            return rng.integers(limits.min, limits.max, tensor.shape, tensor.dtype, endpoint=True)
        coded = reals.quantized_form(self.graph, tensor.name)
        low, high = reals.real_range(coded) if coded else (-1, 1)
        return rng.uniform(low, high, tensor.shape).astype(tensor.dtype)


@dataclass(frozen=True)
class _StoredSamples:
    groups: Sequence[Mapping[str, np.ndarray]]
    """Each has a stack for every input, and those are equally long."""

    def __len__(self) -> int:
        return sum(max(map(len, stacks.values()), default=0) for stacks in self.groups)

    def __iter__(self) -> Iterator[Feeds]:
        for stacks in self.groups:
            for row in zip(*stacks.values(), strict=True):
                yield dict(zip(stacks, map(np.asarray, row), strict=True))


@dataclass(frozen=True)
class _File:
    path: Path
    kind: _Kind
    content: bytes
    arrays: Mapping[str, arrays.Stored]


def _kind(path: Path, start: bytes) -> _Kind:
    """Raw data and text have no signature, so their suffix tells."""
    suffix = path.suffix.lower()
    if start.startswith(arrays.SIGNATURES) or suffix in (".npy", ".npz"):
        return "arrays"
    return "raw data" if suffix in RAW_SUFFIXES else "text" if suffix in TEXT_SUFFIXES else "a picture"


def _load(path: Path) -> _File:
    with files.reading(path) as file:
        kind = _kind(path, file.peek())
        content = files.whole(file, _LIMITS[kind], kind)
    with place(str(path)):
        return _File(path, kind, content, arrays.members(content) if kind == "arrays" else {})


def _named(graph: Graph, file: _File) -> dict[str, arrays.Stored]:
    """The arrays that bear an input's name or alias, by the input's own name."""
    by_alias = {own: file.arrays[alias] for alias, own in graph.input_aliases.items() if alias in file.arrays}
    return by_alias | {name: file.arrays[name] for name in graph.inputs if name in file.arrays}


def _array_for(graph: Graph, name: str, file: _File) -> arrays.Stored:
    named = _named(graph, file)
    if name in named:
        return named[name]
    if len(graph.inputs) == 1 and "x" in file.arrays:
        return file.arrays["x"]
    if len(file.arrays) == 1 and not named:
        return next(iter(file.arrays.values()))
    raise InputError(
        f"has the arrays {reprlib.repr(list(file.arrays))}, but none is named after the input {name!r}"
    )


def _stack(graph: Graph, name: str, file: _File, normalisation: Normalisation | None) -> np.ndarray:
    tensor, source = graph.tensors[name], str(file.path)
    match file.kind:
        case "arrays":
            return arrays.stack(_array_for(graph, name, file), tensor, normalisation, source)
        case "raw data":
            return arrays.raw_stack(file.content, tensor, normalisation, source)
        case "text":
            real = file.path.suffix.lower() == ".tensor"
            return text.stack(file.content, tensor, normalisation, source, real=real)
        case "a picture":
            return pictures.stack(
                file.content, tensor, reals.quantized_form(graph, name), normalisation, source
            )


def _paired(graph: Graph, sources: Sequence[_File], normalisation: Normalisation | None) -> Feeds:
    """`sources` has the file of each input. Beside a picture, no other input is normalised."""
    by_input, stacks = dict(zip(graph.inputs, sources, strict=True)), {}
    normalised = (
        [name for name, file in by_input.items() if file.kind == "a picture"]
        or [name for name in by_input if tensors.takes_reals(tensors.info(graph.tensors[name]))]
        or list(by_input)
    )
    for name, file in by_input.items():
        with place(str(file.path)):
            stacks[name] = _stack(graph, name, file, normalisation if name in normalised else None)
    counts = {name: len(stack) for name, stack in stacks.items()}
    if len(set(counts.values())) > 1:
        raise InputError(f"the inputs have different numbers of samples: {counts}")
    return stacks


def _read(graph: Graph, paths: Sequence[Path], normalisation: Normalisation | None) -> Samples:
    count = len(graph.inputs)
    if count == 1:
        return _StoredSamples([_paired(graph, [_load(path)], normalisation) for path in paths])
    loaded = [_load(path) for path in paths]
    if all(len(_named(graph, file)) == count for file in loaded):
        return _StoredSamples([_paired(graph, [file] * count, normalisation) for file in loaded])
    if len(loaded) != count:
        raise InputError(
            f"the model takes the inputs {list(graph.inputs)}; give one file for each, in that order, "
            "or .npz files that each have arrays of all these names"
        )
    owners = {name: file for file in loaded for name in _named(graph, file)}
    sources = [owners.get(name, file) for name, file in zip(graph.inputs, loaded, strict=True)]
    return _StoredSamples([_paired(graph, sources, normalisation)])
