"""Moves product registers into an ECP5's DSP blocks, which Yosys does for other families but not this one.

Left in the fabric, a register makes one path of the way to a distant block, the product, and the way back.
"""

from collections import defaultdict
from typing import Any

_PLAIN = {"CLKMUX": "CLK", "CEMUX": "1", "LSRMUX": "LSR", "REGSET": "RESET", "SRMODE": "LSR_OVER_CE"}
"""A flip-flop that takes its input on each rising edge, or is cleared synchronously."""


def _is_plain(cell: dict[str, Any]) -> bool:
    # Yosys pads a string that could be read as a number.
    settings = {name: cell["parameters"].get(name, usual).strip() for name, usual in _PLAIN.items()}
    return cell["type"] == "TRELLIS_FF" and settings == _PLAIN


def pack_products(module: dict[str, Any]) -> None:
    """Changes a module of a Yosys JSON netlist, wherever a product goes to nothing but one such register."""
    cells, readers = module["cells"], defaultdict(list)
    for name, cell in cells.items():
        for port, bits in cell["connections"].items():
            if cell["port_directions"][port] == "input":
                for bit in bits:
                    readers[bit].append((name, port))
    exported = {bit for port in module["ports"].values() for bit in port["bits"]}

    for block in [cell for cell in cells.values() if cell["type"] == "MULT18X18D"]:
        pins = block["connections"]
        outputs = [port for port, bits in pins.items() if block["port_directions"][port] == "output" and bits]
        used = {port: readers[pins[port][0]] for port in outputs if readers[pins[port][0]]}
        if exported & {pins[port][0] for port in outputs} or not all(
            port[0] == "P" and len(found) == 1 and found[0][1] == "DI" and _is_plain(cells[found[0][0]])
            for port, found in used.items()
        ):
            continue
        flip_flops = {port: found[0][0] for port, found in used.items()}
        controls = {
            (cells[name]["connections"]["CLK"][0], cells[name]["connections"]["LSR"][0])
            for name in flip_flops.values()
        }
        if len(controls) != 1:
            continue
        ((clock, clear),) = controls
        for port, name in flip_flops.items():
            pins[port] = cells.pop(name)["connections"]["Q"]
        for port, bit in {"CLK0": clock, "CE0": "1", "RST0": clear}.items():
            pins[port], block["port_directions"][port] = [bit], "input"
        block["parameters"] |= {
            "REG_OUTPUT_CLK": "CLK0",
            "REG_OUTPUT_CE": "CE0",
            "REG_OUTPUT_RST": "RST0",
            "RESETMODE": "SYNC",
        }
