"""Comparison of the golden model with the frameworks themselves."""

import numpy as np

from support.corpus import unavailable
from systola.errors import ToolError
from systola.frontends import read_model
from systola.frontends.oracle import FRAMEWORKS, agree, run_framework
from systola.golden import run_graph
from systola.quant.arithmetic import Arithmetic


def require_framework(arithmetic_name):
    try:
        FRAMEWORKS[arithmetic_name].installed_version()
    except ToolError as error:
        unavailable(str(error))


def framework_tensors(path, arithmetic_name, samples):
    """For each sample, every tensor as the framework computes it."""
    require_framework(arithmetic_name)
    return run_framework(path, arithmetic_name, samples).tensors


def assert_golden_equals_framework(path, arithmetic_name, samples):
    """Compares every tensor, floats within their tolerance, and returns the framework's."""
    graph = read_model(path)
    expected = framework_tensors(path, arithmetic_name, samples)
    for sample, tensors in zip(samples, expected, strict=True):
        golden = run_graph(graph, sample, Arithmetic.named(arithmetic_name))
        for node in graph.nodes:
            for name in tensors.keys() & node.outputs:
                if not agree(golden[name], tensors[name], FRAMEWORKS[arithmetic_name].tolerance):
                    np.testing.assert_array_equal(golden[name], tensors[name], err_msg=str(node), strict=True)
    return expected
