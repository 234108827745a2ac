#!/bin/sh
# Finds or installs the ABC that comes with Yosys, and links it into .venv. prove.py says so if it is missing.
set -u
prefix=${XDG_CACHE_HOME:-$HOME/.cache}/systola/formal-tools

link() {
    found=$(PATH=$PATH:$prefix/bin command -v yosys-abc) && ln -sf "$found" .venv/bin/yosys-abc
}

[ -x .venv/bin/yosys-abc ] || link && exit
. scripts/packages.sh
install_from_conda "Yosys's ABC" "$prefix" yosys && link && exit
install_from_system "Yosys's ABC" yosys yosys
link || true
