"""The C driver behind the interface of `systola.Device`, so that the same tests can drive either."""

import types

from firmware.sanitized.library import FEEDS, Host, Loaded, Status, blob_of, call, raw
from systola.errors import DeviceError, DeviceTimeoutError, InputError
from systola.runtime.npu import _FAULTS
from systola.spec.registers import COMMAND_SET, Fault, Source

_ERRORS = {
    Status.NO_DEVICE: (DeviceError, "this is no Systola"),
    Status.COMMAND_SET: (DeviceError, "the device has command set {command_set}"),
    Status.TIMEOUT: (DeviceTimeoutError, "did not finish within 0 s"),
    Status.STUCK: (DeviceTimeoutError, "memory does not answer; reset the device"),
    Status.CANCELLED: (DeviceError, "the job was interrupted"),
}
"""Each status as the error that Python gives for the same cause."""


def _error(status, **details):
    kind, message = _ERRORS[status]
    return kind(message.format(**details))


def _fault(fault):
    source = "fetched" if fault.source == Source.FETCH else Source(fault.source).name.lower()
    message = _FAULTS[Fault(fault.code)].format(source=source, command=fault.command, address=fault.address)
    return (DeviceTimeoutError if fault.code == Fault.WATCHDOG else DeviceError)(message)


class Job:
    def __init__(self, loaded, feeds):
        self._loaded, self._outcome = loaded, None
        feed = next(name for name, value in FEEDS.items() if value == loaded.job.feed)
        self.report = types.SimpleNamespace(to_dict=lambda: {"feed": feed})
        loaded.set_inputs(feeds)
        if (status := call("start_with_interrupt", loaded.job, None, None)) != Status.OK:
            self._outcome = _error(status)

    def finish(self, timeout=None):
        host, job = self._loaded.host, self._loaded.job
        if self._outcome is not None:
            return
        try:
            while (
                status := call("poll", job) if timeout is None else call("wait", job, 0)
            ) == Status.RUNNING:
                if host.bus.wait_for_interrupt(1):
                    raw("handle_interrupt", host.device)
        except KeyboardInterrupt:
            assert call("reset", host.device) == Status.OK
            self._outcome = _error(call("poll", job))
            raise
        if status == Status.OK:
            self._outcome = self._loaded.outputs()
        else:
            self._outcome = _fault(job.fault) if status == Status.FAULT else _error(status)

    def wait(self, timeout=None):
        self.finish(timeout)
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome


class Device:
    """C has no queue, so a job is finished before the next one starts."""

    def __init__(self, bus):
        self._host, self._last = Host(bus), None
        if self._host.opened != Status.OK:
            raise _error(self._host.opened, command_set=bus.read(COMMAND_SET.offset))

    def load(self, program, feed="dma"):
        content = blob_of(program)
        status, differences = Loaded(self._host, content, "mmio").differences()
        if status == Status.CONFIG:
            raise InputError(f"program vs device: {differences}")
        loaded = Loaded(self._host, content, feed)
        assert loaded.bind() == Status.OK
        return types.SimpleNamespace(submit=lambda feeds: self._submit(loaded, feeds))

    def _submit(self, loaded, feeds):
        if self._last:
            self._last.finish()
        self._last = Job(loaded, feeds)
        return self._last
