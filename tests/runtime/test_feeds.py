"""The choice of feed, on a core without a bus master."""

import pytest

from runtime.boards import Board
from support.devices import assert_runs_exactly, program_for, residual_network
from systola import Config, Device, InferenceSession
from systola.errors import InputError
from systola.spec import registers

GRAPH = residual_network()


class Masterless(Board):
    """Says what a core with dma=false says, and has no memory for it."""

    def read(self, offset):
        only_feed = registers.TRANSFER.pack(only_feed=1) if offset == registers.TRANSFER.offset else 0
        return super().read(offset) | only_feed

    def allocate(self, size):
        pytest.fail("memory was allocated for a core that cannot reach it")


def test_without_a_bus_master_the_feed_is_mmio_and_dma_is_refused():
    device, program = Device(Masterless()), program_for(GRAPH, "tiny")
    assert device.config.dma is False
    assert assert_runs_exactly(device.load(program), GRAPH)["feed"] == "mmio"
    with pytest.raises(InputError, match=r"needs a bus master, and this device has none \(dma=false\)"):
        device.load(program, feed="dma")


def test_a_session_refuses_dma_before_it_builds_a_simulator(monkeypatch):
    monkeypatch.setattr("systola.runtime.device.open_bus", lambda *_: pytest.fail("a simulator was opened"))
    with pytest.raises(InputError, match="needs a bus master"):
        InferenceSession(program_for(GRAPH, "tiny"), Config.preset("tiny", dma=False), feed="dma")
