"""`systola synth`."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from systola.errors import InputError, SystolaError
from systola.runtime import files
from systola.spec.config import describe
from systola_cli import saving, terminal
from systola_cli.options import CONFIG, PATH, Options, shared
from systola_hw.synthesis import flow, sources, tools
from systola_hw.synthesis.parts import PARTS, RESOURCES, Part
from systola_sim.cache import cache_for_tools
from systola_sim.verilog import verilog_for


@contextlib.contextmanager
def _showing_steps() -> Iterator[flow.Progress]:
    """A live line on a terminal. A log gets a line for each stage instead."""
    screen, told = terminal.console(stderr=True), set()
    columns = SpinnerColumn("line"), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as bar:
        task = bar.add_task("")

        def show(step: str) -> None:
            bar.update(task, description=step)
            stage = step.partition(",")[0]
            if not screen.is_terminal and stage not in told:
                told.add(stage)
                terminal.tell(stage)

        yield show


@contextlib.contextmanager
def _working_folder(output: Path | None) -> Iterator[Path]:
    """`output` gets all its files at the end. If a tool fails, it only gains the logs, under other names."""
    with tempfile.TemporaryDirectory(prefix="systola-") as scratch:

        def keep(pattern: str, prefix: str = "") -> None:
            if output:
                made = filter(Path.is_file, Path(scratch).glob(pattern))
                files.write_all({output / f"{prefix}{path.name}": path.read_bytes() for path in made})

        try:
            yield Path(scratch)
        except SystolaError:
            keep("*.log", "failed-")
            raise
        keep("*")


def _describe(part: Part, synthesised: flow.Synthesised, routed: flow.Routed | None) -> list[tuple[str, str]]:
    rows = []
    for name, amount in synthesised.area.items():
        share = f" of {part.capacity[name]:,} ({amount / part.capacity[name]:.0%})" if part.capacity else ""
        rows.append((RESOURCES[name][0].upper() + RESOURCES[name][1:], f"{amount:,}{share}"))
    if routed is None:
        return [*rows, ("Clock", "not routed" + ("; add --route" if part.placement else ""))]
    placed = ", ".join(f"{count:,} {RESOURCES[name]}" for name, count in routed.placed.items())
    return [
        *rows,
        ("Clock", f"{routed.fmax_mhz:.1f} MHz"),
        ("Critical path", " to ".join(routed.critical_path)),
        ("Placed", f"{placed}, with the wrapper; nothing of the core was dropped"),
    ]


@click.command()
@shared(*CONFIG)
@click.option("--part", "name", type=click.Choice(list(PARTS)), required=True, help="The FPGA.")
@click.option("--route", is_flag=True, help="Place and route too, which gives the clock. ECP5 only.")
@click.option("--seed", type=click.IntRange(0, 2**31 - 1), metavar="N", default=1, help="For the placer.")
@click.option("-o", "--output", type=PATH, metavar="DIR", help="Keep the netlist and the tools' logs here.")
def synth(options: Options, name: str, route: bool, output: Path | None) -> None:
    """Measure the NPU's area on an FPGA, and with --route its clock."""
    config, part = options.resolve_config(), PARTS[name]
    if route and not part.placement:
        raise InputError(f"{name} is synthesised only; drop --route, or choose an ECP5 part")
    saving.check_targets([output and output / "netlist.json"])
    for tool in ("yosys", "nextpnr-ecp5")[: 1 + route]:
        tools.find(tool)
    os.environ.update(cache_for_tools())

    with _working_folder(output) as folder, _showing_steps() as progress:
        progress("Generating Verilog")
        sources.write_sources(folder, verilog_for(config).read_text())
        progress("Starting Yosys; a build from pip takes minutes on its first run")
        synthesised = flow.synthesise(folder, sources.TOP, part, progress)
        routed = flow.route(folder, synthesised.area, part, options.seed, progress) if route else None

    too_many = flow.excess(synthesised.area, part)
    used = [synthesised.tool, *([routed.tool] if routed else [])]
    if options.json:
        terminal.say_json(
            {
                "part": name,
                **synthesised.area,
                "fmax_mhz": routed and routed.fmax_mhz,
                "fits": not too_many if part.capacity else None,
                "placed": routed and routed.placed,
                "tools": used,
            }
        )
        return
    terminal.say(f"{describe(config)} on {part.title}, by {' and '.join(used)}")
    terminal.say_table(_describe(part, synthesised, routed))
    if too_many:
        terminal.say(f"It does not fit: it needs {', and '.join(too_many)}.", "yellow")
