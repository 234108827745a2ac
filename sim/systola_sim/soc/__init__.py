"""A RISC-V CPU, RAM, a console and the NPU under Verilator, for running firmware. Private."""
