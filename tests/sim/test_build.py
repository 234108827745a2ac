"""The cache of built simulators."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import systola.spec
import systola_hw
from support.devices import verilator_bus
from systola import Config, Device
from systola.errors import MissingToolError, ToolError
from systola_sim import build
from systola_sim.cache import cached
from systola_sim.tools import Verilator
from systola_sim.verilator_bus import VerilatorBus


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """The libraries built so far, by a builder that only makes an empty file."""
    made = []
    monkeypatch.setenv("SYSTOLA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Verilator, "find", lambda: Verilator(Path("verilator"), "5.040"))
    monkeypatch.setattr(
        build, "_build", lambda config, verilator, library, waves: made.append(library) or library.touch()
    )
    return made


@pytest.mark.parametrize(
    ("package", "source"), [(systola_hw, "matrix/array.py"), (systola.spec, "commands.py")]
)
def test_an_edit_to_the_source_rebuilds_the_simulator(package, source, builds, monkeypatch, tmp_path):
    build.library_for(Config())
    copy = shutil.copytree(package.__path__[0], tmp_path / "copy")
    monkeypatch.setattr(package, "__path__", [str(copy)])
    build.library_for(Config())
    assert len(builds) == 1
    (copy / source).write_text((copy / source).read_text().replace("+", "-", 1))
    assert build.library_for(Config()).stem == builds[1].stem != builds[0].stem


def test_other_hardware_or_tools_need_a_build_but_other_memory_does_not(builds, monkeypatch):
    build.library_for(Config())
    build.library_for(Config.preset("small", memory={"latency": 5}))
    assert len(builds) == 1
    build.library_for(Config(weight_kib=31))
    monkeypatch.setattr(Verilator, "find", lambda: Verilator(Path("verilator"), "5.042"))
    build.library_for(Config())
    assert len(set(builds)) == 3


def test_waves_have_a_library_of_their_own(builds):
    assert build.library_for(Config(), waves=True) != build.library_for(Config())


def test_waves_without_zlib_say_what_to_install(tmp_path, monkeypatch):
    compiler = tmp_path / "c++"
    compiler.write_text("#!/bin/sh\n! grep zlib.h\n")
    compiler.chmod(0o755)
    (tmp_path / "include").mkdir()
    (tmp_path / "include" / "verilated.mk").write_text(f"CXX = {compiler}\n")
    monkeypatch.setattr(Verilator, "run", lambda *_, **__: str(tmp_path))
    with pytest.raises(MissingToolError, match=r"waves need zlib\.h.*apt install zlib1g-dev"):
        Verilator(tmp_path / "bin" / "verilator", "5.040").compression_arguments()


def test_a_library_that_cannot_be_loaded_is_named(builds):
    with pytest.raises(ToolError, match=r"delete .*\.so to have it rebuilt"):
        VerilatorBus(Config())


def test_a_cache_that_cannot_be_made_says_what_to_set(builds, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(ToolError, match="set SYSTOLA_CACHE"):
        build.library_for(Config())


def whole(target):
    target.write_bytes(b"whole")


def never(target):
    pytest.fail("it was built again")


@pytest.fixture
def builder(tmp_path):
    """Starts a process that asks for a file. If it builds, it stops half way until it reads a line."""
    script = """if True:
        import logging, pathlib, sys
        from systola_sim.cache import cached
        def build(target):
            target.write_bytes(b"who")
            input("building\\n")
            target.write_bytes(b"whole")
        logging.basicConfig(level=logging.INFO, format="%(message)s", stream=sys.stdout)
        print(cached(pathlib.Path(sys.argv[1]), build).read_text())
    """
    started = []

    def start():
        command = [sys.executable, "-u", "-c", script, tmp_path / "model.so"]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        return started[-1], started[-1].stdout.readline()

    yield start
    for process in started:
        with process:
            process.kill()


def test_of_two_processes_one_builds_and_the_other_waits_for_it(builder):
    (first, builds), (second, waits) = builder(), builder()
    assert (builds, waits[:27]) == ("building\n", "Waiting for another process")
    assert [process.communicate("\n", timeout=60)[0] for process in (first, second)] == ["whole\n"] * 2


def test_a_build_that_is_killed_half_way_is_taken_over(builder, tmp_path):
    (first, _), (second, _) = builder(), builder()
    first.kill()
    assert second.communicate("\n", timeout=60)[0] == "building\nwhole\n"
    assert sorted(path.name for path in tmp_path.glob("model.[!l]*")) == ["model.crc", "model.so"]


def test_a_build_that_fails_leaves_nothing_to_load(tmp_path):
    def fail(target):
        target.write_bytes(b"who")
        raise ToolError("no room")

    with pytest.raises(ToolError, match="no room"):
        cached(tmp_path / "model.so", fail)
    assert not list(tmp_path.glob("model.[!l]*"))


@pytest.mark.parametrize(
    ("name", "content"),
    [("model.so", b""), ("model.so", b"who"), ("model.so", b"whale"), ("model.crc", b"\xff")],
)
def test_a_damaged_file_is_built_again(name, content, tmp_path, caplog):
    path = cached(tmp_path / "model.so", whole)
    (tmp_path / name).write_bytes(content)
    assert cached(path, whole).read_bytes() == b"whole"
    assert "model.so is damaged" in caplog.text
    cached(path, never)


def test_a_truncated_simulator_never_reaches_the_loader(monkeypatch, tmp_path):
    verilator_bus("tiny")
    config = Config.preset("tiny")
    original = build.library_for(config)
    monkeypatch.setenv("SYSTOLA_CACHE", str(tmp_path / "a cache"))
    monkeypatch.setattr(
        build, "_build", lambda config, verilator, library, waves: shutil.copy(original, library)
    )
    os.truncate(build.library_for(config), original.stat().st_size // 100)
    assert Device(VerilatorBus(config)).config == config


def test_a_read_only_cache_serves_what_it_has_and_refuses_the_rest_before_building():
    with tempfile.TemporaryDirectory() as name:
        folder, user = Path(name), os.geteuid()
        path = cached(folder / "model.so", whole)
        (folder / "locked.lock").touch()
        (folder / "locked.lock").chmod(0o666)
        folder.chmod(0o555)
        os.seteuid(user or 65534)  # Nothing is read-only for root.
        try:
            assert cached(path, never).read_bytes() == b"whole"
            for other in ("other.so", "locked.so"):
                with pytest.raises(ToolError, match="set SYSTOLA_CACHE to a writable folder"):
                    cached(folder / other, never)
        finally:
            os.seteuid(user)
            folder.chmod(0o700)


def test_make_never_works_in_a_path_with_spaces(monkeypatch, tmp_path):
    def run(self, arguments, *, timeout, folder):
        (folder / "obj_dir").mkdir()
        (folder / "obj_dir" / "model.so").write_text(f"{folder} {' '.join(arguments)}")

    spaced = tmp_path / "my files"
    spaced.mkdir()
    monkeypatch.setenv("SYSTOLA_CACHE", str(spaced))
    monkeypatch.setattr(tempfile, "tempdir", str(spaced))
    monkeypatch.setattr("systola_hw.export.to_verilog", lambda config: "")
    monkeypatch.setattr(Verilator, "find", lambda: Verilator(Path("verilator"), "5.040"))
    monkeypatch.setattr(Verilator, "build_tool", lambda self, tool: tool)
    monkeypatch.setattr(Verilator, "run", run)
    library = build.library_for(Config())
    assert (library.parent, "my files" in library.read_text()) == (spaced, False)


def test_a_warm_start_does_not_even_import_amaranth():
    verilator_bus("tiny")
    script = (
        "import sys, systola; systola.Device.open('verilator', 'tiny'); sys.exit('amaranth' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
