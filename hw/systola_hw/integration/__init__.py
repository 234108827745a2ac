"""The files that go with the Verilog: SystemRDL, FuseSoC, device tree and testbench."""
