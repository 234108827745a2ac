"""Operators registered from outside, from the model file to the RTL."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import systola
from support.devices import verilator_bus
from support.file_builder import FileBuilder
from systola.graph.custom import DEFINITIONS

ROOT = Path(__file__).parents[2]
CODES = np.arange(-128, 128, dtype=np.int8)
X = np.random.default_rng(0).permutation(CODES).reshape(32, 8)


@pytest.fixture(autouse=True)
def forget_registrations():
    yield
    DEFINITIONS.clear()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tflite"


def custom(builder, inputs, outputs, name="Xor", options=b"\x35"):
    return builder.operator("CUSTOM", inputs, outputs, "NONE", CustomCode=name, CustomOptions=options)


def lone(path, shape=X.shape, dtype=np.int8, output_dtype=None):
    builder = FileBuilder(dtype)
    custom(builder, [builder.input(shape)], [builder.tensor(shape, dtype=output_dtype)])
    return builder.save(path)


def xor(node, codes):
    return (codes ^ node.options[0]).astype(node.outputs[0].dtype)


def xor_table(node):
    dtype = node.inputs[0].dtype
    return xor(node, (np.arange(256) + np.iinfo(dtype).min).astype(dtype))


def register(pattern="elementwise", golden=xor, lowering=xor_table):
    systola.register_operator("Xor", pattern=pattern, golden=golden, lowering=lowering)


def run(model, *inputs):
    verilator_bus("small")
    session = systola.InferenceSession(model, backend="verilator")
    outputs = session.run(None, {t.name: x for t, x in zip(session.get_inputs(), inputs, strict=True)})
    return outputs, session.report.to_dict()


def test_the_example_runs_on_the_host_then_alone_then_fused(capsys):
    verilator_bus("small")
    runpy.run_path(str(ROOT / "examples" / "custom_operator.py"), run_name="__main__")
    out = capsys.readouterr().out
    assert out.count("ran on the host: custom operator 'Snake' has no lowering") == 1
    _, alone, fused = map(int, re.findall(r"(\d+) cycles", out))
    assert fused < alone


@pytest.mark.parametrize("shape", [(), (3,), (2, 5, 7, 9)])
@pytest.mark.parametrize(
    ("dtype", "output_dtype"), [("int8", "int8"), ("uint8", "uint8"), ("int8", "uint8"), ("uint8", "int8")]
)
def test_a_table_runs_on_the_npu(shape, dtype, output_dtype, path):
    register()
    x = np.resize(X, shape).astype(dtype)
    (y,), report = run(lone(path, shape, dtype, output_dtype), x)
    np.testing.assert_array_equal(y, (x ^ 0x35).astype(output_dtype), strict=True)
    assert report["host_ops"] == []


@pytest.mark.parametrize(
    ("pattern", "fused"),
    [
        ("elementwise", [True, True]),
        ("broadcast", [True, True]),
        ("injective", [False, True]),
        ("output_fusable", [False, True]),
        ("reduction", [False, False]),
        ("opaque", [False, False]),
    ],
)
def test_the_pattern_decides_what_fuses(pattern, fused, path):
    register(pattern)
    builder = FileBuilder()
    identity = builder.constant(np.eye(8), np.int8, scale=1, zero_point=0)
    dense = builder.operator("FULLY_CONNECTED", [builder.input(X.shape), identity])
    builder.operator("RELU", [custom(builder, [dense], [builder.tensor(X.shape)])])
    (y,), report = run(builder.save(path), X)
    np.testing.assert_array_equal(y, np.maximum(X ^ 0x35, 3))
    assert [layer["cycles"] == 0 for layer in report["layers"]] == [False, *fused]
    assert report["host_ops"] == []


@pytest.mark.parametrize(
    ("lowering", "dtype", "reason"),
    [
        (None, np.int8, "has no lowering"),
        (lambda node: None, np.int8, "has a lowering, which returned None"),
        (xor_table, np.int16, "is no table here"),
    ],
)
def test_without_a_table_the_host_runs_it_and_says_why(lowering, dtype, reason, path):
    register(lowering=lowering)
    (y,), report = run(lone(path, dtype=dtype), X.astype(dtype))
    np.testing.assert_array_equal(y, X ^ 0x35)
    (entry,) = report["host_ops"]
    assert (entry["name"], entry["op"]) == ("custom_0", "CUSTOM")
    assert entry["reason"].startswith(f"custom operator 'Xor' {reason}")


def test_a_kernel_gets_copies_of_its_inputs_and_their_quantization(path):
    def kernel(node, x, w):
        source, weights = node.inputs
        real = (w - weights.zero_point) * weights.scale + (x - source.zero_point) * source.scale
        x[:] = w[:] = 0
        return real.astype(np.float32), np.int32(node.outputs[1].scale is None)

    register("opaque", kernel)
    builder = FileBuilder()
    weights = builder.constant([[2, 4], [9, 17]], np.int8, scales=(0.5, 0.25), zero_points=(0, 1))
    inputs = [builder.input((2,)), weights]
    for _ in range(2):
        custom(builder, inputs, [builder.tensor((2, 2), dtype="f4"), builder.tensor((), dtype="i4")])
    outputs, _ = run(builder.save(path), np.int8([5, 7]))
    assert [output.tolist() for output in outputs] == [[[2, 4], [3, 6]], 1] * 2


@pytest.mark.parametrize(
    ("pattern", "golden"), [("broadcast", np.bitwise_xor), ("opaque", lambda a, b: np.sort(a) ^ b)]
)
def test_the_layout_pass_respects_the_pattern(pattern, golden, path):
    seen = []
    register(pattern, lambda node, a, b: seen.append(a.shape) or golden(a, b), None)
    builder = FileBuilder()
    turned = builder.operator("TRANSPOSE", [builder.input(X.shape), builder.constant([1, 0])])
    custom(builder, [turned, builder.constant(CODES[:32], np.int8)], [builder.tensor(X.T.shape)])
    np.testing.assert_array_equal(run(builder.save(path), X)[0][0], golden(X.T, CODES[:32]))
    assert seen == [X.shape if pattern == "broadcast" else X.T.shape]


@pytest.mark.parametrize("shape", [(), (5,), (40, 9)])
@pytest.mark.parametrize("code", [-128, 127])
def test_a_table_with_one_wrong_entry_is_refused(shape, code, path):
    register(lowering=lambda node: xor_table(node) ^ (np.equal(CODES, code)))
    message = f"'Xor' turns code {code} into {code ^ 0x34}, but its golden kernel gives {code ^ 0x35}"
    with pytest.raises(systola.SystolaError, match=message):
        systola.compile(lone(path, shape))


def test_a_kernel_that_is_no_function_of_one_code_gets_no_table(path):
    register(golden=lambda node, x: np.sort(x), lowering=lambda node: CODES)
    with pytest.raises(systola.SystolaError, match="the lowering of custom operator 'Xor' turns code"):
        systola.compile(lone(path, (256,)))


@pytest.mark.parametrize(
    ("golden", "lowering", "message"),
    [
        (lambda node, x: x.ravel(), None, "returned int8 of shape (256,), but must return an array: int8 of"),
        (lambda node, x: x / 2, None, "returned float64 of shape (32, 8), but"),
        (lambda node, x: None, None, "returned None, but"),
        (lambda node, x: (x, x), None, "returned 2 values for 1 outputs"),
        (lambda x: x, None, "raised TypeError"),
        (xor, lambda node: CODES[1:], "returned int8 of shape (255,), but"),
        (xor, lambda node: np.arange(256), "returned int64 of shape (256,), but"),
        (xor, lambda node: node.options[9], "raised IndexError"),
    ],
)
def test_a_faulty_function_is_named(golden, lowering, message, path):
    register(golden=golden, lowering=lowering)
    who = f"custom_0: the {'lowering' if lowering else 'golden kernel'} of custom operator 'Xor' "
    with pytest.raises(systola.SystolaError, match=re.escape(who + message)):
        run(lone(path), X)


@pytest.mark.parametrize("lowering", [None, xor_table])
def test_a_kernels_exception_is_the_cause(lowering, path):
    register(golden=lambda node, x: 1 // 0, lowering=lowering)
    with pytest.raises(systola.SystolaError) as caught:
        run(lone(path), X)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        ([(4,)], [(4,), (4,)], "'Xor' is registered as elementwise, but has 2 outputs"),
        ([(4,), (1,)], [(4,)], "'Xor' is registered as elementwise, but has inputs of shapes (4,) and (1,)"),
        ([(4,)], [(2,)], "has shape (2,), but the operator gives (4,)"),
    ],
)
def test_tensors_that_contradict_the_pattern_are_refused(inputs, outputs, message, path):
    register()
    builder = FileBuilder()
    custom(builder, list(map(builder.input, inputs)), list(map(builder.tensor, outputs)))
    with pytest.raises(systola.SystolaError, match=re.escape(message)):
        systola.compile(builder.save(path))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": b"Xor"}, "name is b'Xor'"),
        ({"pattern": "pointwise"}, "pattern 'pointwise' is none of elementwise, broadcast"),
        ({"golden": None}, "golden must be a function"),
        ({"lowering": CODES}, "lowering must be a function"),
    ],
)
def test_a_bad_registration_is_refused(arguments, message):
    with pytest.raises(systola.SystolaError, match=message):
        systola.register_operator(**{"name": "Xor", "pattern": "opaque", "golden": xor} | arguments)


def test_a_saved_program_follows_the_present_registration(path, tmp_path):
    register()
    saved, earlier = tmp_path / "p.systola", systola.compile(lone(path))
    earlier.save(saved)
    np.testing.assert_array_equal(run(saved, X)[0][0], X ^ 0x35)
    for lowering in (lambda node: ~CODES, None):
        register(golden=lambda node, x: ~x, lowering=lowering)
        (y,), report = run(saved, X)
        np.testing.assert_array_equal(y, ~X)
        assert len(report["host_ops"]) == (lowering is None)
    session = systola.InferenceSession(earlier, backend="golden")
    np.testing.assert_array_equal(session.run(None, {"t0": X})[0], X ^ 0x35)


def test_an_unregistered_operator_is_named_and_never_imported(path, tmp_path, monkeypatch):
    (tmp_path / "Xor.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    register()
    systola.compile(lone(path)).save(tmp_path / "p.systola")
    DEFINITIONS.clear()
    for file in (path, tmp_path / "p.systola"):
        with pytest.raises(systola.SystolaError, match=r"'Xor'.*call systola\.register_operator"):
            systola.InferenceSession(file, backend="golden")
    assert "Xor" not in sys.modules
