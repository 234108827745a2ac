"""The choice of feed, on a core without a bus master."""

import csv
from pathlib import Path


def test_without_a_bus_master_the_feed_is_mmio_and_dma_is_refused(systola, digits, no_simulator):
    command = ("run", digits, "--random", 1, "--set", "dma=false")
    assert systola(*command, "--backend", "golden", "--json").json["feed"] == "mmio"
    systola(*command, "--feed", "dma").assert_refused("needs a bus master", "dma=false")


def test_a_sweep_gives_no_dma_estimate_for_a_core_without_a_bus_master(systola, digits):
    assert systola("sweep", digits, "--set", "dma=true,false", "--csv", "s.csv", "--jobs", 1).code == 0
    rows = {row["dma"].lower(): row for row in csv.DictReader(Path("s.csv").read_text().splitlines())}
    assert int(rows["true"]["cycles"]) > 0
    assert (rows["false"]["cycles"], "--backend" in rows["false"]["reason"]) == ("", True)
