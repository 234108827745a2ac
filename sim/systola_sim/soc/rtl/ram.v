// One port, which reads in one cycle. It starts with image.hex of the working folder.
module ram #(parameter BYTES = 8, SIZE = 1024) (
    input clk,
    input [31:0] address,
    input [BYTES-1:0] strobes,
    input [8*BYTES-1:0] wdata,
    output reg [8*BYTES-1:0] rdata
);
    reg [8*BYTES-1:0] words [0:SIZE/BYTES-1];
    wire [31:0] index = address % SIZE / BYTES;
    integer lane;

    initial $readmemh("image.hex", words);

    always @(posedge clk) begin
        rdata <= words[index];
        for (lane = 0; lane < BYTES; lane = lane + 1)
            if (strobes[lane]) words[index][8*lane +: 8] <= wdata[8*lane +: 8];
    end
endmodule
