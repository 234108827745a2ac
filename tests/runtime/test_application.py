"""What surrounds an inference: descriptions, the pipeline and the debug callback."""

import itertools
import re

import numpy as np
import pytest

from runtime.boards import Board
from support.devices import (
    assert_outputs_equal,
    golden_outputs,
    program_for,
    residual_network,
    through_the_host,
)
from support.tflite_builder import GraphBuilder, random_feeds
from systola import Device, InferenceSession, Pipeline
from systola.errors import InputError
from systola.golden import run_graph
from systola.quant.arithmetic import Arithmetic
from systola.spec import registers
from systola.spec.commands import Region


def identity(shape=(1, 1, 2, 3)):
    graph = (
        GraphBuilder()
        .input(shape, scale=0.5, zero_point=-3, name="x")
        .reshape((1, int(np.prod(shape))))
        .build()
    )
    return InferenceSession(program_for(graph, "tiny"), backend="golden")


def test_a_loaded_model_describes_its_tensors_and_the_memory_that_it_took():
    graph, board = (
        GraphBuilder().input((1, 6), scale=0.5, zero_point=-3).dense(4, scale=2, zero_point=9).build(),
        Board(),
    )
    model = Device(board).load(program_for(graph, "tiny"))
    described = [
        (t.shape, t.dtype, t.scale, t.zero_point) for t in (*model.get_inputs(), *model.get_outputs())
    ]
    assert described == [((1, 6), np.int8, 0.5, -3), ((1, 4), np.int8, 2, 9)]
    assert model.memory["total"] == sum(map(len, board.simulator.buffers.values()))


def test_the_pipeline_normalises_rounds_to_even_saturates_and_dequantizes():
    pipeline = Pipeline(identity(), mean=[10, 20, 30], scale=[0.25, 0.25, 2])
    (reals,) = pipeline.run(np.array([[[11, 23, 255], [15, 19, 0]]], np.uint8)).outputs
    # Before quantizing, these are 0.25, 0.75, 450, 1.25, -0.25 and -60.
    np.testing.assert_array_equal(reals, np.array([[0, 1, 65, 1, 0, -60]], np.float32), strict=True)


def test_a_list_goes_to_the_channels_of_nchw_and_a_stack_gives_a_stack():
    pipeline = Pipeline(identity((1, 3, 1, 2)), mean={"x": [1, 2, 3]})
    (reals,) = pipeline.run({"x": np.stack([np.zeros((3, 1, 2)), np.ones((3, 1, 2))])}).outputs
    assert reals.tolist() == [[-1, -1, -2, -2, -3, -3], [0, 0, -1, -1, -2, -2]]


def test_each_stage_is_timed_apart_and_the_callbacks_have_the_first_and_the_last_word(monkeypatch):
    now = [0]
    monkeypatch.setattr("systola.runtime.application.time.perf_counter", lambda: now[0])

    def preprocess(text):
        now[0] += 3
        return np.array(text.split(), float).reshape(1, 2, 3)

    def postprocess(outputs):
        now[0] += 5
        return int(outputs[0].argmax())

    result = Pipeline(identity(), preprocess=preprocess, postprocess=postprocess).run("1 2 3 9 5 6")
    assert (result.outputs, result.report.to_dict()["backend"]) == (3, "golden")
    stages = ["preprocess", "normalise", "quantize", "infer", "dequantize", "postprocess"]
    assert list(result.seconds.items()) == list(zip(stages, [3, 0, 0, 0, 0, 5], strict=True))


MISTAKES = {
    "could be pixels, codes or real values": lambda: Pipeline(identity()).run(np.zeros((1, 2, 3), np.int8)),
    "has the shape (3, 2, 1), but": lambda: Pipeline(identity()).run(np.zeros((3, 2, 1))),
    "is a list, but must be a numpy array": lambda: Pipeline(identity()).run([1.0]),
    "takes a dict of ['x']": lambda: Pipeline(identity()).run({"y": np.zeros(6)}),
    "mean has 4 numbers": lambda: Pipeline(identity(), mean=[1, 2, 3, 4]),
    "has two axes of that length": lambda: Pipeline(identity((1, 3, 2, 3)), mean=[1, 2, 3]),
    "scale is given for 'y'": lambda: Pipeline(identity(), scale={"y": 1}),
    "scale is nan": lambda: Pipeline(identity(), scale=np.nan).run(np.zeros((1, 2, 3))),
    "postprocess is 3": lambda: Pipeline(identity(), postprocess=3),
    "is no InferenceSession": lambda: Pipeline("model.tflite"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_with_a_pipeline_is_named(message):
    with pytest.raises(InputError, match=re.escape(message)):
        MISTAKES[message]()


def test_the_debug_callback_gets_each_layer_once_in_order_even_those_that_would_be_fused():
    builder = GraphBuilder().input((1, 6, 6, 3)).conv(4, 3)
    skip = builder.last
    graph, seen = through_the_host(builder.depthwise(3).add(skip)).dense(5).build(), []
    device, feeds = Device(Board()), random_feeds(graph)
    job = device.load(program_for(graph, "tiny"), debug=seen.append).submit(feeds)
    assert_outputs_equal(graph, job.wait(), golden_outputs(graph, feeds))
    job.wait()
    golden = run_graph(graph, feeds, Arithmetic.named("litert"))
    assert [(layer.op, layer.placement, len(layer.inputs)) for layer in seen] == [
        ("CONV_2D", "npu", 1),
        ("DEPTHWISE_CONV_2D", "npu", 1),
        ("ADD", "npu", 2),
        ("DEQUANTIZE", "host", 1),
        ("QUANTIZE", "host", 1),
        ("FULLY_CONNECTED", "npu", 1),
    ]
    for layer, node in zip(seen, graph.nodes, strict=True):
        assert (layer.name, tuple(layer.outputs)) == (node.name, node.outputs)
        for name, value in itertools.chain(layer.inputs.items(), layer.outputs.items()):
            np.testing.assert_array_equal(value, golden[name], strict=True)
            assert layer.info[name].shape == value.shape


def test_the_debug_callback_shows_what_the_device_wrote_and_may_use_the_device():
    class Zeroing(Board):
        def wait_for_interrupt(self, timeout):
            raised = super().wait_for_interrupt(timeout)
            self.simulator.buffers[self.read(registers.BASE[Region.OUTPUT].offset)][:] = 0
            return raised

    graph, device, seen = residual_network(), Device(Zeroing()), []

    def debug(layer):
        device.load(program_for(graph, "tiny")).close()
        seen.extend(layer.outputs.values())

    device.load(program_for(graph, "tiny"), debug=debug).submit(random_feeds(graph)).wait()
    assert [value.any() for value in seen] == [False] * len(graph.nodes)
