"""Devices, the models loaded on them, and their queue of jobs."""

import contextlib
import dataclasses
import logging
import numbers
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from types import TracebackType

import numpy as np

from systola.compiler.memory import aligned
from systola.errors import DeviceError, DeviceTimeoutError, InputError, SystolaError
from systola.graph.model import Graph
from systola.runtime import debugging
from systola.runtime.backends import open_bus
from systola.runtime.bindings import Block, Part, Request, checked_request
from systola.runtime.bus import Buffer, Bus
from systola.runtime.debugging import Debug
from systola.runtime.executors import GoldenExecutor, Inference, NpuExecutor, host_memory
from systola.runtime.npu import Npu, choose_feed
from systola.runtime.program import Program
from systola.runtime.report import Report
from systola.runtime.tensors import TensorInfo, info
from systola.spec.commands import Region
from systola.spec.config import Config, ConfigLike, MemoryModel, differences, resolve

_SPARE_SECONDS = 60
_ESTIMATE_MARGIN = {"dma": 10, "mmio": 200}

_log = logging.getLogger("systola")


def _as_outcome(error: BaseException) -> Exception:
    """Ctrl-C belongs to the caller that it interrupts, not to those who wait for the job later."""
    return error if isinstance(error, Exception) else DeviceError("the job was interrupted")


class Job:
    """One inference, from `Model.submit`."""

    def __init__(self, model: "Model", request: Request) -> None:
        self._model, self._buffers = model, request.buffers
        self._inference: Inference = model._executor.infer(request)
        self._unshown = [dict(request.values)] if model._debug else []
        """The inputs, until a thread takes them for the debug callback."""
        self._outcome: list[np.ndarray] | Exception | None = None
        self.report: Report | None = None
        """Set once the job has finished."""

    def wait(self, timeout: float | None = None) -> list[np.ndarray]:
        """The outputs, in the model's order.

        `timeout` is in seconds, and by default far more than the job and those before it should take. A job
        that runs out of time, or is interrupted, is cancelled.
        """
        if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout >= 0):
            raise InputError(f"timeout is {timeout!r}; give a number of seconds, or None")
        device = self._model._device
        seconds = sum(job._model._timeout for job in list(device._jobs)) if timeout is None else timeout
        deadline = time.monotonic() + seconds
        try:
            while self._outcome is None:
                with device._lock:
                    if self._outcome is None:
                        device._advance()
                if self._outcome is None and time.monotonic() > deadline:
                    raise DeviceTimeoutError(f"the inference did not finish within {seconds:.3g} s")
        except BaseException as error:
            with device._lock:
                device._cancel(self, _as_outcome(error))
            raise
        if isinstance(self._outcome, Exception):
            raise self._outcome
        self._show_layers(self._outcome)
        return self._outcome[: len(self._model._graph.outputs)]

    def _show_layers(self, outputs: list[np.ndarray]) -> None:
        """Once for a job, and without the device's lock, so that the callback may use the device."""
        debug, compiled = self._model._debug, self._model._program._compiled
        try:
            inputs = self._unshown.pop()
        except IndexError:
            return
        assert debug is not None
        for layer in debugging.layers(
            compiled, inputs | dict(zip(compiled.graph.outputs, outputs, strict=True))
        ):
            debug(layer)


