"""`systola selftest`."""

import contextlib
import dataclasses

import click

from systola.errors import DeviceError, InputError
from systola.runtime.backends import is_board, open_bus
from systola.runtime.npu import choose_feed
from systola.spec.config import Config
from systola_cli import terminal
from systola_cli.options import BACKEND, CONFIG, FEED, Options, shared
from systola_cli.selftesting.stages import Selftest

_COLOURS = {"passed": "green", "failed": "red", "skipped": "yellow"}


@click.command()
@shared(*CONFIG, BACKEND, FEED)
def selftest(options: Options) -> None:
    """Check a simulated or real device, stage by stage."""
    if options.backend == "golden":
        raise InputError("the golden back end has no device to test; choose a simulator or a board")
    config = options.resolve_config()
    if not is_board(options.backend):
        choose_feed(options.asked_feed, config)

    def expected(found: Config) -> Config:
        return options.resolve_config(found) if options.config is None else config

    with contextlib.closing(open_bus(options.backend, config)) as bus:
        test, outcomes = Selftest(bus, options.asked_feed, expected), []
        for outcome in test.outcomes():
            outcomes.append(outcome)
            if not options.json:
                line = f"{outcome.stage:<18}{outcome.status:<9}{outcome.detail}"
                terminal.say(line, _COLOURS[outcome.status])
    failure = next((outcome for outcome in outcomes if outcome.status == "failed"), None)
    if options.json:
        terminal.say_json(
            {
                "passed": failure is None,
                "backend": bus.name,
                "config": test.config and test.config.to_dict(),
                "stages": list(map(dataclasses.asdict, outcomes)),
            }
        )
    if failure:
        raise DeviceError(f"the stage {failure.stage} failed. Likely cause: {failure.likely_cause}")
