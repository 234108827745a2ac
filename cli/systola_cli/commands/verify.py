"""`systola verify`."""

import contextlib
import dataclasses
from pathlib import Path

import click

from systola.compiler.layers import HostStep
from systola.compiler.pipeline import Compiled
from systola.errors import InputError
from systola.frontends import is_onnx, read_content
from systola.frontends.imported import INEXACT
from systola.frontends.oracle import FRAMEWORKS, Framework, can_run
from systola.runtime.program import is_saved
from systola.spec.config import describe
from systola_cli import comparison, terminal
from systola_cli.comparison import Gap, Mismatch
from systola_cli.options import DEVICE, NORMALISATION, PATH, SAMPLES, Options, TakesSamples, shared
from systola_cli.runner import open_runner
from systola_cli.samples import gather

_SUSPECTS = {
    comparison.FRAMEWORK: "The golden model and the framework disagree, so this is no fault of the RTL.",
    comparison.UNFUSED_RTL: "The layer's inputs were right, so the fault is in its commands or in the RTL.",
    comparison.RTL: "The unfused program is right up to here, so the fault may lie in any earlier layer "
    "of the program that `run` uses.",
}
_XNNPACK = (
    "That is no fault. It hands layers to XNNPACK, which scales in float32 with ties to even, where the "
    "reference kernels round in fixed point. A layer can then differ by one step, and later layers can widen "
    "the gap. For Systola's results, pass experimental_op_resolver_type=OpResolverType.BUILTIN_REF."
)


@click.command(cls=TakesSamples)
@click.argument("model", type=PATH)
@shared(*SAMPLES, *NORMALISATION, *DEVICE)
def verify(options: Options, model: Path, inputs: tuple[Path, ...], random: int | None) -> None:
    """Compare RTL, golden model and framework, layer by layer."""
    program, config = options.open_program(model)
    compiled = program._compiled
    samples = gather(compiled.graph, inputs, random, options.seed, options.normalisation)
    has_rtl, obstacle = options.backend != "golden", _obstacle(model, compiled)
    if obstacle and not has_rtl:
        raise InputError(f"there is nothing to compare: the golden back end is no RTL, and {obstacle}")
    oracle = FRAMEWORKS[compiled.arithmetic.name]
    version = None if obstacle else oracle.installed_version()

    with open_runner(options, config) if has_rtl else contextlib.nullcontext() as runner:
        mismatch = comparison.first_mismatch(program, samples, runner, None if obstacle else model)
    by_default = None
    if compiled.arithmetic.name == "litert" and not obstacle and not mismatch:
        by_default = comparison.default_interpreter_gap(compiled, samples, model)

    backend = runner.backend if runner else "golden"
    compared = mismatch.sample + 1 if mismatch else len(samples)
    computed = [compiled.graph.tensors[name] for name in comparison.inner_tensors(compiled.graph)]
    tensors = sum(not tensor.internal for tensor in computed)
    on_host = [step.name for step in compiled.steps if isinstance(step, HostStep)]
    if options.json:
        terminal.say_json(
            {
                "match": mismatch is None,
                "mismatch": mismatch and dataclasses.asdict(mismatch),
                "compared": ["rtl"] * has_rtl + ["golden"] + ["framework"] * (not obstacle),
                "framework": version and {"name": oracle.name, "version": version},
                "default_interpreter": by_default and dataclasses.asdict(by_default),
                "samples": compared,
                "tensors": tensors,
                "host_layers": on_host,
                "backend": backend,
                "feed": options.feed,
                "arithmetic": compiled.arithmetic.name,
                "config": config.to_dict(),
            }
        )
    else:
        rtl = "not compared: the golden back end runs no RTL"
        if has_rtl:
            rtl = f"{backend}, {describe(config)}, {options.feed} feed"
            rtl += f"; not on RTL, but on the host: {', '.join(on_host)}" if on_host else ""
        terminal.say_table(
            [
                ("RTL", rtl),
                ("Golden model", f"{compiled.arithmetic.name} arithmetic"),
                ("Framework", _named(oracle, version) if version else f"not compared: {obstacle}"),
            ]
        )
        terminal.say()
        if mismatch:
            _say_mismatch(mismatch, compiled)
        else:
            sides = " = ".join(["RTL"] * has_rtl + ["golden model"] + [oracle.name] * (not obstacle))
            extent = f"{terminal.counted(tensors, 'tensor')} of {terminal.counted(compared, 'sample')}"
            terminal.say(f"Bit-exact: {sides} on {extent}.", "green")
            if not obstacle and any(tensor.dtype.kind == "f" for tensor in computed):
                margin = f"{oracle.tolerance:g} of their largest magnitude"
                terminal.say(f"Float tensors are the exception: they equal {oracle.name}'s within {margin}.")
            _say_default_interpreter(by_default)
    if mismatch:
        raise click.exceptions.Exit(1)


def _obstacle(model: Path, compiled: Compiled) -> str | None:
    """Why the arithmetic's framework cannot be asked, if it cannot."""
    if compiled.trace:
        own = "qnnpack"
    elif is_saved(model):
        return "a saved program has no file for the framework; verify the .tflite or .onnx file"
    else:
        own = "onnxruntime" if is_onnx(model, read_content(model)) else "litert"
    if can_run(compiled.arithmetic.name, own):
        return None
    return f"{FRAMEWORKS[compiled.arithmetic.name].name} cannot run this model, whose own arithmetic is {own}"


def _named(oracle: Framework, version: str) -> str:
    name = f"{oracle.name} {version}, {oracle.kernels}"
    if version.split("+")[0] == oracle.pinned_version:
        return name
    return f"{name}; the golden model follows {oracle.pinned_version}, which may round otherwise"


def _say_mismatch(mismatch: Mismatch, compiled: Compiled) -> None:
    terminal.say(f"Mismatch in {mismatch}", "red")
    rows = [] if mismatch.accumulator is None else [("accumulator", str(mismatch.accumulator))]
    rows += [("operands", ", ".join(map(str, mismatch.operands)))] if mismatch.operands else []
    rows += [
        (name.replace("_", " "), f"{value:.9g}" if isinstance(value, float) else str(value))
        for name, value in mismatch.constants.items()
    ]
    terminal.say_table([*rows, ("golden", str(mismatch.golden)), (mismatch.source, str(mismatch.value))])
    if mismatch.outputs:
        terminal.say(f"End to end, {mismatch.outputs}.")
    terminal.say(_SUSPECTS[mismatch.source])
    for notice in compiled.graph.notices:
        if mismatch.source == comparison.FRAMEWORK and notice.endswith(INEXACT):
            terminal.say(f"If the layer is among these, that is the cause. {notice}.")


def _say_default_interpreter(gap: Gap | None) -> None:
    if gap and gap.differing:
        terminal.say()
        terminal.say(f"In LiteRT's default interpreter, {gap}. {_XNNPACK}")
