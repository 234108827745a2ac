"""The core as an Amaranth component."""

import runpy
from pathlib import Path

import pytest

import systola_hw

ROOT = Path(__file__).parents[2]


def test_the_core_is_the_only_public_name():
    assert systola_hw.__all__ == ["Systola"]
    with pytest.raises(AttributeError, match="Core"):
        systola_hw.Core  # noqa: B018


def test_the_example_finds_the_core_in_its_design(capsys):
    runpy.run_path(str(ROOT / "examples" / "amaranth_component.py"), run_name="__main__")
    assert "The LED is on" in capsys.readouterr().out