class Model:
    """A program on a device, from `Device.load`."""

    def __init__(
        self, device: "Device", graph: Graph, program: Program, feed: str, debug: Debug | None
    ) -> None:
        """For `debug`, the program has more outputs than `graph`."""
        self._device, self._graph, self._program, self._debug = device, graph, program, debug
        npu, compiled = device._npu, program._compiled
        self._dma = npu is not None and feed == "dma"
        self._executor = (
            NpuExecutor(compiled, npu, feed, graph.outputs)
            if npu
            else GoldenExecutor(compiled, device.config, feed)
        )
        cycles = sum(segment.marks[-1] for segment in compiled.segments) * _ESTIMATE_MARGIN[feed]
        self._timeout = _SPARE_SECONDS + cycles / (npu.bus if npu else Bus).slowest_clock

    def get_inputs(self) -> list[TensorInfo]:
        return [info(self._graph.tensors[name]) for name in self._graph.inputs]

    def get_outputs(self) -> list[TensorInfo]:
        return [info(self._graph.tensors[name]) for name in self._graph.outputs]

    @property
    def memory(self) -> dict[str, int]:
        """The external memory that it takes, in bytes: for each region, and `total`."""
        return self._program.memory

    def _check_open(self) -> None:
        self._device._check_open()
        if self not in self._device._models:
            raise DeviceError("the model is closed; load its program again")

    def allocate(self) -> tuple[dict[str, Buffer], dict[str, Buffer]]:
        """New buffers for the inputs and for the outputs, by name, that the NPU can use in place.

        They outlive the model. Free each one, or close the device.
        """
        device, graph = self._device, self._graph
        names = {Region.INPUT: graph.inputs, Region.OUTPUT: graph.outputs}
        made: dict[tuple[Region, str], Part] = {}

        def add(region: Region, size: int, offsets: Mapping[str, int], stands_for: object = None) -> None:
            if any((region, name) in made for name in offsets) or not offsets:
                return
            memory = device._npu.bus.allocate(size) if device._npu and self._dma else host_memory(size)
            block = Block(memory, self._dma, stands_for)
            for name, offset in offsets.items():
                made[region, name] = Part(block, offset, graph.tensors[name].nbytes, device._free)
                device._parts.add(made[region, name])

        with device._lock:
            self._check_open()
            try:
                for port in self._executor.ports():
                    add(port.region, port.size, port.offsets, port)
                for region, own in names.items():
                    for name in own:
                        add(region, aligned(graph.tensors[name].nbytes), {name: 0})
            except BaseException:
                for part in made.values():
                    device._give_back(part)
                raise
        return (
            {name: made[Region.INPUT, name] for name in graph.inputs},
            {name: made[Region.OUTPUT, name] for name in graph.outputs},
        )

    def submit(
        self, inputs: Mapping[str, np.ndarray | Buffer], outputs: Mapping[str, Buffer] | None = None
    ) -> Job:
        """Queues an inference. Jobs run in order.

        An array is copied at once. A `Buffer` is used in place, so leave it alone until the job has finished.
        """
        device = self._device
        job = Job(
            self, checked_request(self._graph, inputs, {} if outputs is None else outputs, dma=self._dma)
        )
        with device._lock:
            self._check_open()
            if any(isinstance(buffer, Part) and buffer not in device._parts for buffer in job._buffers):
                raise InputError("one of the buffers has been freed, or belongs to another device")
            device._jobs.append(job)
            if len(device._jobs) == 1:
                device._advance()
        return job

    def close(self) -> None:
        """Cancels the model's unfinished jobs, and frees its memory."""
        with self._device._lock:
            self._device._unload(self, "the model was closed")


