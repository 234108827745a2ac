"""Devices, their models and their jobs."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from runtime.boards import Board, CachingBoard
from support.devices import (
    CONFIGS,
    assert_outputs_equal,
    assert_runs_exactly,
    golden_outputs,
    program_for,
    residual_network,
    verilator_bus,
)
from support.tflite_builder import GraphBuilder, random_feeds
from systola import Device
from systola.errors import DeviceError, DeviceTimeoutError, InputError
from systola.spec import registers
from systola.spec.config import MARK_QUEUE_DEPTH, MARK_WORDS

GRAPH = residual_network()


@pytest.mark.parametrize("config", CONFIGS)
def test_mmio_gives_the_same_outputs_without_the_bus_master(config):
    bus = verilator_bus(config)
    device, program = Device(bus), program_for(GRAPH, config)
    assert assert_runs_exactly(device.load(program, feed="mmio"), GRAPH)["feed"] == "mmio"
    assert (bus.master_requests(), bus.buffers) == (0, {})
    assert assert_runs_exactly(device.load(program), GRAPH)["feed"] == "dma"
    assert bus.master_requests() > 0


def test_a_run_leaves_its_input_and_its_program_as_they_were():
    bus, feeds = verilator_bus("cramped_4x8"), random_feeds(GRAPH)
    model = Device(bus).load(program_for(GRAPH, "cramped_4x8"))
    first = model.submit(feeds).wait()
    memory = [data.tobytes() for data in bus.buffers.values()]
    assert any(content.startswith(feeds["input_0"].tobytes()) for content in memory)
    assert_outputs_equal(GRAPH, model.submit(feeds).wait(), first)
    assert [data.tobytes() for data in bus.buffers.values()] == memory


def test_queued_jobs_keep_their_own_inputs_and_outputs():
    model = Device(Board()).load(program_for(GRAPH, "tiny"))
    reused, jobs = np.empty((1, 10, 10, 3), np.int8), []
    for seed in range(3):
        reused[:] = random_feeds(GRAPH, seed)["input_0"]
        jobs.append(model.submit({"input_0": reused}))
    outputs = [job.wait() for job in reversed(jobs)][::-1]
    for seed in range(3):
        assert_outputs_equal(GRAPH, outputs[seed], golden_outputs(GRAPH, random_feeds(GRAPH, seed)))


def test_a_write_back_cache_is_cleaned_before_the_start_and_invalidated_after_the_end():
    graph = GraphBuilder().input((1, 24, 24, 8)).conv(8, 3).conv(8, 3).build()
    program = program_for(graph, "cramped_4x8")
    assert program.memory["scratch"] > 0
    model = Device(CachingBoard("cramped_4x8")).load(program)
    for seed in range(2):
        assert_runs_exactly(model, graph, seed)


def test_a_program_for_other_hardware_is_refused_before_any_dma():
    bus = verilator_bus("tiny")
    with pytest.raises(InputError, match="program vs device: rows 8 vs 4, columns 8 vs 4, lanes"):
        Device(bus).load(program_for(GRAPH, "small"))
    assert (bus.master_requests(), bus.buffers) == (0, {})


@pytest.mark.parametrize("feed", ["dma", "mmio"])
def test_every_layer_is_counted_when_there_are_more_than_the_mark_queue_holds(feed):
    builder = GraphBuilder().input((1, 4))
    for _ in range(3 * MARK_QUEUE_DEPTH):
        builder.dense(4)
    graph, bus = builder.build(), verilator_bus("tiny")
    model = Device(bus).load(program_for(graph, "tiny"), feed=feed)
    before = bus.simulated_cycles()
    report = assert_runs_exactly(model, graph)
    cycles = [layer["cycles"] for layer in report["layers"]]
    assert 0 < min(cycles) <= max(cycles) < report["cycles"] / 10
    assert sum(cycles) == report["cycles"] == bus.read(registers.CYCLES.offset)
    # Outside the run, the driver makes some 30 accesses of 3 cycles, and reads at most half a queue of marks.
    outside = bus.simulated_cycles() - before - report["cycles"]
    assert 0 < outside <= 3 * (40 + MARK_QUEUE_DEPTH // 2 * MARK_WORDS)


def test_cycles_go_to_the_layer_that_does_the_work():
    graph = GraphBuilder().input((1, 8, 8, 4)).conv(16).conv(16, 5).conv(2).build()
    report = assert_runs_exactly(Device(Board()).load(program_for(graph, "tiny")), graph)
    heavy = report["layers"][1]
    assert heavy["macs"] == 8 * 8 * 16 * 16 * 25
    assert heavy["cycles"] > 0.9 * report["cycles"] > 0.9 * heavy["macs"] / 16


def test_threads_share_a_device_among_several_models_and_feeds():
    device = Device(Board())

    def work(seed):
        graph = residual_network(seed)
        model = device.load(program_for(graph, "tiny"), feed=("dma", "mmio")[seed % 2])
        for sample in range(4):
            assert_runs_exactly(model, graph, sample)
        model.close()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_thread_gets_its_time_out_while_another_waits_for_a_long_job():
    entered, released = threading.Event(), threading.Event()

    class Held(Board):
        def wait_for_interrupt(self, timeout):
            entered.set()
            return released.wait(timeout) and super().wait_for_interrupt(timeout)

    model = Device(Held()).load(program_for(GRAPH, "tiny"))
    with ThreadPoolExecutor(1) as pool:
        long_job = pool.submit(assert_runs_exactly, model, GRAPH)
        entered.wait()
        try:
            with pytest.raises(DeviceTimeoutError):
                model.submit(random_feeds(GRAPH)).wait(timeout=0)
        finally:
            released.set()
        long_job.result()


def test_closing_a_model_frees_its_memory_and_spares_the_others():
    board = Board()
    device, program = Device(board), program_for(GRAPH, "tiny")
    kept = device.load(program)
    addresses = set(board.simulator.buffers)
    closed = device.load(program)
    cancelled, spared = closed.submit(random_feeds(GRAPH, 1)), kept.submit(random_feeds(GRAPH))
    closed.close()
    closed.close()
    assert set(board.simulator.buffers) == addresses
    with pytest.raises(DeviceError, match="the model was closed"):
        cancelled.wait()
    with pytest.raises(DeviceError, match="the model is closed"):
        closed.submit(random_feeds(GRAPH))
    assert_outputs_equal(GRAPH, spared.wait(), golden_outputs(GRAPH, random_feeds(GRAPH)))


def test_a_load_that_runs_out_of_memory_gives_back_what_it_took():
    class Scarce(Board):
        def allocate(self, size):
            if len(self.simulator.buffers) == 2:
                raise DeviceError("out of memory")
            return super().allocate(size)

    board = Scarce()
    with pytest.raises(DeviceError, match="out of memory"):
        Device(board).load(program_for(GRAPH, "tiny"))
    assert board.simulator.buffers == {}


def test_a_closed_device_keeps_finished_results_and_takes_no_more_work():
    board, program, feeds = Board(), program_for(GRAPH, "tiny"), random_feeds(GRAPH)
    with Device(board) as device:
        model = device.load(program)
        finished, running, queued = (model.submit(feeds) for _ in range(3))
        finished.wait()
    device.close()
    assert (board.read(registers.STATUS.offset), board.simulator.buffers) == (0, {})
    assert_outputs_equal(GRAPH, finished.wait(), golden_outputs(GRAPH, feeds))
    for call in (running.wait, queued.wait, lambda: model.submit(feeds), lambda: device.load(program)):
        with pytest.raises(DeviceError, match=r"the device (is|was) closed"):
            call()
