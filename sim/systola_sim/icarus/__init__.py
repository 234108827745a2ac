"""The `icarus` back end: the exported Verilog in four states, between the AXI models of cocotbext-axi."""
