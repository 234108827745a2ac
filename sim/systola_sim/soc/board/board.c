/* The demo SoC as a board: its hooks for the driver, its console, and what C needs without a library. */
#include "board.h"
#include "soc.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define EXTERNAL_INTERRUPT 0x8000000Bu
#define TRAPPED 3

int main(void);

static systola_device *volatile listener;

/* The data cache writes through, so there is nothing to clean. VexRiscv can only invalidate all of it. */
static void invalidate(void *context, void *memory, size_t size) {
    (void)context, (void)memory, (void)size;
    __asm__ volatile(".word 0x500F" ::: "memory");
}

static uint32_t ticks(void *context) {
    uint32_t cycles;
    (void)context;
    __asm__ volatile("csrr %0, mcycle" : "=r"(cycles));
    return cycles;
}

const systola_platform *board_platform(void) {
    static const systola_platform platform = {
        .registers = (volatile uint32_t *)SOC_NPU_BASE, .invalidate = invalidate, .ticks = ticks};
    return &platform;
}

void board_print(const char *text) {
    while (*text) REGISTER(SOC_CONSOLE) = (uint8_t)*text++;
}

void soc_route_interrupt(systola_device *device) {
    listener = device;
    /* VexRiscv's own mask of its external lines, then mie.MEIE and mstatus.MIE. */
    __asm__ volatile("csrw 0xBC0, %0; csrs mie, %1; csrsi mstatus, 8" ::"r"(1), "r"(0x800) : "memory");
}

static void print_hex(const char *before, uint32_t value) {
    board_print(before);
    for (int shift = 28; shift >= 0; shift -= 4) REGISTER(SOC_CONSOLE) = "0123456789abcdef"[value >> shift & 15];
}

__attribute__((noreturn)) static void leave(int code) {
    REGISTER(SOC_EXIT) = (uint32_t)code;
    for (;;) {}
}

__attribute__((interrupt("machine"), aligned(4))) static void trap(void) {
    uint32_t cause, address;

    __asm__ volatile("csrr %0, mcause; csrr %1, mepc" : "=r"(cause), "=r"(address));
    if (cause != EXTERNAL_INTERRUPT) {
        print_hex("trap: mcause 0x", cause);
        print_hex(" at 0x", address);
        board_print("\n");
        leave(TRAPPED);
    }
    systola_handle_interrupt(listener);
}

void soc_boot(void) {
    extern uint32_t bss_start[], bss_end[];

    __asm__ volatile("csrw mtvec, %0" ::"r"(trap));
    for (volatile uint32_t *word = bss_start; word != bss_end; word++) *word = 0;
    leave(main());
}

__asm__(".pushsection .start, \"ax\"\n"
        ".globl _start\n"
        "_start: la sp, stack_top\n"
        "tail soc_boot\n"
        ".popsection");

/* A compiler may call these two for any program. */
void *memset(void *memory, int byte, size_t size) {
    for (volatile uint8_t *to = memory; size--;) *to++ = (uint8_t)byte;
    return memory;
}

void *memcpy(void *target, const void *source, size_t size) {
    const uint8_t *from = source;
    for (volatile uint8_t *to = target; size--;) *to++ = *from++;
    return target;
}
