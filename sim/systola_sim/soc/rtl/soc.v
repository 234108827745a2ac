// A VexRiscv, the NPU, one RAM and a console.
//
//   CPU instructions --+
//   CPU data ----------+-- interconnect --+-- RAM
//   NPU's AXI4 master -+                  +-- NPU's registers, on AXI4-Lite (CPU data only)
//                                         +-- console and exit register (CPU data only)
//
// The build defines the addresses, BUS_BITS, and HAS_MASTER unless the NPU has none.
module soc (
    input clk,
    input reset,
    output reg printing,
    output reg [7:0] letter,
    output reg exited,
    output reg [31:0] exit_code,
    // VexRiscv ignores Wishbone's ERR, so an access that nothing answers is shown here.
    output reg bus_error,
    output reg [31:0] error_address
);
    localparam BYTES = `BUS_BITS / 8, BURST_GOES_ON = 3'b010;

    wire irq;
    wire i_stb, d_stb, d_we;
    wire [29:0] i_word, d_word;
    wire [31:0] i_rdata, d_rdata, d_wdata;
    wire [3:0] d_sel;
    wire [2:0] i_cti, d_cti;
    wire i_ack, d_ack;
    wire [31:0] i_address = {i_word, 2'b00}, d_address = {d_word, 2'b00};

    VexRiscv cpu (
        .clk(clk), .reset(reset), .externalResetVector(`RAM_BASE),
        .timerInterrupt(1'b0), .softwareInterrupt(1'b0), .externalInterruptArray({31'b0, irq}),
        .iBusWishbone_STB(i_stb), .iBusWishbone_ADR(i_word), .iBusWishbone_ACK(i_ack),
        .iBusWishbone_DAT_MISO(i_rdata), .iBusWishbone_CTI(i_cti), .iBusWishbone_ERR(1'b0),
        .dBusWishbone_STB(d_stb), .dBusWishbone_ADR(d_word), .dBusWishbone_ACK(d_ack),
        .dBusWishbone_WE(d_we), .dBusWishbone_SEL(d_sel), .dBusWishbone_DAT_MOSI(d_wdata),
        .dBusWishbone_DAT_MISO(d_rdata), .dBusWishbone_CTI(d_cti), .dBusWishbone_ERR(1'b0)
    );

    // While a cache fills a line, each word is read as the one before it is answered.
    wire i_asks = i_stb && (!i_ack || i_cti == BURST_GOES_ON), d_asks = d_stb && (!d_ack || d_cti == BURST_GOES_ON);
    wire [31:0] i_wanted = i_address + 4 * i_ack, d_wanted = d_address + 4 * d_ack;

    // Address decoding.
    wire i_ram = i_address - `RAM_BASE < `RAM_BYTES, d_ram = d_address - `RAM_BASE < `RAM_BYTES;
    wire d_npu = d_address - `NPU_BASE < `NPU_BYTES;
    wire d_console = d_address == `CONSOLE && d_we, d_exit = d_address == `EXIT && d_we;

    // The RAM has one port. Data go before instructions, and both before the NPU.
    wire d_granted = d_asks && d_ram;
    wire i_granted = i_asks && i_ram && !d_granted;
    wire npu_granted = !d_granted && !i_granted;
    wire [31:0] npu_address;
    wire [BYTES-1:0] npu_strobes;
    wire [`BUS_BITS-1:0] npu_wdata, ram_rdata;
    wire [BYTES-1:0] d_strobes = (d_we ? d_sel : 4'b0) << d_address % BYTES;

    ram #(.BYTES(BYTES), .SIZE(`RAM_BYTES)) ram (
        .clk(clk),
        .address((d_granted ? d_wanted : i_granted ? i_wanted : npu_address) - `RAM_BASE),
        .strobes(d_granted ? d_strobes : npu_strobes),
        .wdata(d_granted ? {BYTES / 4{d_wdata}} : npu_wdata),
        .rdata(ram_rdata)
    );

    // Wishbone to AXI4-Lite, one access at a time.
    reg awvalid, wvalid, arvalid, accessing;
    wire awready, wready, arready, bvalid, rvalid;
    wire [1:0] bresp, rresp;
    wire [31:0] npu_rdata;
    wire opens = d_asks && d_npu && !accessing;

    always @(posedge clk) begin
        awvalid <= !reset && (opens && d_we || awvalid && !awready);
        wvalid <= !reset && (opens && d_we || wvalid && !wready);
        arvalid <= !reset && (opens && !d_we || arvalid && !arready);
        accessing <= !reset && (opens || accessing && !d_ack);
    end

    // Answers to the CPU.
    reg i_answered, d_answered;
    wire i_fails = i_asks && !i_ram;
    wire d_fails = d_asks && !(d_ram || d_npu || d_console || d_exit) || bvalid && |bresp || rvalid && |rresp;
    assign i_ack = i_answered;
    assign d_ack = d_answered || bvalid || rvalid;
    assign i_rdata = ram_rdata[i_address % BYTES * 8 +: 32];
    assign d_rdata = d_npu ? npu_rdata : ram_rdata[d_address % BYTES * 8 +: 32];

    always @(posedge clk) begin
        i_answered <= !reset && i_granted;
        d_answered <= !reset && (d_granted || d_asks && (d_console || d_exit));
        printing <= !reset && d_asks && d_console;
        letter <= d_wdata[7:0];
        exited <= !reset && d_asks && d_exit;
        exit_code <= d_wdata;
        bus_error <= !reset && (i_fails || d_fails);
        error_address <= d_fails ? d_address : i_address;
    end

    // From reset to the first access, the NPU's clock stands still. That speeds up the simulated boot.
    reg npu_awake, npu_clocked;
    always @(posedge clk) npu_awake <= !reset && (npu_awake || opens);
    always @(negedge clk) npu_clocked <= reset || npu_awake;

`ifdef HAS_MASTER
    wire m_awvalid, m_awready, m_wvalid, m_wready, m_wlast, m_bvalid, m_bready;
    wire m_arvalid, m_arready, m_rvalid, m_rready, m_rlast;
    wire [31:0] m_awaddr, m_araddr;
    wire [7:0] m_arlen;
    wire [1:0] m_bresp, m_rresp;
    wire [BYTES-1:0] m_wstrb;
    wire [`BUS_BITS-1:0] m_rdata;

    axi_to_ram #(.BYTES(BYTES), .BASE(`RAM_BASE), .SIZE(`RAM_BYTES)) bridge (
        .clk(clk), .reset(reset),
        .awvalid(m_awvalid), .awready(m_awready), .awaddr(m_awaddr),
        .wvalid(m_wvalid), .wready(m_wready), .wstrb(m_wstrb), .wlast(m_wlast),
        .bvalid(m_bvalid), .bready(m_bready), .bresp(m_bresp),
        .arvalid(m_arvalid), .arready(m_arready), .araddr(m_araddr), .arlen(m_arlen),
        .rvalid(m_rvalid), .rready(m_rready), .rdata(m_rdata), .rresp(m_rresp), .rlast(m_rlast),
        .granted(npu_granted), .ram_address(npu_address), .ram_strobes(npu_strobes), .ram_rdata(ram_rdata)
    );
`else
    assign npu_address = `RAM_BASE;
    assign npu_strobes = 0;
    assign npu_wdata = 0;
`endif

    systola npu (
`ifdef HAS_MASTER
        .m_axi_awvalid(m_awvalid), .m_axi_awready(m_awready), .m_axi_awaddr(m_awaddr),
        .m_axi_wvalid(m_wvalid), .m_axi_wready(m_wready), .m_axi_wdata(npu_wdata), .m_axi_wstrb(m_wstrb),
        .m_axi_wlast(m_wlast),
        .m_axi_bvalid(m_bvalid), .m_axi_bready(m_bready), .m_axi_bresp(m_bresp), .m_axi_bid(1'b0),
        .m_axi_arvalid(m_arvalid), .m_axi_arready(m_arready), .m_axi_araddr(m_araddr), .m_axi_arlen(m_arlen),
        .m_axi_rvalid(m_rvalid), .m_axi_rready(m_rready), .m_axi_rdata(m_rdata), .m_axi_rresp(m_rresp),
        .m_axi_rlast(m_rlast), .m_axi_rid(1'b0),
`endif
        .s_axil_awvalid(awvalid), .s_axil_awready(awready), .s_axil_awaddr(d_address), .s_axil_awprot(3'b0),
        .s_axil_wvalid(wvalid), .s_axil_wready(wready), .s_axil_wdata(d_wdata), .s_axil_wstrb(d_sel),
        .s_axil_bvalid(bvalid), .s_axil_bready(1'b1), .s_axil_bresp(bresp),
        .s_axil_arvalid(arvalid), .s_axil_arready(arready), .s_axil_araddr(d_address), .s_axil_arprot(3'b0),
        .s_axil_rvalid(rvalid), .s_axil_rready(1'b1), .s_axil_rdata(npu_rdata), .s_axil_rresp(rresp),
        .aclk(clk && npu_clocked), .aresetn(!reset), .irq(irq)
    );
endmodule
