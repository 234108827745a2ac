"""The NPU's Verilog, ready for synthesis."""

from pathlib import Path

from amaranth.lib.wiring import In, Out

from systola.spec.config import Config
from systola_hw.export import to_verilog
from systola_hw.synthesis.wrapper import WRAPPER, wrap
from systola_hw.top import Systola

TOP = "systola"


def write_sources(folder: Path, config: Config) -> None:
    npu = Systola(config)
    npu._MustUse__silence = True  # Only its signature is wanted.
    ports: dict[object, dict[str, int]] = {In: {"aresetn": 1}, Out: {}}
    for path, member, signal in npu.signature.flatten(npu):
        ports[member.flow]["_".join(path)] = len(signal)
    (folder / f"{TOP}.v").write_text(to_verilog(config, TOP))
    (folder / f"{WRAPPER}.v").write_text(wrap(TOP, ports[In], ports[Out]))
