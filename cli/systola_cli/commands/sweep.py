"""`systola sweep`."""

import contextlib
import hashlib
import itertools
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from systola.errors import InputError
from systola.runtime import files
from systola.runtime.backends import check_backend, is_board
from systola.runtime.device import Device
from systola.spec.config import Config
from systola_cli import saving, terminal
from systola_cli.options import ARITHMETIC, BASE_CONFIG, FEED, PATH, SEED, Options, shared, typed
from systola_cli.sweeping import plot as plotting
from systola_cli.sweeping import workers
from systola_cli.sweeping.points import RESULTS, Model, Point
from systola_cli.sweeping.release import release
from systola_cli.sweeping.sheet import Sheet, text

_log = logging.getLogger("systola")


def _keys() -> list[str]:
    keys = ["array"]
    for name, value in Config().to_dict().items():
        keys += [f"{name}.{member}" for member in value] if isinstance(value, dict) else [name]
    return keys


def _axes(context: click.Context, option: click.Parameter, items: tuple[str, ...]) -> dict[str, list[object]]:
    axes: dict[str, list[object]] = {}
    for item in items:
        key, _, listed = map(str.strip, item.partition("="))
        values = [value.strip() for value in listed.split(",")]
        if not all(values):
            raise click.BadParameter(f"{item!r} is not KEY=A,B, such as array=8x8,16x16")
        if key not in _keys():
            raise click.BadParameter(f"there is no setting {key!r}; choose from {', '.join(_keys())}")
        if key in axes:
            raise click.BadParameter(f"{key} is set twice; list its values with commas")
        axes[key] = list(map(typed, dict.fromkeys(values)))
    return axes


def _points(
    options: Options, base: Config, paths: Sequence[Path], axes: Mapping[str, Sequence[object]]
) -> dict[str, Point]:
    points = []
    for path in paths:
        content = files.read(path)
        model = Model(str(path), content, hashlib.sha256(content).hexdigest())
        for values in itertools.product(*axes.values()):
            points.append(Point(model, base, dict(zip(axes, values, strict=True)), options))
    return {point.key: point for point in points}


@click.command()
@click.argument("models", metavar="MODEL...", type=PATH, nargs=-1, required=True)
@click.option(
    "--set",
    "axes",
    metavar="KEY=A,B",
    multiple=True,
    callback=_axes,
    help="A setting's values, such as array=8x8,16x16. Repeatable; every combination is a point.",
)
@click.option("--csv", type=PATH, metavar="OUT.csv", required=True, help="Add the points that it lacks.")
@click.option("--plot", type=PATH, metavar="P.png|P.svg", help="Plot the cycles.")
@click.option(
    "--backend",
    metavar="NAME",
    default="golden",
    help="Measure on verilator, amaranth, auto or a board. The default, golden, gives estimates.",
)
@click.option("--jobs", type=click.IntRange(1), metavar="N", help="Local processes. By default one a core.")
@click.option("--scheduler", metavar="ADDRESS", help="Use a Dask cluster instead.")
@shared(BASE_CONFIG, ARITHMETIC, FEED, SEED)
def sweep(
    options: Options,
    models: tuple[Path, ...],
    axes: dict[str, list[object]],
    csv: Path,
    plot: Path | None,
    jobs: int | None,
    scheduler: str | None,
) -> None:
    """Count cycles over a design space, one CSV row for each point."""
    if jobs and scheduler:
        raise InputError("give either --jobs or --scheduler")
    if jobs and jobs > 1 and ":" in options.backend:
        raise InputError(f"{options.backend} is one device, which processes cannot share; leave out --jobs")
    if options.backend == "golden" and options.asked_feed == "mmio":
        raise InputError("estimates are for the dma feed; measure another with --backend")
    check_backend(options.backend)
    base = options.resolve_config()
    if is_board(options.backend) and not scheduler and options.config is None:
        with Device.open(options.backend, base) as board:
            base = options.fitted_to(board, base)
    points = _points(options, base, models, axes)
    saving.check_targets([csv, plot], models)
    if plot:
        plotting.check_possible(plot)
    sheet = Sheet(csv, ["model", *axes, *RESULTS, "point"])
    kept = {key: sheet.cycles(key) for key in points if key in sheet.rows}
    if stale := sum(key.partition("@")[2] != release() for key in sheet.rows):
        _log.warning(
            f"{csv} has {terminal.counted(stale, 'row')} from another version or edit of Systola, which stay "
            f"there unused; the `point` of a current row ends in @{release()}"
        )
    missing = [point for key, point in points.items() if key not in kept]

    # A board is one device, which processes cannot share.
    jobs = jobs or (1 if is_board(options.backend) else os.cpu_count() or 1)
    rows = workers.on_cluster(missing, scheduler) if scheduler else workers.locally(missing, jobs)
    with contextlib.closing(rows):
        for number, row in enumerate(rows, len(kept) + 1):
            sheet.append(row)
            where = " ".join([text(row["model"]), *(f"{key}={text(row[key])}" for key in axes)])
            outcome = row.get("reason") or f"{row['cycles']:,} cycles, {row['cycles_source']}"
            terminal.tell(f"[{number}/{len(points)}] {where}: {outcome}")

    results = [(point, sheet.cycles(key)) for key, point in points.items()]
    if plot:
        label = "estimated cycles" if options.backend == "golden" else "measured cycles"
        plotting.write(plot, results, [key for key, values in axes.items() if len(values) > 1], label)
    bad = sum(cycles is None for _, cycles in results)
    if options.json:
        counts = {"points": len(points), "resumed": len(kept), "bad": bad}
        terminal.say_json({"csv": str(csv), "plot": plot and str(plot), **counts})
        return
    terminal.say(
        f"{csv} has {terminal.counted(len(points), 'point')}: {len(kept):,} from before, {bad:,} bad"
    )
    if plot:
        terminal.say(f"Wrote {plot}")
