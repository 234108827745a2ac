// AXI4's incrementing, full-width bursts as single accesses of the RAM: one in each cycle that is granted,
// and writes first. A burst outside the RAM gets DECERR. Write data go straight to the RAM.
module axi_to_ram #(parameter BYTES = 8, BASE = 0, SIZE = 4096) (
    input clk,
    input reset,

    input awvalid, output awready, input [31:0] awaddr,
    input wvalid, output wready, input [BYTES-1:0] wstrb, input wlast,
    output reg bvalid, input bready, output reg [1:0] bresp,
    input arvalid, output arready, input [31:0] araddr, input [7:0] arlen,
    output reg rvalid, input rready, output [8*BYTES-1:0] rdata, output reg [1:0] rresp, output reg rlast,

    input granted,
    output [31:0] ram_address,
    output [BYTES-1:0] ram_strobes,
    input [8*BYTES-1:0] ram_rdata
);
    localparam OKAY = 2'b00, DECERR = 2'b11;

    reg writing, reading, fresh;
    reg [31:0] write_address, read_address;
    reg [7:0] beats_left;
    reg [8*BYTES-1:0] held;

    wire writes = wvalid && wready;
    wire reads = granted && !writes && reading && (!rvalid || rready);
    wire in_ram = ram_address - BASE < SIZE;

    assign awready = !writing;
    assign wready = granted && writing && !bvalid;
    assign arready = !reading || reads && beats_left == 0;
    // The RAM's output lasts one cycle, so a beat that has to wait is copied.
    assign rdata = fresh ? ram_rdata : held;
    assign ram_address = writes ? write_address : read_address;
    assign ram_strobes = writes && in_ram ? wstrb : 0;

    always @(posedge clk) begin
        if (bready) bvalid <= 0;
        if (writes) begin
            write_address <= write_address + BYTES;
            writing <= !wlast;
            bvalid <= wlast;
            bresp <= in_ram ? OKAY : DECERR;
        end
        if (awvalid && awready) {writing, write_address} <= {1'b1, awaddr};

        fresh <= reads;
        held <= rdata;
        if (rready) rvalid <= 0;
        if (reads) begin
            read_address <= read_address + BYTES;
            beats_left <= beats_left - 1;
            reading <= beats_left != 0;
            rvalid <= 1;
            rlast <= beats_left == 0;
            rresp <= in_ram ? OKAY : DECERR;
        end
        if (arvalid && arready) {reading, read_address, beats_left} <= {1'b1, araddr, arlen};

        if (reset) {writing, reading, bvalid, rvalid} <= 0;
    end
endmodule
