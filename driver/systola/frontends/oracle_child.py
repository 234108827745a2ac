"""The script that `oracle` starts, with a folder of files to exchange. It imports nothing from Systola."""

import importlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Run = Callable[[list[np.ndarray]], list[np.ndarray]]


def _litert(module: Any, request: dict[str, Any]) -> Run:
    reference = {
        "experimental_op_resolver_type": module.OpResolverType.BUILTIN_REF,
        "experimental_preserve_all_tensors": True,
    }
    interpreter = module.Interpreter(request["model"], **({} if request["by_default"] else reference))
    interpreter.allocate_tensors()

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        for details, value in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(details["index"], value)
        interpreter.invoke()
        return [interpreter.get_tensor(int(index)) for index in request["tensors"]]

    return run


def _micro(module: Any, request: dict[str, Any]) -> Run:
    interpreter = module.Interpreter.from_file(
        request["model"],
        arena_size=request["arena_bytes"],
        intrepreter_config=module.InterpreterConfig.kPreserveAllTensors,  # The package spells it so.
    )

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        for position, value in enumerate(inputs):
            interpreter.set_input(np.array(value, order="C"), position)
        interpreter.invoke()
        return [interpreter.GetTensor(int(index), 0)["tensor_data"] for index in request["tensors"]]

    return run


def _onnxruntime(module: Any, request: dict[str, Any]) -> Run:
    """Fuses each QDQ group into its integer kernel, with the types and scales that the file gives."""
    options = module.SessionOptions()
    options.graph_optimization_level = module.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.add_session_config_entry("session.qdqisint8allowed", "1")
    options.add_session_config_entry("session.disable_double_qdq_remover", "1")
    session = module.InferenceSession(request["model"], options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(request["tensors"], dict(zip(request["inputs"], inputs, strict=True)))


_FRAMEWORKS = {
    "litert": ("ai_edge_litert.interpreter", _litert),
    "tflite-micro": ("tflite_micro.python.tflite_micro.runtime", _micro),
    "onnxruntime": ("onnxruntime", _onnxruntime),
}


def main(folder: Path) -> None:
    request = json.loads((folder / "request.json").read_text())
    module_name, load = _FRAMEWORKS[request["framework"]]
    module = importlib.import_module(module_name)
    (folder / "imported").touch()
    run = load(module, request)
    for number in range(request["samples"]):
        with np.load(folder / f"inputs{number}.npz") as inputs:
            np.savez(folder / f"tensors{number}.npz", *run(list(inputs.values())))


if __name__ == "__main__":
    sys.tracebacklimit = 0
    main(Path(sys.argv[1]))
