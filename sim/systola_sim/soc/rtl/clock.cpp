// Clocks the SoC for at most argv[1] cycles. The console goes to stdout, and how the run ended to stderr.
#include <cstdio>
#include <cstdlib>

#include "Vsoc.h"

int main(int, char** argv) {
    const unsigned long long limit = std::strtoull(argv[1], nullptr, 10), reset_cycles = 8;
    VerilatedContext context;
    Vsoc soc{&context};
    std::setvbuf(stdout, nullptr, _IOLBF, 0);
    unsigned long long cycle = 0;
    do {
        soc.reset = cycle < reset_cycles;
        soc.clk = 0;
        soc.eval();
        soc.clk = 1;
        soc.eval();
        if (soc.printing) std::putchar(soc.letter);
    } while (++cycle < limit && !soc.exited && !soc.bus_error);
    const char* ending = soc.bus_error ? "bus_error" : soc.exited ? "exit" : "limit";
    std::fprintf(stderr, "%s %u\n", ending, soc.bus_error ? soc.error_address : soc.exit_code);
    soc.final();
}
