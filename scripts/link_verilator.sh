#!/bin/sh
# Finds or installs Verilator, and links it into .venv, where the driver looks first.
# Having none is no failure: the driver then falls back on Amaranth's simulator.
set -u
. scripts/packages.sh
link=.venv/bin/verilator
wanted=5.036

finish_with() {
    ln -sf "$1" "$link"
    exit
}

is_recent() {
    "$1" --version | awk -v wanted="$wanted" '{ version = $2 } END { exit !(version + 0 >= wanted + 0) }'
}

[ -x "$link" ] && exit

on_path=$(command -v verilator) && is_recent "$on_path" && finish_with "$on_path"

case $PWD in
    *[[:space:]]*) prefix=$(tools_folder tools) || exit ;;
    *) prefix=$PWD/.tools ;;
esac
[ -x "$prefix/bin/verilator" ] || install_from_conda Verilator "$prefix" "verilator>=$wanted" zlib lz4-c
[ -x "$prefix/bin/verilator" ] && finish_with "$prefix/bin/verilator"

# An older one is slower, but still far ahead of Amaranth's simulator.
[ -n "$on_path" ] || install_from_system Verilator "verilator g++ make zlib1g-dev liblz4-dev" verilator
on_path=$(command -v verilator) && finish_with "$on_path"

cat >&2 <<MESSAGE
Verilator was not found and could not be installed. For fast simulation, run one of:
    conda install -c conda-forge verilator
    sudo apt install verilator g++ make
    brew install verilator
MESSAGE
