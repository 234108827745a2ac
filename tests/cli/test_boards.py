"""Commands on a board, which is what its registers say."""

import csv
from pathlib import Path

import numpy as np
import pytest

from runtime.boards import FakeLinux


@pytest.fixture
def linux(tmp_path, monkeypatch):
    return FakeLinux(tmp_path, monkeypatch)


@pytest.mark.parametrize(("memory", "feed"), [("u-dma-buf", "dma"), (None, "mmio")])
def test_run_compiles_for_the_board(systola, digits, linux, memory, feed):
    command = ("run", digits, "--random", 1, "--set", "passes.fusion=false", "--json", "--backend")
    report = systola(*command, linux.board(memory), "--output", "board.npy").json
    assert (report["backend"], report["feed"], report["mac_units"]) == ("uio", feed, 16)
    assert report["config"]["passes"]["fusion"] is False
    systola(*command, "golden", "--output", "golden.npy")
    np.testing.assert_array_equal(np.load("board.npy"), np.load("golden.npy"))


def test_flags_or_a_program_for_other_hardware_are_refused(systola, digits, linux):
    board = ("--random", 1, "--backend", linux.board("second map"))
    systola("run", digits, *board, "--config", "small").assert_refused("config vs board: rows 8 vs 4")
    systola("run", digits, *board, "--set", "rows=16").assert_refused("config vs board: rows 16 vs 4)")
    systola("compile", digits, "-o", "small.systola")
    systola("run", "small.systola", *board).assert_refused("program vs device: rows 8 vs 4")
    systola("compile", digits, "-o", "tiny.systola", "--config", "tiny")
    assert systola("run", "tiny.systola", *board).code == 0


def test_a_sweep_starts_from_the_boards_config(systola, digits, linux):
    systola("sweep", digits, "--set", "rows=4,8", "--csv", "s.csv", "--backend", linux.board("second map"))
    own, other = sorted(csv.DictReader(Path("s.csv").read_text().splitlines()), key=lambda row: row["rows"])
    assert (own["cycles_source"], own["backend"], "other hardware" in other["reason"]) == (
        "measured",
        "uio",
        True,
    )


def test_the_selftest_skips_what_the_board_lacks(systola, linux):
    stages = systola("selftest", "--backend", linux.board(None), "--json").json["stages"]
    assert [stage["status"] for stage in stages] == ["passed"] * 3 + ["skipped"] * 2 + ["passed"]
    ending = systola("selftest", "--backend", linux.board(None), "--config", "small")
    assert (ending.code, "built from another config" in ending.err) == (4, True)
