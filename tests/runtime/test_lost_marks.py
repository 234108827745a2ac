"""A host that reads the queue of marks too late."""

import pytest

from runtime.boards import Board
from support.devices import assert_runs_exactly, program_for
from support.tflite_builder import GraphBuilder
from systola import Device
from systola.spec import registers
from systola.spec.config import MARK_QUEUE_DEPTH
from systola_cli.profiling import charts
from systola_cli.reports import layer_table


class Late(Board):
    """Lets the NPU run on for `naps[0]` cycles at its first wait, and so on."""

    def __init__(self, naps):
        super().__init__()
        self._naps = list(naps)

    def wait_for_interrupt(self, timeout):
        until = self.simulator.simulated_cycles() + (self._naps.pop(0) if self._naps else 0)
        while self.simulator.simulated_cycles() < until:
            self.read(registers.ID.offset)
        return super().wait_for_interrupt(timeout)


@pytest.mark.parametrize("share", [0.6, 1.1], ids=["in mid-run", "until the end"])
def test_layers_whose_marks_may_be_lost_are_counted_together_and_say_so(share, caplog):
    builder = GraphBuilder().input((1, 4))
    for index in range(3 * MARK_QUEUE_DEPTH):
        builder.dense(4 + 4 * (index % 3))
    graph = builder.build()
    program = program_for(graph, "tiny")
    prompt = assert_runs_exactly(Device(Board()).load(program), graph)
    assert (caplog.messages, any("counted_in" in layer for layer in prompt["layers"])) == ([], False)

    late = assert_runs_exactly(Device(Late([share * prompt["cycles"]])).load(program), graph)
    sure, unsure, last = late["layers"][:32], late["layers"][32:], graph.nodes[-1].name
    assert (late["cycles"], sure) == (prompt["cycles"], prompt["layers"][:32])
    assert {layer["counted_in"] for layer in unsure} == {last}
    rest = sum(layer["cycles"] for layer in prompt["layers"][32:])
    assert [layer["cycles"] for layer in unsure] == [0] * 63 + [rest]
    assert f"64 layers from {graph.nodes[32].name} on are counted together in {last}" in caplog.text
    assert layer_table(late).rows[40][-1] == f"npu: marks lost, counted in {last}"
    roofline = charts.roofline(late, 4, 100)
    assert (len(roofline.layers), roofline.whole) == (32, charts.roofline(prompt, 4, 100).whole)
