"""Area and clock on an FPGA, with open tools."""
