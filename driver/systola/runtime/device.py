"""Devices, the models loaded on them, and their queue of jobs."""

import contextlib
import numbers
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from types import TracebackType

import numpy as np

from systola.compiler.pipeline import Compiled
from systola.errors import DeviceError, DeviceTimeoutError, InputError, SystolaError
from systola.runtime.backends import open_bus
from systola.runtime.bus import Bus
from systola.runtime.executors import GoldenExecutor, Inference, NpuExecutor, checked_feeds
from systola.runtime.npu import Npu, choose_feed
from systola.runtime.program import Program
from systola.runtime.report import Report
from systola.spec.config import Config, ConfigLike, MemoryModel, differences, resolve

_SPARE_SECONDS = 60
_ESTIMATE_MARGIN = {"dma": 10, "mmio": 200}


def _as_outcome(error: BaseException) -> Exception:
    """Ctrl-C belongs to the caller that it interrupts, not to those who wait for the job later."""
    return error if isinstance(error, Exception) else DeviceError("the job was interrupted")


class Job:
    """One inference, from `Model.submit`."""

    def __init__(self, model: "Model", inference: Inference) -> None:
        self._model, self._inference = model, inference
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
        return self._outcome


class Model:
    """A program on a device, from `Device.load`."""

    def __init__(self, device: "Device", compiled: Compiled, feed: str) -> None:
        self._device, self._graph = device, compiled.graph
        npu = device._npu
        self._executor = (
            NpuExecutor(compiled, npu, feed) if npu else GoldenExecutor(compiled, device.config, feed)
        )
        cycles = sum(segment.marks[-1] for segment in compiled.segments) * _ESTIMATE_MARGIN[feed]
        self._timeout = _SPARE_SECONDS + cycles / (npu.bus if npu else Bus).slowest_clock

    def submit(self, inputs: Mapping[str, np.ndarray]) -> Job:
        """Copies the inputs and queues an inference. Jobs run in order."""
        device = self._device
        job = Job(self, self._executor.infer(checked_feeds(self._graph, inputs)))
        with device._lock:
            device._check_open()
            if self not in device._models:
                raise DeviceError("the model is closed; load its program again")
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
        self._on_progress: Callable[[], None] = lambda: None

    @classmethod
    def open(cls, backend: str = "auto", config: ConfigLike = "small") -> "Device":
        """`backend` is `auto`, `verilator`, `amaranth`, `golden` or one that another package registers."""
        settings, device = resolve(config), cls.__new__(cls)
        device._set_up(
            None if backend == "golden" else Npu(open_bus(backend, settings), settings.memory), settings
        )
        return device

    @property
    def config(self) -> Config:
        """As the hardware's registers give it."""
        assert self._config is not None
        return self._config

    def load(self, program: Program, *, feed: str | None = None) -> Model:
        """Copies the program to the device's memory. `feed` is `dma` or `mmio`; by default the faster."""
        if not isinstance(program, Program):
            raise InputError(f"{program!r} is no Program; get one from systola.compile or Program.load")
        feed = choose_feed(feed, self.config)
        check_fits(program, self.config)
        with self._lock:
            self._check_open()
            self._models.append(Model(self, program._compiled, feed))
            return self._models[-1]

    def close(self) -> None:
        """Cancels unfinished jobs, and frees the models' memory."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            for model in list(self._models):
                self._unload(model, "the device was closed")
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

    def _unload(self, model: Model, reason: str) -> None:
        if model in self._models:
            self._models.remove(model)
            for job in [job for job in self._jobs if job._model is model]:
                self._cancel(job, DeviceError(reason))
            model._executor.free()


def check_fits(program: Program, config: Config) -> None:
    if different := differences(program.config, config):
        raise InputError(
            f"the program was compiled for other hardware (program vs device: {', '.join(different)}); "
            "compile it again for this config"
        )