class Device:
    """An NPU behind a `Bus`, which it takes over. Threads may share it."""

    def __init__(self, bus: Bus) -> None:
        if not isinstance(bus, Bus):
            raise InputError(f"{bus!r} is no Bus; to name a back end, use Device.open")
        self._set_up(Npu(bus, MemoryModel()), None)

    def _set_up(self, npu: Npu | None, config: Config | None) -> None:
        self._npu, self._config = npu, npu.config if npu else config
        self._lock, self._closed = threading.Lock(), False
        self._jobs: deque[Job] = deque()
        self._models: list[Model] = []
        self._parts: set[Part] = set()
        self._on_progress: Callable[[], None] = lambda: None

    @classmethod
    def open(cls, backend: str = "auto", config: ConfigLike = "small") -> "Device":
        """`backend` is `auto`, a simulator, `golden`, or a board such as `uio:/dev/uio0`.

        A board is what its registers say, whatever hardware `config` describes.
        """
        settings, device = resolve(config), cls.__new__(cls)
        bus = None if backend == "golden" else open_bus(backend, settings)
        try:
            device._set_up(None if bus is None else Npu(bus, settings.memory), settings)
        except BaseException:
            if bus is not None:
                bus.close()
            raise
        return device

    @property
    def config(self) -> Config:
        """As the hardware's registers give it."""
        assert self._config is not None
        return self._config

    def load(self, program: Program, *, feed: str | None = None, debug: Debug | None = None) -> Model:
        """Copies the program to the device's memory. `feed` is `dma` or `mmio`; by default `dma` if possible.

        With `debug`, the model is compiled again without fusion, and `Job.wait` calls it for each layer.
        """
        if not isinstance(program, Program):
            raise InputError(f"{program!r} is no Program; get one from systola.compile or Program.load")
        if debug is not None and not callable(debug):
            raise InputError(f"debug is {debug!r}; give a function that takes a layer, or None")
        feed = self._choose_feed(feed)
        check_fits(program, self.config)
        loaded = program if debug is None else Program(debugging.exposing(program._compiled))
        with self._lock:
            self._check_open()
            self._models.append(Model(self, program._compiled.graph, loaded, feed, debug))
            return self._models[-1]

    def _choose_feed(self, feed: str | None) -> str:
        if feed is None and self.config.dma and self._npu and not self._npu.bus._has_memory:
            _log.warning("the board has no memory for the dma feed, so the feed is mmio, which is slower")
            return "mmio"
        return choose_feed(feed, self.config)

    def _free(self, part: Part) -> None:
        with self._lock:
            self._give_back(part)

    def close(self) -> None:
        """Cancels unfinished jobs, and frees the models' memory."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            for model in list(self._models):
                self._unload(model, "the device was closed")
            for part in list(self._parts):
                self._give_back(part)
            if self._npu:
                self._npu.bus.close()

    def __enter__(self) -> "Device":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    # The callers of the methods below hold the lock.

    def _check_open(self) -> None:
        if self._closed:
            raise DeviceError("the device is closed")

    def _advance(self) -> None:
        """Takes the oldest job to its next wait."""
        job = self._jobs[0]
        try:
            next(job._inference)
        except StopIteration as finished:
            outputs, job.report = finished.value
            self._jobs.popleft()
            job._outcome = outputs
        except BaseException as error:
            self._cancel(job, _as_outcome(error))
            if not isinstance(error, Exception):
                raise
        self._on_progress()

    def _cancel(self, job: Job, reason: Exception) -> None:
        if job._outcome is None:
            job._outcome = reason
        if job in self._jobs:
            running = job is self._jobs[0]
            self._jobs.remove(job)
            # A device that will not stop says so again when the next job starts.
            if running and self._npu:
                with contextlib.suppress(SystolaError):
                    self._npu.stop()

    def _give_back(self, part: Part) -> None:
        if part in self._parts:
            for job in [job for job in self._jobs if part in job._buffers]:
                self._cancel(job, DeviceError("one of the job's buffers was freed"))
            self._parts.remove(part)
            part._block.parts.remove(part)
            if not part._block.parts:
                part._block.buffer.free()

    def _unload(self, model: Model, reason: str) -> None:
        if model in self._models:
            self._models.remove(model)
            for job in [job for job in self._jobs if job._model is model]:
                self._cancel(job, DeviceError(reason))
            model._executor.free()


def on_board(asked: Config, board: Config) -> Config:
    """What to compile for, when the user has described the board."""
    if different := differences(asked, board):
        raise InputError(
            f"the board is other hardware than the config (config vs board: {', '.join(different)}); "
            "leave the config out, and the board's own is used"
        )
    return dataclasses.replace(asked, dma=board.dma)


def check_fits(program: Program, config: Config) -> None:
    if different := differences(program.config, config):
        raise InputError(
            f"the program was compiled for other hardware (program vs device: {', '.join(different)}); "
            "compile it again for this config"
        )
