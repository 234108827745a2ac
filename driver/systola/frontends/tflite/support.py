"""Which of a file's operators can be read, and what to say of the others."""

from collections import defaultdict
from dataclasses import replace

from systola.frontends.imported import listed
from systola.frontends.tflite import converters, folding
from systola.frontends.tflite.container import FileOperator, ModelFile
from systola.frontends.tflite.site import Converted, Converter, Site
from systola.graph import custom
from systola.graph.signatures import output_shapes


def _custom(site: Site) -> Converted:
    operator = custom.registered(site.option("CustomCode"), site.option("CustomOptions"))
    shapes = output_shapes(operator, site.inputs, site.outputs)
    outputs = [replace(tensor, shape=shape) for tensor, shape in zip(site.outputs, shapes, strict=True)]
    return Converted(custom.lowered(operator, site.inputs, outputs), site.inputs)


_CONVERTERS = {**converters.CONVERTERS, **folding.CONVERTERS, "CUSTOM": Converter("NONE", (), _custom)}


def converter_for(operator: FileOperator) -> Converter | None:
    if operator.kind == "CUSTOM" and operator.options["CustomCode"] not in custom.DEFINITIONS:
        return None
    return _CONVERTERS.get(operator.kind)


def node_name(index: int, operator: FileOperator) -> str:
    return f"{operator.kind.lower()}_{index}"


def unsupported(file: ModelFile) -> list[str]:
    """A line for the operators that cannot be read, and one for further subgraphs."""
    missing, problems = defaultdict(list), []
    for index, operator in enumerate(file.operators):
        if converter_for(operator) is None:
            detail = f" {operator.options['CustomCode']!r}" if operator.kind == "CUSTOM" else ""
            missing[operator.kind + detail].append(node_name(index, operator))
    if missing:
        found = "; ".join(f"{kind} ({listed(names)})" for kind, names in missing.items())
        is_custom = [kind.startswith("CUSTOM ") for kind in missing]
        remedies = [f"For a CUSTOM one, {custom.HOW_TO_REGISTER}"] if any(is_custom) else []
        if not all(is_custom):
            remedies.append(f"Cut the model before them, or build it from {', '.join(converters.CONVERTERS)}")
        problems.append(". ".join([f"unsupported operators: {found}", *remedies]))
    if file.subgraph_count > 1:
        problems.append(
            f"the model has {file.subgraph_count} subgraphs, but the limit is 1; "
            "export one signature, without control flow or variables"
        )
    return problems
