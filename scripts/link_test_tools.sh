#!/bin/sh
# Finds or installs Icarus Verilog and the device-tree compiler, and links them into .venv for the tests.
# Having none is no failure: outside CI, the tests that need them skip.
set -u
. scripts/packages.sh
prefix=$(tools_folder test-tools) || exit

link_all() {
    status=0
    for tool in iverilog vvp dtc; do
        [ -x ".venv/bin/$tool" ] && continue
        found=$(PATH=$PATH:$prefix/bin command -v "$tool") && ln -sf "$found" ".venv/bin/$tool" || status=1
    done
    return $status
}

link_all && exit
install_from_conda "Icarus Verilog and dtc" "$prefix" iverilog dtc && link_all && exit
install_from_system "Icarus Verilog and dtc" "iverilog device-tree-compiler" "icarus-verilog dtc"
link_all || echo "Icarus Verilog or dtc was not found and could not be installed; their tests will skip." >&2
