"""How programs are found, and how a missing package is installed."""

import shlex
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from systola.tools import find_program, install_command

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize("extra", ["onnx", "cocotb", "fpga", "firmware", "plot", "dask"])
def test_an_install_command_names_the_extras_packages_to_a_shell(extra, tmp_path):
    script = f'pip() {{ shift; printf "%s\\n" "$@"; }}; {install_command(extra)}'
    given = subprocess.run(["sh", "-c", script], cwd=tmp_path, capture_output=True, text=True).stdout.split()
    assert given == shlex.split(install_command(extra))[2:]
    wanted = PROJECT["optional-dependencies"][extra]
    assert {Requirement(text).name for text in given} == {Requirement(text).name for text in wanted}


def test_the_environments_scripts_come_before_path_and_an_earlier_name_before_both(tmp_path, monkeypatch):
    for name in ("scripts/second", "path/second", "path/first"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch(0o755)
    monkeypatch.setattr("sysconfig.get_path", lambda name: str(tmp_path / name))
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    assert find_program("absent", "second") == str(tmp_path / "scripts" / "second")
    assert find_program("first", "second") == str(tmp_path / "path" / "first")
    assert find_program("absent") is None
