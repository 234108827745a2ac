"""`verify` on ONNX models."""

import importlib.metadata

import numpy as np

from support.onnx_builder import OnnxBuilder
from support.oracles import require_framework
from systola.frontends.oracle import run_framework
from systola_cli import comparison


def test_onnx_runtime_is_named_and_agrees_where_its_defaults_would_saturate(systola, tmp_path, verilator):
    require_framework("onnxruntime")
    b = OnnxBuilder()
    weights = np.full((2, 2, 1, 1), 127, np.int8)
    x = b.DequantizeLinear(b.input([1, 2, 3, 3], np.uint8), 1.0, np.uint8(0))
    y = b.QuantizeLinear(b.Conv(x, b.DequantizeLinear(weights, 1.0, np.int8(0))), 256.0, np.uint8(0))
    np.save("x.npy", np.full((1, 2, 3, 3), 255, np.uint8))
    ending = systola("verify", b.save(tmp_path / "model.onnx", y), "--input", "x.npy", "--config", "tiny")
    assert ending.code == 0, ending.out + ending.err
    assert f"ONNX Runtime {importlib.metadata.version('onnxruntime')}" in ending.out
    assert "Bit-exact: RTL = golden model = ONNX Runtime" in ending.out


def test_a_mismatch_shows_the_sum_of_a_mean_and_why_onnx_runtime_may_differ(systola, tmp_path, monkeypatch):
    require_framework("onnxruntime")
    b = OnnxBuilder()
    x = b.DequantizeLinear(b.input([1, 1, 2, 2], np.uint8), 0.5, np.uint8(1))
    y = b.QuantizeLinear(b.ReduceMean(x, [2, 3]), 0.5, np.uint8(0))

    def one_step_more(*arguments):
        result = run_framework(*arguments)
        for tensor in result.tensors[0].values():
            tensor += 1
        return result

    monkeypatch.setattr(comparison, "run_framework", one_step_more)
    np.save("x.npy", np.uint8([[[[2, 3], [4, 5]]]]))
    ending = systola("verify", b.save(tmp_path / "model.onnx", y), "--input", "x.npy", "--backend", "golden")
    words = " ".join(ending.out.split())
    assert ending.code == 1
    for phrase in (
        "accumulator 10",
        "count 4",
        "unrounded 2.5",
        "golden 2 framework 3",
        "End to end, 1 of 1",
    ):
        assert phrase in words
    assert "that is the cause. ReduceMean1: ONNX Runtime computes this in float32" in words
